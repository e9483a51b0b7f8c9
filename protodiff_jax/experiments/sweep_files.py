"""Reads a sweep file, or a plain config as the sweep of its methods."""

import dataclasses
import re
from collections.abc import Sequence

from ml_collections import ConfigDict

from protodiff_jax.ablation import METHODS_TABLE, Ablation, Row
from protodiff_jax.config_files import run_config_file
from protodiff_jax.configuration import (
    Flat,
    as_config,
    flatten,
    parse_overrides,
    whole,
    with_plugins,
)
from protodiff_jax.errors import UserError
from protodiff_jax.models.build import make_plan
from protodiff_jax.models.names import STAGE_ONE_ROWS


def load_sweep(
    spec: str, overrides: Sequence[str] = (), shots: Sequence[int] = (), seeds: Sequence[int] = ()
) -> dict[str, Ablation]:
    """Reads `FILE_OR_NAME:NAME[,VARIANT]`, and applies what the command line changes."""
    path, _, given = run_config_file(spec)
    changes = parse_overrides(overrides)
    if isinstance(given, ConfigDict):
        given = {METHODS_TABLE: _methods_table(given, changes)}
    ablations = given.values() if isinstance(given, dict) else ()
    if not ablations or not all(isinstance(ablation, Ablation) for ablation in ablations):
        raise UserError(
            f"{path} is neither a config nor a sweep. Its get_config must return a ConfigDict, or "
            "a dictionary of Ablations as configs/ablations.py does."
        )
    sweep = {}
    for name, ablation in given.items():
        _check(name, ablation)
        config = as_config(whole(flatten(ablation.config) | changes))
        own_shots = () if "episode.shot" in changes else ablation.shots
        own_seeds = () if "seed" in changes else ablation.seeds
        sweep[name] = dataclasses.replace(
            ablation,
            config=config,
            shots=[*dict.fromkeys(shots or own_shots or [config.episode.shot])],
            seeds=[*dict.fromkeys(seeds or own_seeds or [config.seed])],
        )
    return sweep


def _methods_table(config: ConfigDict, changes: Flat) -> Ablation:
    """The rows that `train` prints, with the first of `config.methods` as the reference."""
    plan = make_plan(with_plugins(whole(flatten(config) | changes)))
    methods = [*STAGE_ONE_ROWS, *plan.methods] if plan.has_stage_one else plan.methods
    rows = [Row(method, method=method) for method in methods]
    return Ablation("Method", config, rows, plan.methods[0], seeds=(0, 1, 2))


def _check(name: str, ablation: Ablation) -> None:
    if not re.fullmatch(r"\w[\w-]*", str(name)):
        raise UserError(f"The ablation {name!r} names files. Use only letters, digits, _ and -.")
    labels = [(row.series, row.label) for row in ablation.rows]
    if not labels or len(set(labels)) < len(labels):
        raise UserError(f"The ablation {name} needs one row or more, each with its own label.")
    for row in ablation.rows:
        ablation.reference_of(row)
