"""Tells whether data is what a run had before, and whether an encoder was trained on a class."""

import hashlib
from collections.abc import Mapping

import numpy as np

from protodiff_jax import data
from protodiff_jax.hub import resnet12, tuned
from protodiff_jax.hub.names import parse_name, split_name
from protodiff_jax.models.plan import Plan
from protodiff_jax.workdir.folder import Record

# The marks of the names of miniImageNet's training classes, which the ResNet-12s have learnt.
_MINI_IMAGENET = """
    0d3eb63a 12dee306 1388462d 174868f0 1e41b647 1ed015d8 21c912c2 24f162fd
    26b0ec70 29799cda 2a5a794b 2f62eb1f 3aee69b5 3e0ccda0 418529c1 4395ab46
    45f11c65 4b60aa81 4c96e9ca 538035f1 54cd2574 5a1569f4 5e386818 6b4402fe
    7093d930 71f18700 75cc14f3 76074865 76c2499f 8220d897 8447c862 85881c9a
    85d7268f 8a1f430b 8b053456 9c5a892e 9c794f76 9dbbefaa 9f668a65 a22a162d
    a48551e9 a4bc1202 a530aca1 b30ebd95 b39c6c0c bd302450 c00645b5 c19ddd70
    c21c71ec c22254ee c650a70e d3915a87 d9b421c0 db1545e0 e80b792e eb7321da
    ecf6ee8f f37ee929 f4b19585 f689b8c2 f92c5d2c fd5a4095 ff59ffed ff95cfe3
"""


def describe(parts: Mapping[str, data.Split]) -> Record:
    """What a workdir keeps of its data: digests, from which neither names nor images come back."""
    return {
        "data": {name: _classes_digest(split) for name, split in parts.items()},
        "examples": {name: split.fingerprint for name, split in parts.items()},
        "trained_on": sorted(_marks(parts["train"])),
    }


def changed_splits(then: Record, now: Record) -> list[str]:
    """The splits that differ between two descriptions, as far as both can tell."""
    return [
        name
        for name in now["data"]
        if then["data"].get(name) != now["data"][name]
        or then["examples"].get(name, now["examples"][name]) != now["examples"][name]
    ]


def saw_classes(
    plan: Plan, trained_on: list[str], dataset: data.Dataset, split: data.Split
) -> bool:
    """Whether any of the split's classes trained the plan's weights, as far as can be told.

    `trained_on` is from a workdir's description. A Hub model is taken to know all of ImageNet.
    """
    known = set(trained_on)
    if plan.pretrained or plan.init:
        name = plan.init or plan.encoder_name
        models = [parse_name(part)[0] for part in split_name(name)]
        if any(tuned.was_tuned_on(model, split) for model in models):
            return True
        resnets = [*map(resnet12.is_named, models)]
        # tieredImageNet's training classes include some of every other subset's test classes.
        other_subset = "tiered" in name.lower() and "tiered" not in dataset.name
        held_out = all(resnets) and split.name != "train" and not other_subset
        if data.from_imagenet(dataset) and not held_out:
            return True
        if any(resnets):
            known |= set(_MINI_IMAGENET.split())
    return not known.isdisjoint(_marks(split))


def _classes_digest(split: data.Split) -> str:
    sizes = np.bincount(split.labels).tolist()
    return hashlib.sha256(repr((split.classes, sizes)).encode()).hexdigest()[:16]


def _marks(split: data.Split) -> set[str]:
    """Digests by which classes are known again: the whole list's, and each one's name and examples.

    A name that is only a number says nothing, since every data set has a class 0.
    """
    signs = [name.encode("utf-8", "replace") for name in split.classes if not name.isdecimal()]
    if split.digests is not None:
        starts = np.searchsorted(split.labels, range(1, len(split.classes)))
        for examples in np.split(split.digests, starts):
            signs.append(min(example.tobytes() for example in examples))
    return {_classes_digest(split), *(hashlib.sha256(sign).hexdigest()[:8] for sign in signs)}
