"""Pretrained encoders by name."""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from protodiff_jax.cache import Store, files_key
from protodiff_jax.encoders.resnet import ResNet
from protodiff_jax.encoders.siglip import ImageTower
from protodiff_jax.errors import UserError, lookup
from protodiff_jax.hub import bundles, convert, download, resnet12, running, tuned
from protodiff_jax.hub.embedder import Embedder, Network, Readout, TextEncoder, join, unit_rows
from protodiff_jax.hub.names import parse_name, split_name
from protodiff_jax.runtime import process, sharding

LARGEST_SIZE = 1024
_TEXT_BATCH = 8


def load_pretrained(name: str | os.PathLike[str]) -> Embedder:
    """A frozen DINOv2, SigLIP, ViT or ResNet, from a name on the Hugging Face Hub or a folder.

    `mini-resnet12`, `mini-resnet12-full` and a PyTorch checkpoint's path give a ResNet-12.
    A folder may be one that `tune` wrote. Names joined by `+` give their features side by side,
    and `best` is such a name.

    Args:
      name: may end in `@SIZE`, the side of the input in pixels; then in `:layers`, which joins
        several layers' outputs, or `:readouts`, which gives `encoders.readouts` of the whole image;
        and in `:bfloat16`, which multiplies in half precision. A bare name gives the model's own
        pooled output at its own size.
    """
    process.keep_compiled_code()
    parts = [_load_one(part) for part in split_name(name)]
    return parts[0] if len(parts) == 1 else join(parts)


def pinned_name(name: str | os.PathLike[str]) -> str:
    """`name`, with the commit of each Hub model in it, so that any machine fetches these files."""
    parts = []
    for part in split_name(name):
        model = parse_name(part)[0]
        if not (resnet12.is_named(model) or os.path.isdir(model)):
            bare = model.partition("#")[0]
            part = f"{bare}#{download.commit_of(model)}{part.removeprefix(model)}"
        parts.append(part)
    return "+".join(parts)


def _load_one(name: str) -> Embedder:
    model, size, ending = parse_name(name)
    if tuned.is_tuned(model):
        if size or ending:
            raise UserError(f"{model} is tuned, and takes no size or option. Leave those out.")
        folder = Path(model)
        return tuned.embedder(folder, lambda parts: load_pretrained(bundles.beside(folder, parts)))
    if Path(model, tuned.UNFINISHED).is_file():
        raise UserError(f"The tuning in {model} is unfinished. Run the same tune command again.")
    if resnet12.is_named(model):
        if size is not None:
            _check_size(size, 1, 16)
        return resnet12.embedder(model, size, ending)
    options = ending.split(":") if ending else []
    for option in options:
        lookup(dict.fromkeys([*running.READOUTS, "bfloat16"]), option, "readout or precision")
    readout = next((each for each in ("readouts", "layers") if each in options), "pooled")
    bfloat16 = "bfloat16" in options

    config = download.model_settings(model, "config.json")
    with _reading(model):
        network = convert.image_network(config, model)
        patch = getattr(network, "patch", 1)
        inputs = _inputs(model, config, size, patch)
        if readout == "readouts":
            inputs = inputs._replace(pixels=dataclasses.replace(inputs.pixels, whole=True))
        files = download.weight_files(model)
        parameters = convert.image_parameters(network, config, _tensors(files), inputs.pixels.size)
        digest = _digest(files, config)
    if isinstance(network, ResNet):
        shapes: list[tuple[int, ...]] = [(1, width) for width in network.widths]
    else:
        shapes = [(1, 2, len(parameters["norm"]["bias"]))] * 3
        if bfloat16:
            parameters["blocks"] = jax.tree.map(_halved, parameters["blocks"])
    read_out = running.READOUTS[readout]
    readouts: tuple[Readout, ...] = ()
    if readout != "readouts":
        width = read_out([np.ones(shape) for shape in shapes]).size
    elif isinstance(network, ResNet):
        raise UserError(f"{model} is a ResNet, and only a transformer has :readouts. Use :layers.")
    else:
        readouts = running.named_readouts(shapes[-1][-1])
        width = readouts[-1].stop
    build = running.readouts_forward if readouts else running.image_forward
    pure = build(network, inputs, functools.partial)
    if bfloat16 and isinstance(network, ResNet):
        network = network.clone(dtype=jnp.bfloat16)
    forward = build(network, inputs, functools.partial(sharding.on_workers, float32=not bfloat16))
    weights = sharding.to_workers(parameters)
    batch = running.batch_size(network, inputs.pixels.size, shapes[-1][-1], bfloat16)

    def encode(pixels: np.ndarray) -> np.ndarray:
        if pixels.ndim != 4:
            raise UserError(
                "A pretrained encoder takes images, and this data holds vectors. "
                "Give a list of images, even if there is only one."
            )
        return read_out(sharding.encode_rows(forward, weights, pixels, batch, alone=True))

    shown = Path(model).resolve().name if Path(model).is_dir() else model.partition("#")[0]
    return Embedder(
        name=shown + name.removeprefix(model),
        fingerprint=_fingerprint(digest, inputs, readout, bfloat16),
        prepare=inputs.pixels.prepare,
        encode=encode,
        text=_text_encoder(model, config, digest) if isinstance(network, ImageTower) else None,
        width=width,
        readouts=readouts,
        network=Network(inputs.pixels, lambda *given: read_out(pure(*given)), weights, patch),
    )


