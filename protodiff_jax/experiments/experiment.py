"""One experiment, from a config and a data set to `results.json`."""

import hashlib
import importlib.metadata
import logging
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from protodiff_jax import __version__, data, plugins
from protodiff_jax.buckets import as_path
from protodiff_jax.configuration import Request, defaults, load_request
from protodiff_jax.errors import UserError, lookup
from protodiff_jax.evaluation import results
from protodiff_jax.experiments import identity
from protodiff_jax.experiments.forecast import warn_if_slow
from protodiff_jax.experiments.initial import settled
from protodiff_jax.experiments.pipeline import Pipeline
from protodiff_jax.experiments.testing import compare_trained
from protodiff_jax.files import Location, read_json, write_json
from protodiff_jax.hub.names import parse_name, split_name
from protodiff_jax.models import datasets, names
from protodiff_jax.models.build import make_plan
from protodiff_jax.models.datasets import Source, data_is_in_usual_place
from protodiff_jax.models.plan import Plan
from protodiff_jax.models.trained import load_model
from protodiff_jax.reporting.report import refresh_report
from protodiff_jax.runtime import hosts, sharding
from protodiff_jax.runtime.compilation import quick_compilation
from protodiff_jax.training.stages import Validation
from protodiff_jax.workdir.folder import FORMAT, Record, Workdir
from protodiff_jax.workdir.settings import MAY_CHANGE, predated, reconcile

# These keys act outside the stages.
_OF_THE_RUN = {"methods", "evaluation.episodes", "evaluation.dataset", *MAY_CHANGE}
# Another processor's rounding may move an accuracy by so many points.
_ROUNDING = 0.15
logger = logging.getLogger(__name__)


def train(
    config: str | os.PathLike[str] | ConfigDict,
    *,
    data: Location | None = None,
    splits: Location | None = None,
    workdir: Location | None = None,
    reuse: Location | Sequence[Location] = (),
    test_data: Location | None = None,
    label_column: str | None = None,
    profile: Location | None = None,
    plugin: Location | Sequence[Location] = (),
    overrides: Mapping[str, Any] | None = None,
) -> list[results.Row]:
    """`protodiff train` as a function: it runs or resumes, and returns the rows of `results.json`.

    `config` is `FILE_OR_NAME[:VARIANT,...]`, or a ConfigDict. The keywords are the flags,
    and `overrides={"seed": 1}` stands for `--config.seed=1`.
    """
    plugins.load(plugin)
    request = load_request(config if isinstance(config, ConfigDict) else str(config), overrides)
    folder = as_path(workdir or Path("runs") / request.name)
    donors = [reuse] if isinstance(reuse, str | os.PathLike) else reuse
    source = Source(_text(data), _text(splits), _text(test_data), label_column)
    trace = as_path(profile) if profile else None
    rows = run_experiment(request, folder, source, reuse=[*map(as_path, donors)], profile=trace)
    hosts.on_first(lambda: refresh_report(folder))
    return rows


def _text(path: Location | None) -> str | None:
    return None if path is None else str(path)


def run_experiment(
    request: Request,
    workdir: Path,
    source: Source,
    *,
    reuse: Sequence[Path] = (),
    test: bool = True,
    profile: Path | None = None,
) -> list[results.Row]:
    """Trains what is left to train, tests every method, and returns the rows of the results.

    A stage that one of the `reuse` workdirs has finished with the same settings is copied from it.
    Without `test` it only trains, and there are no rows. Each stage writes a trace under `profile`.
    On a pod, every host calls this with the same arguments.
    """
    folder = Workdir(workdir)
    stored = folder.description() if folder.exists() else None
    request = settled(request, source, folder)
    if stored:
        plan = make_plan(reconcile(stored, request, folder.path, folder.steps_taken()))
    else:
        plan = make_plan(request.settings)
    _check_request(plan, request)
    rows = _finished_rows(folder, plan) if stored else []
    _require_agreement(folder, plan.settings, bool(rows))
    if rows and not source.is_at_hand(plan.data.name):
        return rows
    dataset = source.open(plan.data.name)
    parts = datasets.checked_splits(plan, dataset, source.data)
    description = _description(folder, stored, request, plan, parts)
    # The workdir does not describe a cross-domain run's test data, so that is always tested again.
    if source.test_data or data_is_in_usual_place(plan.evaluation.dataset):
        rows = []
    tested = (dataset, parts["test"])
    if not rows:
        tested = datasets.other_domain(plan, source) or tested
    with folder.locked(), quick_compilation(plan.settings["quick_compile"]):
        if stored != (folder.description() if folder.exists() else None):
            raise UserError(f"Another run has just used {folder.path}. Run the command again.")
        if rows and stored and not stored["examples"] and not plan.evaluation.dataset:
            _require_same_results(folder, rows, _compare(folder, *tested).rows)
            folder.describe(description)
        location = source.data or data.default_path(plan.data.name)
        folder.note_source(location, source.splits, source.label_column)
        if rows:
            return rows
        folder.describe(description)
        _require_agreement(folder, folder.exists())
        warn_if_slow(plan)
        pipeline = Pipeline(plan, folder, description, parts, [*map(Workdir, reuse)], profile)
        pipeline.train()
        return _test(folder, pipeline.validation, *tested) if test else []


