"""Trained ResNet-12s: the one that we ship, and the PyTorch checkpoints that researchers share."""

import argparse
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from protodiff_jax.data.augment import View
from protodiff_jax.data.pixels import Pixels
from protodiff_jax.encoders.convnets import ResNet12
from protodiff_jax.errors import UserError
from protodiff_jax.files import atomic_path, check_format
from protodiff_jax.hub.embedder import Embedder
from protodiff_jax.runtime import backend, sharding

FORMAT = 1
SHIPPED = {"mini-resnet12": Path(__file__).with_name("mini-resnet12.safetensors")}
_SUFFIXES = (".pth", ".pt", ".tar", ".ckpt")
# The config keys that a trained network settles.
KEYS = (
    *(f"encoder.{key}" for key in ("name", "widths", "flatten", "final_relu")),
    *(f"data.{key}" for key in ("store_size", "image_size", "resize", "channels", "invert")),
    *("data.mean", "data.std"),
)

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MINI_IMAGENET = (
    tuple(value / 255 for value in (120.39586422, 115.59361427, 104.54012653)),
    tuple(value / 255 for value in (70.68188272, 68.27635443, 72.54505529)),
)


class _Kind(NamedTuple):
    """Where one project keeps a block's weights, and the images that it feeds them."""

    entry: str
    prefix: str
    resize: int
    size: int
    statistics: tuple[tuple[float, ...], tuple[float, ...]]


_KINDS = {
    "Meta-Baseline": _Kind("model_sd", "encoder.layer{}.", 80, 80, _IMAGENET),
    "FEAT": _Kind("params", "encoder.layer{}.0.", 92, 84, _MINI_IMAGENET),
    "RFS": _Kind("model", "layer{}.0.", 84, 84, _MINI_IMAGENET),
    "LibFewShot": _Kind("", "emb_func.layer{}.0.", 96, 84, _MINI_IMAGENET),
}


class Trained(NamedTuple):
    """A network's Flax variables, and the values of `KEYS` that go with them."""

    settings: dict[str, Any]
    variables: dict[str, Any]

    @property
    def digest(self) -> str:
        """Changes whenever the features would. Saved classifiers hold it."""
        digest = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode())
        for array in jax.tree.leaves(self.variables):
            digest.update(array.tobytes())
        return digest.hexdigest()


def is_named(model: str) -> bool:
    """Whether this is the shipped network's name or a checkpoint's path, and not a Hub model."""
    is_file = os.path.isfile(model) or (model.endswith(_SUFFIXES) and not os.path.isdir(model))
    return model in SHIPPED or is_file


def read(model: str, size: int | None = None) -> Trained:
    """Reads a network, for images of `size` pixels or else of its own size."""
    path = SHIPPED.get(model, Path(model))
    if not path.is_file():
        raise UserError(
            f"There is no checkpoint {model}. Give a PyTorch file's path, or {', '.join(SHIPPED)}."
        )
    settings, variables = _read_ours(path) if path.suffix == ".safetensors" else _read_torch(path)
    if size:
        for key in ("data.resize", "data.store_size"):
            settings[key] = settings[key] * size // settings["data.image_size"]
        settings["data.image_size"] = size
    return Trained(settings, jax.tree.map(lambda array: array.astype(np.float32), variables))


def write(path: Path, trained: Trained) -> None:
    """Stores a network with its kernels in half precision, which halves the file."""
    flat = traverse_util.flatten_dict(trained.variables, sep="/")
    arrays = {key: np.array(v, np.float16 if v.ndim > 1 else np.float32) for key, v in flat.items()}
    metadata = {"resnet12": json.dumps({"format": FORMAT, "settings": trained.settings})}
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, metadata))


