"""One experiment, from a config and a data set to `results.json`."""

import hashlib
import importlib.metadata
import logging
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from protodiff_jax import data
from protodiff_jax.configuration import Request
from protodiff_jax.errors import UserError, lookup
from protodiff_jax.evaluation import results
from protodiff_jax.experiments.forecast import warn_if_slow
from protodiff_jax.experiments.initial import settled
from protodiff_jax.experiments.pipeline import Pipeline
from protodiff_jax.experiments.testing import compare_trained
from protodiff_jax.files import read_json, write_json
from protodiff_jax.hub.names import parse_name, split_name
from protodiff_jax.models import datasets, names
from protodiff_jax.models.build import make_plan
from protodiff_jax.models.plan import Plan
from protodiff_jax.models.trained import load_model
from protodiff_jax.runtime import hosts, sharding
from protodiff_jax.runtime.compilation import quick_compilation
from protodiff_jax.training.stages import Validation
from protodiff_jax.workdir.folder import FORMAT, Record, Workdir
from protodiff_jax.workdir.settings import MAY_CHANGE, predated, reconcile

# These keys act outside the stages.
_OF_THE_RUN = {"methods", "evaluation.episodes", "evaluation.dataset", *MAY_CHANGE}
logger = logging.getLogger(__name__)


def run_experiment(
    request: Request,
    workdir: Path,
    data_path: str | None = None,
    splits: str | None = None,
    *,
    reuse: Sequence[Path] = (),
    test: bool = True,
    test_data: str | None = None,
    profile: Path | None = None,
) -> list[results.Row]:
    """Trains what is left to train, tests every method, and returns the rows of the results.

    A stage that one of the `reuse` workdirs has finished with the same settings is copied from it.
    Without `test` it only trains, and there are no rows. `test_data` is where the data set of
    `config.evaluation.dataset` is. Each stage writes a trace under `profile`. On a pod, every host
    calls this with the same arguments.
    """
    folder = Workdir(workdir)
    request = settled(request, folder)
    stored = folder.description() if folder.exists() else None
    plan = make_plan(reconcile(stored, request, folder.path) if stored else request.settings)
    _check_request(plan, request)
    rows = _finished_rows(folder, plan) if stored and not test_data else []
    _require_agreement(folder, plan.settings, bool(rows))
    if rows and not data_path:
        return rows
    dataset = datasets.open_data(plan.data.name, data_path, splits)
    parts = datasets.checked_splits(plan, dataset, data_path)
    description = _description(folder, stored, request, plan, parts)
    tested = None if rows else datasets.other_domain(plan, test_data)
    with folder.locked(), quick_compilation(plan.settings["quick_compile"]):
        if stored != (folder.description() if folder.exists() else None):
            raise UserError(f"Another run has just used {folder.path}. Run the command again.")
        folder.note_source(data_path or data.default_path(plan.data.name), splits)
        if rows:
            return rows
        folder.describe(description)
        _require_agreement(folder, folder.exists())
        warn_if_slow(plan)
        pipeline = Pipeline(plan, folder, description, parts, [*map(Workdir, reuse)], profile)
        pipeline.train()
        return (
            _test(folder, pipeline.validation, *(tested or (dataset, parts["test"])))
            if test
            else []
        )


def _check_request(plan: Plan, request: Request) -> None:
    """Refuses a mistyped encoder, and names the command line's keys that nothing here reads."""
    for name, *_ in map(parse_name, split_name(plan.encoder_name)):
        if plan.pretrained and name.isidentifier() and not Path(name).exists():
            lookup(names.table("encoder"), name, "config.encoder.name")
    for key in request.overrides.keys() - _OF_THE_RUN.union(*plan.keys.values()):
        logger.warning("config.%s has no effect: no part of this experiment reads it.", key)


def _test(
    folder: Workdir, validation: Validation, dataset: data.Dataset, split: data.Split
) -> list[results.Row]:
    model = load_model(folder.path)
    plan, methods = model.plan, list(model.methods.values())
    spec, episodes = plan.test_spec, plan.evaluation.episodes
    setting = "semi-supervised" if spec.unlabelled else "inductive"
    protocol = results.Protocol(dataset.name, split, spec, setting, episodes, plan.seed)
    comparison = compare_trained(model, methods, protocol, data.from_imagenet(dataset))
    for row, method in zip(comparison.rows, methods, strict=True):
        features = model.encoded(method.name, validation.pool)
        row["validation"] = validation.accuracy(method, features)
    hosts.on_first(lambda: write_json(folder.path / "environment.json", _environment()))
    hosts.on_first(lambda: comparison.write(folder.results, steps=_lengths(plan)))
    return comparison.rows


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
    """What `config.json` is to hold. It refuses other classes than the folder's."""
    classes = {
        name: hashlib.sha256(repr((split.classes, np.bincount(split.labels).tolist())).encode())
        .hexdigest()[:16]
        for name, split in parts.items()
    }  # fmt: skip
    _require_agreement(folder, classes)
    if not stored:
        keys = ("pretrain.batch", "episodic.tasks")
        sizes = {key: _round_up(key, plan.settings[key]) for key in keys}
        stored = {"name": request.name, "data": classes, "batch_sizes": sizes}
        stored["defaults"] = request.defaults
    if changed := [name for name in classes if classes[name] != stored["data"].get(name)]:
        raise UserError(
            f"{folder.path} was trained on other data: the classes or their sizes differ in "
            f"{', '.join(changed)}. Give the same data, or choose another --workdir."
        )
    implied = predated(stored["config"]).items() if "config" in stored else ()
    return stored | {"config": dict(item for item in plan.settings.items() if item not in implied)}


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