def _check_request(plan: Plan, request: Request) -> None:
    """Refuses a mistyped encoder, and names the command line's keys that nothing here reads."""
    for name, *_ in map(parse_name, split_name(plan.encoder_name)):
        if plan.pretrained and name.isidentifier() and not Path(name).exists():
            lookup(names.table("encoder"), name, "config.encoder.name")
    for key in request.overrides.keys() - _OF_THE_RUN.union(*plan.keys.values()):
        logger.warning("config.%s has no effect: no part of this experiment reads it.", key)


def _compare(folder: Workdir, dataset: data.Dataset, split: data.Split) -> results.Comparison:
    model = load_model(folder.path)
    plan, spec = model.plan, model.plan.test_spec
    setting = "semi-supervised" if spec.unlabelled else "inductive"
    episodes = plan.evaluation.episodes
    protocol = results.Protocol(dataset.name, split, spec, setting, episodes, plan.seed)
    seen = identity.saw_classes(plan, folder.description()["trained_on"], dataset, split)
    return compare_trained(model, list(model.methods.values()), protocol, seen)


def _test(
    folder: Workdir, validation: Validation, dataset: data.Dataset, split: data.Split
) -> list[results.Row]:
    comparison, model = _compare(folder, dataset, split), load_model(folder.path)
    for row in comparison.rows:
        features = model.encoded(row["method"], validation.pool)
        row["validation"] = validation.accuracy(model.methods[row["method"]], features)
    hosts.on_first(lambda: write_json(folder.path / "environment.json", _environment()))
    hosts.on_first(lambda: comparison.write(folder.results, steps=_lengths(model.plan)))
    return comparison.rows


def _require_same_results(folder: Workdir, then: list[results.Row], now: list[results.Row]) -> None:
    """For a workdir with no digest of its examples, its results tell whether they have changed."""
    for old, new in zip(then, now, strict=True):
        if abs(old["accuracy"] - new["accuracy"]) > _ROUNDING:
            raise _other_data(folder, ["test"])


def _other_data(folder: Workdir, splits: list[str]) -> UserError:
    return UserError(
        f"{folder.path} was run on other data: the classes or their examples differ in "
        f"{', '.join(splits)}. Give the same data, or choose another --workdir. To test its "
        "methods on this data, use `protodiff eval`."
    )


def _lengths(plan: Plan) -> Record:
    return {"pretrain": plan.pretrain.steps, "episodic": plan.episodic.steps}


def _require_agreement(folder: Workdir, *facts: Any) -> None:
    """Hosts that saw different things would wait for each other at different places."""
    if len(set(hosts.exchange(hashlib.sha256(repr(facts).encode()).hexdigest()))) > 1:
        raise UserError(
            f"The hosts disagree about the config, the data or what {folder.path} holds. Run the "
            "same command on each, with a workdir that they all see: a network disk or gs://."
        )


def _finished_rows(folder: Workdir, plan: Plan) -> list[results.Row]:
    """The stored results, if every stage's weights are there too. Damaged ones are an error."""
    files = [folder.results, *map(folder.weights_path, plan.stages)]
    if not all(file.is_file() for file in files):
        return []
    for stage in plan.stages:
        folder.load_weights(stage)
    stored = read_json(folder.results, results.FORMAT)
    return stored["results"] if stored.get("steps") == _lengths(plan) else []


def _description(
    folder: Workdir,
    stored: Record | None,
    request: Request,
    plan: Plan,
    parts: dict[str, data.Split],
) -> Record:
    """What `config.json` is to hold. It refuses other data than the folder's."""
    about_data = identity.describe(parts)
    _require_agreement(folder, about_data["data"])
    if not stored:
        keys = ("pretrain.batch", "episodic.tasks")
        return about_data | {
            "name": request.name,
            "release": __version__,
            "config": plan.settings,
            "flags": list(request.overrides),
            "defaults": defaults(),
            "batch_sizes": {key: _round_up(key, plan.settings[key]) for key in keys},
        }
    if changed := identity.changed_splits(stored, about_data):
        raise _other_data(folder, changed)
    implied = predated(stored["config"]).items()
    config = dict(item for item in plan.settings.items() if item not in implied)
    return stored | about_data | {"config": config}


def _round_up(key: str, size: int) -> int:
    devices = 1 if sharding.on_cores() else jax.device_count()
    rounded = -(-size // devices) * devices
    if rounded != size:
        logger.info("Rounding %s up from %d to %d, for %d devices.", key, size, rounded, devices)
    return rounded


def _environment() -> Record:
    names = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")
    return {
        "format": FORMAT,
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in names},
        "system": platform.platform(),
        "hosts": jax.process_count(),
        "devices": [device.device_kind for device in jax.devices()],
    }