def embedder(model: str, size: int | None = None) -> Embedder:
    """The network as a frozen encoder."""
    trained = read(model, size)
    data = {key.removeprefix("data."): value for key, value in trained.settings.items()}
    pixels = Pixels.stored(data["store_size"], data["channels"], data["invert"], data["resize"])
    view = View(data["image_size"], mean=tuple(data["mean"]), std=tuple(data["std"]))
    widths, flatten, relu = (data[f"encoder.{key}"] for key in ("widths", "flatten", "final_relu"))
    forward = sharding.on_workers(_features, ResNet12(tuple(widths), flatten, relu), view)
    variables = sharding.to_workers(trained.variables)

    def encode(images: np.ndarray) -> np.ndarray:
        if images.ndim != 4:
            raise UserError(f"{model} takes images, and this data holds vectors.")
        return sharding.encode_rows(
            forward, variables, images, backend.images_at_once(), alone=True
        )

    name = Path(model).name + (f"@{size}" if size else "")
    positions = (view.size // 2 ** len(widths)) ** 2 if flatten else 1
    return Embedder(name, trained.digest, pixels.prepare, encode, width=widths[-1] * positions)


def _features(network: ResNet12, view: View, variables: Any, images: jax.Array) -> Any:
    return network.apply(variables, view.plain(images))


def _read_ours(path: Path) -> Trained:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            stored = json.loads((file.metadata() or {})["resnet12"])
        arrays = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, KeyError) as error:
        raise UserError(
            f"{path} is damaged, or is not a ResNet-12. For a Hub model, give its whole folder."
        ) from error
    check_format(stored.get("format"), FORMAT, path)
    return Trained(stored["settings"], traverse_util.unflatten_dict(arrays, sep="/"))


def _read_torch(path: Path) -> Trained:
    try:
        import torch
    except ImportError as error:
        raise UserError(f"To read {path}, run: pip install 'protodiff-jax[torch]'") from error
    try:
        # RFS stores its command line's flags beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # PyTorch raises many kinds, with advice that would run the file.
        raise UserError(
            f"{path} is not a PyTorch file of plain weights ({type(error).__name__}). If it is a "
            "whole model, save its state_dict; if it is a failed download, fetch it again."
        ) from error
    stored = stored if isinstance(stored, Mapping) else {}
    entry = next((k.entry for k in _KINDS.values() if isinstance(stored.get(k.entry), Mapping)), "")
    tensors = {
        str(name).replace("module.", ""): value.detach().float().numpy()
        for name, value in (stored[entry] if entry else stored).items()
        if isinstance(value, torch.Tensor)
    }
    source, kind = next(item for item in _KINDS.items() if item[1].entry == entry)
    first = [f"{kind.prefix.format(block)}conv1.weight" for block in range(1, 5)]
    widths = [len(tensors.get(name, "?")) for name in first]
    wanted = _tensors_of(kind, widths)
    if wrong := [
        name for name, (_, shape) in wanted.items() if np.shape(tensors.get(name, ())) != shape
    ]:
        raise UserError(
            f"{path} is not a ResNet-12 as {', '.join(_KINDS)} save one. As {source}'s, it lacks "
            f"{', '.join(wrong[:3])}, or their shapes differ. Its own names begin "
            f"{', '.join(map(str, [*(tensors or stored)][:3])) or 'with nothing'}."
        )
    # PyTorch's kernels are [filter, channel, y, x].
    arrays = {ours: tensors[name] for name, (ours, _) in wanted.items()}
    for name, array in arrays.items():
        if array.ndim == 4:
            arrays[name] = array[:, :, 0, 0].T if "Dense" in name else array.transpose(2, 3, 1, 0)
    values = ("resnet12", widths, False, True, kind.size, kind.size, kind.resize, 3, False)
    settings = dict(zip(KEYS, (*values, *map(list, kind.statistics)), strict=True))
    return Trained(settings, traverse_util.unflatten_dict(arrays, sep="/"))


def _tensors_of(kind: _Kind, widths: list[int]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """For each of PyTorch's names, our name and PyTorch's shape."""
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
    for number, (channels, width) in enumerate(zip([3, *widths], widths, strict=False), 1):
        theirs, ours = kind.prefix.format(number), f"block_{number}"
        for layer in range(3):
            shape = (width, width if layer else channels, 3, 3)
            tensors[f"{theirs}conv{layer + 1}.weight"] = f"params/{ours}/kernel_{layer}", shape
        shape = (width, channels, 1, 1)
        tensors[f"{theirs}downsample.0.weight"] = f"params/{ours}/Dense_0/kernel", shape
        for layer, norm in enumerate(("bn1", "bn2", "bn3", "downsample.1")):
            place = f"{ours}/BatchNorm_{layer}"
            tensors[f"{theirs}{norm}.weight"] = f"params/{place}/scale", (width,)
            tensors[f"{theirs}{norm}.bias"] = f"params/{place}/bias", (width,)
            tensors[f"{theirs}{norm}.running_mean"] = f"batch_stats/{place}/mean", (width,)
            tensors[f"{theirs}{norm}.running_var"] = f"batch_stats/{place}/var", (width,)
    return tensors
