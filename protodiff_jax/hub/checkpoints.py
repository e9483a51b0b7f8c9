"""Other projects' PyTorch checkpoints of a ResNet-12, and the images that each was fed."""

import argparse
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from protodiff_jax.errors import UserError, lookup

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MINI_IMAGENET = (
    tuple(value / 255 for value in (120.39586422, 115.59361427, 104.54012653)),
    tuple(value / 255 for value in (70.68188272, 68.27635443, 72.54505529)),
)
_CIFAR = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)


class _Images(NamedTuple):
    """What a network was fed: images resized to `resize`, and cropped to `size`."""

    resize: int
    size: int
    statistics: tuple[tuple[float, ...], tuple[float, ...]]
    stretch: bool = False
    bgr: bool = False


_TIERED = _Images(84, 84, _MINI_IMAGENET, bgr=True)
# Each project's images. Those for miniImageNet also serve any data that has no entry.
_IMAGES = {
    "Meta-Baseline": {"mini": _Images(80, 80, _IMAGENET)},
    "FEAT": {"mini": _Images(92, 84, _MINI_IMAGENET), "tiered": _TIERED},
    "RFS": {
        "mini": _Images(84, 84, _MINI_IMAGENET),
        "tiered": _TIERED,
        "cifar": _Images(32, 32, _CIFAR),
    },
    "LibFewShot": {"mini": _Images(96, 84, _MINI_IMAGENET, stretch=True)},
}
# A project, the entry of its file that holds the weights, and what a block's names begin with.
_FORMS = (
    ("Meta-Baseline", "model_sd", "encoder.layer{}."),
    ("FEAT", "params", "encoder.layer{}.0."),
    ("RFS", "model", "layer{}.0."),
    ("LibFewShot", "", "emb_func.layer{}.0."),
    ("LibFewShot", "model", "emb_func.layer{}.0."),
    ("LibFewShot", "", "layer{}.0."),
)
_OPTIONS = {
    "mini": "for miniImageNet or CUB",
    "tiered": "for tieredImageNet",
    "cifar": "for CIFAR-FS or FC100",
    "plain": "as for miniImageNet, with no stretching and no check for further weights",
}
_DATA_WORDS = {"tiered": "tiered", "cifar": "cifar", "fc100": "cifar", "mini": "mini"}
# A classifier's head shows its data by its number of classes: training ones, or with validation's.
_DATA_OF_HEAD = {351: "tiered", 448: "tiered", 60: "cifar"}
_HEAD = re.compile(r"(\w*classifier|fc|linear)\w*\.")


