"""Compiles every stage before any is trained, to see that it fits an accelerator's memory."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from protodiff_jax.errors import UserError
from protodiff_jax.models.build import make_plan
from protodiff_jax.models.examples import Pool
from protodiff_jax.models.model import Weights
from protodiff_jax.models.plan import Plan
from protodiff_jax.runtime import backend, hosts
from protodiff_jax.training import stages
from protodiff_jax.training.loop import Stage
from protodiff_jax.workdir.folder import STAGE_ONE

# Ways to need less memory for the same weights, from the cheapest in time.
_IN_TURN, _REMAT = {"overfit.tasks": "in_turn"}, {"encoder.remat": True}
_REMEDIES: tuple[dict[str, Any], ...] = ({}, _IN_TURN, _REMAT, _IN_TURN | _REMAT)
# The rest is left for fragmentation, and for the batches that wait their turn.
_USABLE_SHARE = 0.9
logger = logging.getLogger(__name__)


def fitted_plans(
    plan: Plan, names: Sequence[str], pool: Pool, sizes: Mapping[str, int]
) -> dict[str, Plan]:
    """For each of these stages, the plan with whatever its step needs in order to fit."""
    plans = dict.fromkeys(names, plan)
    if backend.free_memory() is not None:
        for name in names:
            if name != STAGE_ONE or (plan.encoder.learns and not plan.init):
                plans[name] = _fitted(plan, name, pool, sizes)
    return plans


def _fitted(plan: Plan, name: str, pool: Pool, sizes: Mapping[str, int]) -> Plan:
    model = plan.models.get(name)
    inner_loop = model and model.overfitting and not model.source
    for changes in _REMEDIES if inner_loop else ({}, _REMAT):
        changed = make_plan(plan.settings | changes)
        stage = rehearsal(changed, name, pool, sizes)
        # The state stays on the device while the validation classes are encoded.
        validating = state_bytes(stage) + encoding_bytes(changed, pool)
        needed, free = max(step_bytes(stage), validating) / 1e9, (backend.free_memory() or 0) / 1e9
        # Every host must choose the same program.
        free = _USABLE_SHARE * float(hosts.gather(np.array([free], np.float32)).min())
        del stage
        if needed <= free:
            remedies = "".join(f", with {key}={value}" for key, value in changes.items())
            logger.info("%s needs %.1f of %.1f GB%s.", name, needed, free, remedies)
            return changed
    key = "pretrain.batch" if name == STAGE_ONE else "episodic.tasks"
    cure = f"Use more devices, or lower config.{key} in a new workdir."
    if validating / 1e9 > free:
        cure = "Validation alone needs more: use a larger device, or config.encoder.dtype=bfloat16."
    raise UserError(
        f"{name} needs {needed:.1f} GB even with rematerialisation, and the device has "
        f"{free:.1f} GB free. {cure}"
    )


def rehearsal(plan: Plan, name: str, pool: Pool, sizes: Mapping[str, int]) -> Stage:
    """A stage with the real one's shapes, which needs no earlier stage to have been trained."""
    if name == STAGE_ONE:
        return stages.stage_one(plan, pool, stages.Validation(plan, pool), sizes["pretrain.batch"])
    source = plan.models[name].source
    origin = untrained_origin(plan, pool) if source or plan.has_stage_one else {}
    if source:
        pool = Pool(pool.split, origin["class_means"]["plain"][pool.split.labels])
    validation = stages.Validation(plan, pool)
    return stages.stage_two(plan, name, origin, pool, validation, sizes["episodic.tasks"])


def untrained_origin(plan: Plan, pool: Pool) -> Weights:
    """Random weights of the form that stage 1 leaves."""
    example: Any = np.asarray(pool.values[:1])
    params, statistics = jax.jit(plan.encoder.init)(jax.random.key(0), example)
    weights = {"params": {"encoder": params}, "statistics": statistics}
    dim = jax.eval_shape(plan.encoder.encode, weights, example).shape[1]
    means = np.random.default_rng(0).standard_normal((len(pool.split.classes), dim), np.float32)
    matrix = np.eye(dim, dtype=np.float32) + means.T @ means / means.size
    return weights | {
        "whitening": {"centre": np.zeros(dim, np.float32), "matrix": matrix},
        "class_means": {"plain": means, "whitened": means},
    }


def step_bytes(stage: Stage) -> int:
    """What XLA would allocate on one device for the stage's largest step. Nothing is run."""
    phases: Any = stage.phases
    arguments = jax.device_get(stage.state), stage.batch(0)
    return max(_program_bytes(step.lower(*arguments)) for step in phases.values())


def encoding_bytes(plan: Plan, pool: Pool) -> int:
    """What one device needs in order to encode a batch, as validation and testing do."""
    if not plan.encoder.learns:
        return 0
    shape = (backend.images_at_once(), *pool.values.shape[1:])
    batch: Any = jax.ShapeDtypeStruct(shape, pool.values.dtype)
    params, statistics = jax.eval_shape(plan.encoder.init, jax.random.key(0), batch)
    weights = {"params": {"encoder": params}, "statistics": statistics}
    return _program_bytes(jax.jit(plan.encoder.encode).lower(weights, batch))


def state_bytes(stage: Stage) -> int:
    """The size of a stage's weights and its optimizer's state."""
    return sum(leaf.nbytes for leaf in jax.tree.leaves(stage.state))


def _program_bytes(lowered: Any) -> int:
    sizes = lowered.compile().memory_analysis()
    kept = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return kept + sizes.temp_size_in_bytes
