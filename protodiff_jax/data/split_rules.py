"""The few-task settings, which are defined by a rule over another data set's classes."""

from collections import Counter
from collections.abc import Callable, Collection

from protodiff_jax.data.examples import UNSPLIT, Example, Parts
from protodiff_jax.data.folders import order_classes
from protodiff_jax.errors import UserError

# From MLTI (Yao et al., 2022). We take these to count miniImageNet's training classes by name.
_MINI_S_CLASSES = (26, 59, 14, 16, 17, 52, 8, 39, 46, 32, 20, 57)


def _only(examples: list[Example], classes: Collection[str]) -> list[Example]:
    return [example for example in examples if example.label in classes]


def _mini_imagenet_s(parts: Parts) -> Parts:
    """Twelve of the 64 training classes. Data that has twelve or fewer is taken as it is."""
    classes = order_classes(example.label for example in parts.get("train", []))
    if len(classes) <= len(_MINI_S_CLASSES):
        return parts
    if len(classes) != 64:
        raise UserError(
            f"miniImageNet-S picks 12 of 64 training classes, and this data has {len(classes)}. "
            "List the 12 with --splits."
        )
    return {**parts, "train": _only(parts["train"], {classes[index] for index in _MINI_S_CLASSES})}


def _by_size(setting: str, train: int, val: int) -> Callable[[Parts], Parts]:
    """The `train` largest classes train, the next `val` validate, and the rest test."""

    def rule(parts: Parts) -> Parts:
        if UNSPLIT not in parts:
            return parts
        sizes = Counter(example.label for example in parts[UNSPLIT])
        ranked = sorted(order_classes(sizes), key=lambda label: -sizes[label])
        if len(ranked) <= train + val:
            raise UserError(
                f"{setting} tests on the classes after the {train + val} largest, and this data "
                f"has {len(ranked)}. Give the whole data set, or your own --splits."
            )
        chosen = {
            "train": ranked[:train],
            "val": ranked[train : train + val],
            "test": ranked[train + val :],
        }
        return {split: _only(parts[UNSPLIT], set(names)) for split, names in chosen.items()}

    return rule


SPLIT_RULES: dict[str, Callable[[Parts], Parts]] = {
    "mini_imagenet_s": _mini_imagenet_s,
    "isic_few_task": _by_size("Few-task ISIC", train=4, val=0),
    "dermnet_s": _by_size("DermNet-S", train=30, val=120),
}