def _fingerprint(digest: str, inputs: convert.Inputs, readout: str, bfloat16: bool) -> str:
    """Saved classifiers hold it, so what goes into it is fixed."""
    pixels, mean, std = inputs
    shortest = None if pixels.stretch else pixels.resize
    framing = (pixels.size, shortest, pixels.resample, mean, std, pixels.rounds_margin)
    recipe = (digest, framing, readout, "bfloat16") if bfloat16 else (digest, framing, readout)
    return hashlib.sha256(repr(recipe).encode()).hexdigest()


def _text_encoder(model: str, config: dict[str, Any], digest: str) -> TextEncoder:
    """SigLIP's text tower. Its weights are read only for texts that the cache lacks."""

    def compute(texts: list[str]) -> np.ndarray:
        with _reading(model):
            tensors = _tensors(download.weight_files(model), text=True)
            tower, parameters = convert.text_tower(config, tensors)
            scale = np.exp(tensors["logit_scale"])
        ids = download.tokenise(model, texts, len(parameters["positions"]))
        forward, weights = running.text_forward(tower), sharding.to_workers(parameters)
        vectors = sharding.encode_rows(forward, weights, ids, _TEXT_BATCH, alone=True)
        return (scale * unit_rows(vectors)).astype("<f4")

    def encode(texts: Sequence[str]) -> np.ndarray:
        with Store("features", f"texts of {digest}") as store:
            rows: dict[str, Any] = {text: store.get(text.encode()) for text in texts}
            if missing := [text for text, row in rows.items() if row is None]:
                rows |= zip(missing, map(bytes, compute(missing)), strict=True)
                store.put({text.encode(): rows[text] for text in missing})
        return np.stack([np.frombuffer(rows[text], "<f4") for text in texts])

    return TextEncoder(0, encode)


def _inputs(model: str, config: dict[str, Any], size: int | None, patch: int) -> convert.Inputs:
    """The model's own preprocessing, or the same framing at another size."""
    if "pretrained_cfg" in config:
        inputs = convert.timm_inputs(config["pretrained_cfg"])
    else:
        settings = download.model_settings(model, "preprocessor_config.json")
        inputs = convert.transformers_inputs(settings)
    if size is None:
        return inputs
    _check_size(size, patch)
    resize = inputs.pixels.resize * size // inputs.pixels.size
    return inputs._replace(pixels=dataclasses.replace(inputs.pixels, size=size, resize=resize))


def _tensors(files: list[Path], text: bool = False) -> convert.Tensors:
    """The tensors for texts, or else all of the others, in float32."""
    return {
        name: file.get_tensor(name).astype(np.float32, copy=False)
        for name, file in _by_name(files)
        if name.startswith(("text_", "logit_")) == text
    }


def _by_name(files: list[Path]) -> Iterator[tuple[str, Any]]:
    """Each tensor's name, in order, with the open file that holds it."""
    with contextlib.ExitStack() as stack:
        holders: dict[str, Any] = {}
        for path in files:
            try:
                file = stack.enter_context(safetensors.safe_open(path, "np"))
            except safetensors.SafetensorError as error:
                message = f"{path} is damaged ({error}). Delete it and download again."
                raise UserError(message) from error
            holders |= dict.fromkeys(file.keys(), file)
        yield from sorted(holders.items())


def _halved(array: np.ndarray) -> np.ndarray:
    return array.astype(jnp.bfloat16) if array.ndim == 2 else array


def _digest(files: list[Path], config: dict[str, Any]) -> str:
    """Identifies a model's settings and weights. It is remembered until a file is touched."""
    digest = hashlib.sha256(repr(sorted(config.items())).encode())
    stamp, settled = files_key(files)
    key = digest.digest() + stamp.encode()
    with Store("digests", "models") as store:
        if known := store.get(key):
            return known.hex()
        for name, file in _by_name(files):
            digest.update(file.get_tensor(name).tobytes())
        if settled:
            store.put({key: digest.digest()})
    return digest.hexdigest()


@contextlib.contextmanager
def _reading(model: str) -> Iterator[None]:
    """Turns what spoilt settings or weights raise into a `UserError` that names the model."""
    cure = "Download it again, or choose another model."
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{model} lacks {error}. {cure}") from error
    except convert.Misfit as error:
        raise UserError(f"The weights of {model} do not fit its config.json. {cure}") from error
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"A setting in the JSON files of {model} cannot be used ({str(error)[:200]}). {cure}"
        ) from error


def _check_size(size: int, step: int, least: int = 1) -> None:
    if size % step or not least <= size <= LARGEST_SIZE:
        raise UserError(
            f"This encoder cannot take images of {size} pixels. "
            f"Give a multiple of {step}, from {max(step, least)} up to {LARGEST_SIZE}."
        )
