"""Trained ResNet-12s: those that we ship, and the PyTorch checkpoints that researchers share."""

import functools
import hashlib
import json
import os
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
from protodiff_jax.hub import checkpoints
from protodiff_jax.hub.embedder import Embedder, Network
from protodiff_jax.runtime import backend, sharding

FORMAT = 1
SHIPPED = {
    name: Path(__file__).with_name(f"{name}.safetensors")
    for name in ("mini-resnet12", "mini-resnet12-full")
}
_SUFFIXES = (".pth", ".pt", ".tar", ".ckpt")
# The config keys that a trained network settles.
KEYS = (
    *(f"encoder.{key}" for key in ("name", "widths", "flatten", "final_relu")),
    *(f"data.{key}" for key in ("store_size", "image_size", "resize", "channels", "invert")),
    *("data.mean", "data.std"),
)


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
    """Whether this is a shipped network's name or a checkpoint's path, and not a Hub model."""
    is_file = os.path.isfile(model) or (model.endswith(_SUFFIXES) and not os.path.isdir(model))
    return model in SHIPPED or is_file


def read(model: str, size: int | None = None, option: str | None = None) -> Trained:
    """Reads a network, for images of `size` pixels or else of its own size.

    `option` says which data a checkpoint was trained on, where the file does not.
    """
    path = SHIPPED.get(model, Path(model))
    if not path.is_file():
        raise UserError(
            f"There is no checkpoint {model}. Give a PyTorch file's path, or {', '.join(SHIPPED)}."
        )
    is_ours = path.suffix == ".safetensors"
    if option and is_ours:
        raise UserError(f"{model} takes no option {option!r}. Leave it out of the name.")
    settings, variables = _read_ours(path) if is_ours else checkpoints.read(path, option)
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


def embedder(model: str, size: int | None = None, option: str | None = None) -> Embedder:
    """The network as a frozen encoder."""
    trained = read(model, size, option)
    data = {key.removeprefix("data."): value for key, value in trained.settings.items()}
    framing = {key: data[key] for key in ("channels", "invert", "resize")}
    pixels = Pixels.stored(data["store_size"], stretch=data.get("stretch", False), **framing)
    view = View(data["image_size"], mean=tuple(data["mean"]), std=tuple(data["std"]))
    widths, flatten, relu = (data[f"encoder.{key}"] for key in ("widths", "flatten", "final_relu"))
    module = ResNet12(tuple(widths), flatten, relu)
    forward = sharding.on_workers(_features, module, view)
    pure = functools.partial(_features, module.clone(lowering="native"), view)
    variables = sharding.to_workers(trained.variables)

    def encode(images: np.ndarray) -> np.ndarray:
        if images.ndim != 4:
            raise UserError(f"{model} takes images, and this data holds vectors.")
        return sharding.encode_rows(
            forward, variables, images, backend.images_at_once(), alone=True
        )

    name = Path(model).name + (f"@{size}" if size else "") + (f":{option}" if option else "")
    positions = (view.size // 2 ** len(widths)) ** 2 if flatten else 1
    width, network = widths[-1] * positions, Network(pixels, pure, variables)
    return Embedder(name, trained.digest, pixels.prepare, encode, width=width, network=network)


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
