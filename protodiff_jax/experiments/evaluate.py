"""`evaluate`: scores a workdir's methods, or those that need no training, on episodes."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from protodiff_jax import plugins
from protodiff_jax.buckets import as_path
from protodiff_jax.configuration import Flat, flatten, whole
from protodiff_jax.data import Split, open_dataset
from protodiff_jax.episodes import EpisodeSpec
from protodiff_jax.errors import UserError, lookup
from protodiff_jax.evaluation.results import Protocol, Row, scores_path
from protodiff_jax.evaluation.views import MOST_VIEWS
from protodiff_jax.experiments.identity import saw_classes
from protodiff_jax.experiments.testing import compare_frozen, compare_trained
from protodiff_jax.files import Location, claim, write_csv
from protodiff_jax.methods.base import Method
from protodiff_jax.models import names
from protodiff_jax.models.build import make_plan, weightless_method
from protodiff_jax.models.examples import first_examples
from protodiff_jax.models.trained import load_model
from protodiff_jax.runtime.compilation import quick_compilation
from protodiff_jax.workdir.folder import Workdir

_SETTINGS = dict.fromkeys(["inductive", "transductive", "semi-supervised"])
_MOST_EPISODES = 1_000_000
_POOL = 5
# Omniglot's protocol, for classes that are as small as its own and have groups.
_QUERIES_IN_GROUPS, _SMALL_CLASS = 5, 20


def evaluate(
    workdir: Location | None = None,
    *,
    data: Location,
    encoder: str | None = None,
    splits: Location | None = None,
    label_column: str | None = None,
    split: str = "test",
    method: str | Sequence[str] | None = None,
    way: int | str | None = None,
    shot: int | str | None = None,
    query: int | None = None,
    episodes: int | None = None,
    setting: str | None = None,
    pool: int | None = None,
    distractors: int | None = None,
    imbalance: float | None = None,
    views: int = 1,
    seed: int | None = None,
    out: Location | None = None,
    per_class: Location | None = None,
    episode_files: Location | None = None,
    overwrite: bool = False,
    plugin: Location | Sequence[Location] = (),
    overrides: Mapping[str, Any] | None = None,
) -> list[Row]:
    """`protodiff eval` as a function. It returns the rows that `results.json` would hold.

    The keywords are that command's flags, and `overrides={"sampler.steps": 10}` stands for
    `--config.sampler.steps=10`. Give either a `workdir` or an `encoder`.
    """
    if (workdir is None) == (encoder is None):
        raise UserError("Give either a workdir or an encoder.")
    _check_range("query", query, 1)
    _check_range("episodes", episodes, 2, _MOST_EPISODES)
    _check_range("pool", pool, 1)
    _check_range("distractors", distractors, 0)
    _check_range("imbalance", imbalance, 0.001)
    _check_range("views", views, 1, MOST_VIEWS)
    _check_range("seed", seed, 0, 2**31 - 1)
    sizes = _sizes("way", way, 2) | _sizes("shot", shot, 1)
    sizes |= {
        "query": query,
        "imbalance": imbalance,
        "unlabelled": pool,
        "distractors": distractors,
    }
    scores = scores_path(as_path(out)) if out else None
    for output in filter(None, [out, scores, per_class, episode_files]):
        claim(output, overwrite)
    plugins.load(plugin)
    if isinstance(method, str):
        method = [name.strip() for name in method.split(",")]
    overrides = flatten(overrides or {})
    folder = None if workdir is None else Workdir(as_path(workdir))
    # Code that is compiled otherwise than the run's own rounds otherwise, and breaks ties anew.
    with quick_compilation(folder is not None and folder.settings()["quick_compile"]):
        untrained, others = _plugged_in(method or [], overrides, folder)
        if others and not folder:
            raise UserError("--config.KEY=VALUE applies to a --workdir, or to a plug-in's method.")
        model = load_model(folder.path, others) if folder else None
        plan = model.plan if model else make_plan(whole({"encoder.name": encoder}))
        dataset = open_dataset(data, splits, label_column=label_column)
        tested = lookup(dataset.splits, split, f"split of {data}")
        usual = plan.test_spec if model else _usual_spec(tested)
        setting = setting or ("semi-supervised" if usual.unlabelled else "inductive")
        spec = _episode_spec(usual, sizes, setting, has_groups=tested.groups is not None)
        if limit := plan.data.examples_per_class:
            queries = spec.query * spec.way if spec.imbalance else spec.query
            tested = first_examples(tested, max(limit, spec.shot + queries + spec.unlabelled))
        episodes, seed = episodes or plan.evaluation.episodes, plan.seed if seed is None else seed
        protocol = Protocol(dataset.name, tested, spec, setting, episodes, seed, views)
        trained = model.methods if model else {}
        methods = names.for_evaluation(method, trained | untrained, setting != "inductive")
        trained_on = folder.description()["trained_on"] if folder else []
        seen = saw_classes(plan, trained_on, dataset, tested)
        if model:
            comparison = compare_trained(model, methods, protocol, seen)
        else:
            comparison = compare_frozen(plan, methods, protocol, seen)
    assert comparison.details
    if out:
        comparison.write(as_path(out), **({"overrides": overrides} if overrides else {}))
    if per_class:
        write_csv(per_class, *comparison.details.by_class())
    if episode_files:
        write_csv(episode_files, *comparison.details.by_example())
    return comparison.rows


def _check_range(flag: str, value: float | None, least: float, most: float = math.inf) -> None:
    if value is not None and not (least <= value <= most and math.isfinite(value)):
        bounds = f"from {least} to {most}" if most < math.inf else f"{least} or more"
        raise UserError(f"--{flag} is {value}. Make it {bounds}.")


def _sizes(flag: str, value: int | str | None, least: int) -> dict[str, Any]:
    """Reads `N` or `LEAST-MOST` as fields of an `EpisodeSpec`."""
    if value is None:
        return {}
    found = re.fullmatch(r"(\d+)(?:-(\d+))?", str(value).strip())
    if not found:
        raise UserError(f"--{flag} is {value!r}. Give a whole number, or a range such as 5-20.")
    first, last = int(found[1]), int(found[2] or found[1])
    _check_range(flag, first, least)
    if first > last:
        raise UserError(f"--{flag} is {value}: put the smaller number first.")
    return {flag: last, f"least_{flag}": first if first < last else 0}


def _plugged_in(
    asked: Sequence[str], overrides: Flat, folder: Workdir | None
) -> tuple[dict[str, Method], Flat]:
    """Those of the plug-ins' learners that are asked for and untrained, and the keys left over.

    Each one's gain is measured from the first method that is asked for.
    """
    trained = folder.settings()["methods"] if folder else []
    methods, others = {}, dict(overrides)
    for name in asked:
        if name in plugins.parts("learner") and name not in trained:
            own = plugins.REGISTERED[name].settings
            others = {key: value for key, value in others.items() if key not in own}
            baseline = None if name == asked[0] else asked[0]
            methods[name] = weightless_method(name, whole(overrides), baseline)
    return methods, others


def _usual_spec(split: Split) -> EpisodeSpec:
    small_classes = len(split.labels) <= _SMALL_CLASS * len(split.classes)
    if split.groups is not None and small_classes:
        return EpisodeSpec(query=_QUERIES_IN_GROUPS)
    return EpisodeSpec()


def _episode_spec(
    usual: EpisodeSpec, sizes: Mapping[str, Any], setting: str, has_groups: bool
) -> EpisodeSpec:
    """The usual episodes, with those of the sizes that were given."""
    lookup(_SETTINGS, setting, "--setting")
    changes = {key: value for key, value in sizes.items() if value is not None}
    if setting == "semi-supervised":
        changes.setdefault("unlabelled", usual.unlabelled or _POOL)
    elif changes.get("unlabelled") or changes.get("distractors"):
        raise UserError("--pool and --distractors need --setting=semi-supervised.")
    else:
        changes |= {"unlabelled": 0, "distractors": 0}
    return dataclasses.replace(usual, grouped=usual.grouped and has_groups, **changes)
