"""Pretrained encoders by name."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from PIL import Image

from protodiff_jax.data.examples import files_key
from protodiff_jax.encoders.resnet import ResNet
from protodiff_jax.encoders.siglip import ImageTower
from protodiff_jax.errors import UserError, lookup
from protodiff_jax.hub import convert, download, preprocessing, resnet12, running
from protodiff_jax.hub.cache import Cache
from protodiff_jax.hub.embedder import Embedder, TextEncoder, join, unit_rows
from protodiff_jax.hub.names import parse_name, split_name
from protodiff_jax.hub.readouts import READOUTS

LARGEST_SIZE = 1024
_TEXT_BATCH = 8


def load_pretrained(name: str | os.PathLike[str]) -> Embedder:
    """A frozen DINOv2, SigLIP, ViT or ResNet, from a name on the Hugging Face Hub or a folder.

    `mini-resnet12` and the path of a PyTorch checkpoint give a ResNet-12; see `hub.resnet12`.
    Names joined by `+` give their features side by side, and `best` is such a name.

    Args:
      name: may end in `@SIZE`, the side of the input in pixels; then in `:layers`, which joins
        several layers' outputs; and in `:bfloat16`, which multiplies in half precision. A bare name
        gives the model's own pooled output at its own size.
    """
    parts, widths = zip(*map(_load_one, split_name(name)), strict=True)
    return parts[0] if len(parts) == 1 else join(parts, [width() for width in widths])


def _load_one(name: str) -> tuple[Embedder, Callable[[], int]]:
    """An embedder, and a function that counts its features."""
    model, size, ending = parse_name(name)
    if resnet12.is_named(model):
        if ending:
            raise UserError(f"A ResNet-12 has no readout {ending!r}. Leave it out of the name.")
        trained = resnet12.embedder(model, size and _checked_size(size, 1, 16))
        return trained, lambda: trained.encode(trained.prepare(Image.new("RGB", (8, 8)))[None]).size
    options = ending.split(":") if ending else []
    for option in options:
        lookup(READOUTS | {"bfloat16": None}, option, "readout or precision")
    readout, bfloat16 = "layers" if "layers" in options else "pooled", "bfloat16" in options

    config = download.model_settings(model, "config.json")
    with _reading(model):
        network, inputs = convert.image_network(config, model), _preprocessing(model, config)
        if size is not None:
            inputs = inputs.at(_checked_size(size, getattr(network, "patch", 1)))
        path = download.model_file(model, "model.safetensors")
        parameters = convert.image_parameters(network, config, _tensors(path), inputs.size)
        digest = _digest(path, config)
    if isinstance(network, ResNet):
        shapes: list[tuple[int, ...]] = [(1, width) for width in network.widths]
    else:
        shapes = [(1, 2, len(parameters["norm"]["bias"]))] * 3
        if bfloat16:
            parameters["blocks"] = jax.tree.map(_halved, parameters["blocks"])
    forward = running.image_forward(network, inputs, bfloat16)
    batch = running.batch_size(network, inputs.size, shapes[-1][-1], bfloat16)
    layers = running.in_batches(forward, parameters, batch)

    def encode(pixels: np.ndarray) -> np.ndarray:
        if pixels.ndim != 4:
            raise UserError(
                "A pretrained encoder takes images, and this data holds vectors. "
                "Give a list of images, even if there is only one."
            )
        return READOUTS[readout](layers(pixels))

    shown = Path(model).resolve().name if Path(model).is_dir() else model
    # Saved classifiers hold this fingerprint, so it must outlive releases.
    recipe = (digest, dataclasses.astuple(inputs), readout, *["bfloat16"] * bfloat16)
    embedder = Embedder(
        name=shown + name.removeprefix(model),
        fingerprint=hashlib.sha256(repr(recipe).encode()).hexdigest(),
        prepare=inputs.prepare,
        encode=encode,
        text=_text_encoder(model, config, digest) if isinstance(network, ImageTower) else None,
    )
    return embedder, lambda: READOUTS[readout]([*map(np.ones, shapes)]).size


def _text_encoder(model: str, config: dict[str, Any], digest: str) -> TextEncoder:
    """SigLIP's text tower. Its weights are read only for texts that the cache lacks."""

    def compute(texts: list[str]) -> np.ndarray:
        with _reading(model):
            tensors = _tensors(download.model_file(model, "model.safetensors"), text=True)
            tower, parameters = convert.text_tower(config, tensors)
            scale = np.exp(tensors["logit_scale"])
        ids = download.tokenise(model, texts, len(parameters["positions"]))
        (vectors,) = running.in_batches(running.text_forward(tower), parameters, _TEXT_BATCH)(ids)
        return scale * unit_rows(vectors)

    def encode(texts: Sequence[str]) -> np.ndarray:
        with contextlib.closing(Cache(f"texts of {digest}")) as cache:
            rows = {text: cache.get(text.encode()) for text in texts}
            if missing := [text for text, row in rows.items() if row is None]:
                rows |= zip(missing, map(bytes, compute(missing).astype("<f4")), strict=True)
                cache.put((text.encode(), rows[text]) for text in missing)
        return np.stack([np.frombuffer(rows[text], "<f4") for text in texts])

    return TextEncoder(0, encode)


def _preprocessing(model: str, config: dict[str, Any]) -> preprocessing.Preprocessing:
    if "pretrained_cfg" in config:
        return preprocessing.from_timm(config["pretrained_cfg"])
    settings = download.model_settings(model, "preprocessor_config.json")
    return preprocessing.from_transformers(settings)


def _tensors(path: Path, text: bool = False) -> convert.Tensors:
    """A file's tensors for texts, or else all of the others, in float32."""
    with safetensors.safe_open(path, "np") as file:
        keys = [key for key in file.offset_keys() if key.startswith(("text_", "logit_")) == text]
        return {key: file.get_tensor(key).astype(np.float32, copy=False) for key in keys}


def _halved(array: np.ndarray) -> np.ndarray:
    return array.astype(jnp.bfloat16) if array.ndim == 2 else array


def _digest(path: Path, config: dict[str, Any]) -> str:
    """Identifies a model's settings and weights. It is remembered until the file is touched."""
    digest = hashlib.sha256(repr(sorted(config.items())).encode())
    stamp, settled = files_key([str(path)])
    key = digest.digest() + stamp.encode()
    with contextlib.closing(Cache("digests of models", "digests")) as cache:
        if known := cache.get(key):
            return known.hex()
        with safetensors.safe_open(path, "np") as file:
            for name in sorted(file.keys()):
                digest.update(file.get_tensor(name).tobytes())
        cache.put([(key, digest.digest())] * settled)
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
    except safetensors.SafetensorError as error:
        path = download.model_file(model, "model.safetensors")
        raise UserError(f"{path} is damaged ({error}). Delete it and download again.") from error
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"A setting in the JSON files of {model} cannot be used ({str(error)[:200]}). {cure}"
        ) from error


def _checked_size(size: int, step: int, least: int = 1) -> int:
    if size % step or not least <= size <= LARGEST_SIZE:
        raise UserError(
            f"This encoder cannot take images of {size} pixels. "
            f"Give a multiple of {step}, from {max(step, least)} up to {LARGEST_SIZE}."
        )
    return size
