"""Opens an experiment's data, and checks that it can supply the episodes."""

import dataclasses
from pathlib import Path

from protodiff_jax import data
from protodiff_jax.data import Dataset
from protodiff_jax.data.catalogue import SOURCES, name_from_path
from protodiff_jax.errors import UserError
from protodiff_jax.evaluation.requirements import check_episodes
from protodiff_jax.models.examples import first_examples
from protodiff_jax.models.features import load_examples
from protodiff_jax.models.plan import Plan

# ImageNet's subsets are known by how many of its classes each split has, wherever they lie.
_SUBSETS = {
    "mini_imagenet": [64, 16, 20],
    "mini_imagenet_s": [12, 16, 20],
    "tiered_imagenet": [351, 97, 160],
    "imagenet_800": [800, 200],
}


@dataclasses.dataclass(eq=False)
class Source:
    """An experiment's data, as the flags of these names give it."""

    data: str | None = None
    splits: str | None = None
    test_data: str | None = None
    label_column: str | None = None
    _opened: dict[str, Dataset] = dataclasses.field(default_factory=dict)

    def open(self, name: str) -> Dataset:
        """The data set, which is listed only once. `name` is the config's."""
        if name not in self._opened:
            self._opened[name] = open_data(name, self.data, self.splits, self.label_column)
        return self._opened[name]

    def is_at_hand(self, name: str) -> bool:
        """Whether the data was given, or lies in its usual place."""
        return bool(self.data or self.splits) or data_is_in_usual_place(name)


def data_is_in_usual_place(name: str) -> bool:
    """Whether a data set of this name would be found with no path."""
    return bool(name) and Path(data.default_path(name)).exists()


def open_data(
    name: str,
    path: str | None,
    splits: str | None,
    label_column: str | None = None,
    flag: str = "--data",
) -> data.Dataset:
    """The data at `path`, or else in the usual place for `name`.

    A well-known data set's name is kept only if the path or the classes bear it out. Otherwise
    the data is named after its own path.
    """
    location = path or data.default_path(name)
    dataset = data.open_dataset(location, splits, name=name, flag=flag, label_column=label_column)
    if not path or path.startswith("glyphs") and dataset.name == "glyphs":
        return dataset
    place = Path(path.removeprefix("tfds:")).expanduser()
    own = name_from_path(place)
    near = [own, name_from_path(place.parent)] if own in ("2750", "images", "dataset") else [own]
    family = {name, name.removesuffix("_s").removesuffix("_few_task")}
    counts = [len(split.classes) for split in dataset.splits.values()]
    borne_out = family & {*near} or _SUBSETS.get(name) == counts or name in dataset.layout.lower()
    if borne_out or not (name in SOURCES or name.startswith("glyphs")):
        return dataset
    return dataclasses.replace(dataset, name=own)


def checked_splits(plan: Plan, dataset: data.Dataset, path: str | None) -> dict[str, data.Split]:
    """The train, val and test splits as the plan uses them, if they can supply its episodes."""
    splits = dict(dataset.splits)
    if plan.data.validate_on_train and "train" in splits:
        splits["val"] = splits["train"]
    if missing := [name for name in ("train", "val", "test") if name not in splits]:
        raise UserError(
            f"{path or data.default_path(plan.data.name)} has no {' or '.join(missing)} split. "
            "Training needs train, val and test classes: put them in folders of those names, or "
            "list them with --splits=DIR."
        )
    limit = plan.data.examples_per_class
    parts = {name: first_examples(split, limit) for name, split in splits.items()}
    frozen = any(model.source for model in plan.models.values())
    trained = first_examples(parts["train"], plan.episodic.frozen_examples if frozen else 0)
    check_episodes(trained, plan.train_spec)
    validated = first_examples(parts["val"], plan.evaluation.validation_examples)
    for split in (validated, parts["test"]):
        check_episodes(split, plan.test_spec)
    return parts


def other_domain(plan: Plan, source: Source) -> tuple[data.Dataset, data.Split] | None:
    """The data of a cross-domain test, checked and decoded before any training."""
    path = source.test_data
    if not (name := plan.evaluation.dataset):
        if path:
            raise UserError("Name the --test-data with --config.evaluation.dataset=NAME.")
        return None
    dataset = open_data(name, path, None, source.label_column, "--test-data")
    if "test" not in dataset.splits:
        location = path or data.default_path(name)
        raise UserError(f"{location} has no test split. Give --test-data the classes to test on.")
    split = first_examples(dataset.splits["test"], plan.data.examples_per_class)
    check_episodes(split, plan.test_spec)
    load_examples(plan, split)
    return dataset, split