def read(path: Path, option: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config keys that a checkpoint settles, and its Flax variables. See `_OPTIONS`."""
    if option:
        lookup(_OPTIONS, option, "option for a ResNet-12")
    stored = _load(path)
    project, prefix, tensors = _recognise(stored, path)
    first = [f"{prefix.format(block)}conv1.weight" for block in range(1, 5)]
    widths = [len(tensors.get(name, "?")) for name in first]
    wanted = _tensors_of(prefix, widths)
    if wrong := [
        name for name, (_, shape) in wanted.items() if np.shape(tensors.get(name, ())) != shape
    ]:
        raise UserError(
            f"{path} is not a ResNet-12 as {project} saves one: it lacks {', '.join(wrong[:3])}, "
            "or their shapes differ."
        )
    if option == "plain":
        images = _IMAGES[project]["mini"]._replace(stretch=False)
    else:
        _check_none_left(tensors.keys() - wanted.keys(), prefix.partition("layer")[0], path)
        known = _IMAGES[project]
        data = option or (_trained_on(path, stored, tensors) if len(known) > 1 else "mini")
        images = known.get(data, known["mini"])

    mean, std = map(list, images.statistics)
    if images.bgr:  # The first block takes the turn of channels, so that it can be fed RGB.
        mean, std = mean[::-1], std[::-1]
        for name in (first[0], f"{prefix.format(1)}downsample.0.weight"):
            tensors[name] = tensors[name][:, ::-1]
    # PyTorch's kernels are [filter, channel, y, x].
    arrays = {ours: tensors[name] for name, (ours, _) in wanted.items()}
    for name, array in arrays.items():
        if array.ndim == 4:
            arrays[name] = array[:, :, 0, 0].T if "Dense" in name else array.transpose(2, 3, 1, 0)
    settings = {
        "encoder.name": "resnet12",
        "encoder.widths": widths,
        "encoder.flatten": False,
        "encoder.final_relu": True,
        "data.store_size": images.size,
        "data.image_size": images.size,
        "data.resize": images.resize,
        "data.channels": 3,
        "data.invert": False,
        "data.mean": mean,
        "data.std": std,
    }
    if images.stretch:
        settings["data.stretch"] = True
    return settings, traverse_util.unflatten_dict(arrays, sep="/")


def _recognise(stored: Mapping[str, Any], path: Path) -> tuple[str, str, dict[str, np.ndarray]]:
    """The project that wrote a checkpoint, the prefix of its blocks, and its tensors."""
    names = [*map(str, stored)]
    for project, entry, prefix in _FORMS:
        weights = stored.get(entry) if entry else stored
        if not isinstance(weights, Mapping):
            continue
        tensors = {
            str(name).replace("module.", ""): value.detach().float().numpy()
            for name, value in weights.items()
            if hasattr(value, "detach")
        }
        if f"{prefix.format(1)}conv1.weight" in tensors:
            # LibFewShot saves its encoder alone so. With a head, it is RFS's whole model.
            is_rfs = prefix.startswith("layer") and "classifier.weight" in tensors
            return "RFS" if is_rfs else project, prefix, tensors
        names = [*tensors] or names
    raise UserError(
        f"{path} is not a ResNet-12 as {', '.join(_IMAGES)} save one, with a name such as "
        f"layer1.0.conv1.weight. Its own names begin {', '.join(names[:3]) or 'with nothing'}."
    )


def _check_none_left(unused: Collection[str], encoder: str, path: Path) -> None:
    """Refuses weights that belong to the `encoder`, and have no place in a ResNet-12."""
    left = [
        name
        for name in sorted(unused)
        if name.startswith(encoder)
        and not name.endswith("num_batches_tracked")
        and not _HEAD.match(name.removeprefix(encoder))
    ]
    if left:
        raise UserError(
            f"{path} is another network, such as seresnet12 or resnet24: a ResNet-12 has no place "
            f"for {left[0]} and {len(left) - 1} more. Give a plain ResNet-12."
        )


def _trained_on(path: Path, stored: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> str:
    """The data of a checkpoint, by the flags stored in it, the size of its head, or its name."""
    heads = [len(array) for name, array in tensors.items() if _HEAD.match(name) and array.ndim]
    clues = [str(getattr(stored.get("opt"), "dataset", ""))]
    clues += [_DATA_OF_HEAD.get(classes, "") for classes in heads]
    if data := next(filter(None, map(_data_named, [*clues, path.name])), None):
        return data
    # A folder's name would be lost when the file is moved or exported, so it only raises doubt.
    folder = path.absolute().parent.name
    data = _data_named(folder) or "mini"
    if data != "mini":
        raise UserError(
            f"{path} does not say which data it was trained on, and lies in {folder}. End its "
            f"name in :{data} if it is {_OPTIONS[data]}, or else in :mini."
        )
    return "mini"


def _data_named(text: str) -> str | None:
    return next((data for word, data in _DATA_WORDS.items() if word in text.lower()), None)


def _load(path: Path) -> Mapping[str, Any]:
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
    return stored if isinstance(stored, Mapping) else {}


def _tensors_of(prefix: str, widths: list[int]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """For each of PyTorch's names, our name and PyTorch's shape."""
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
    for number, (channels, width) in enumerate(zip([3, *widths], widths, strict=False), 1):
        theirs, ours = prefix.format(number), f"block_{number}"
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
