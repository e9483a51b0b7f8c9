"""Tells a user with no accelerator how long a large experiment would take."""

import logging
from typing import Any

import jax
import jax.numpy as jnp

from protodiff_jax.models.optimization import Optimization
from protodiff_jax.models.plan import Plan
from protodiff_jax.runtime import backend
from protodiff_jax.runtime.cores import available

# What one core of a recent CPU sustains in training, with some rounding.
_OPERATIONS_A_SECOND = 4e10
_HOURS_WORTH_A_WARNING = 2
logger = logging.getLogger(__name__)


def cpu_hours(plan: Plan, cores: int) -> float:
    """A rough estimate, from the encoder's arithmetic and the number of training images."""
    encoder, spec, first = plan.encoder, plan.train_spec, plan.pretrain
    if encoder.view is None:
        return 0.0
    image: Any = jax.ShapeDtypeStruct((1, *plan.data.pixels.shape), jnp.uint8)
    params, statistics = jax.eval_shape(encoder.init, jax.random.key(0), image)
    weights = {"params": {"encoder": params}, "statistics": statistics}
    cost: Any = jax.jit(encoder.encode).lower(weights, image).cost_analysis()

    def area(stage: Optimization) -> float:
        return (stage.crop_size / plan.data.image_size or 1) ** 2

    images = first.steps * first.batch * area(first)
    for name, model in plan.models.items():
        passes = 1 + (model.overfitting.steps if model.overfitting else 0)
        a_task = spec.way * (spec.shot * passes + spec.query + spec.unlabelled)
        tasks = 0 if model.source else plan.steps(name)[-1] * plan.episodic.tasks
        images += tasks * a_task * area(plan.episodic)
    # A gradient costs about three forward passes.
    return 3 * cost["flops"] * images / (_OPERATIONS_A_SECOND * cores) / 3600


def warn_if_slow(plan: Plan) -> None:
    """Logs the estimate if it is long."""
    if backend.on_cpu() and (hours := cpu_hours(plan, available())) > _HOURS_WORTH_A_WARNING:
        logger.warning(
            "No accelerator was found. On this CPU the experiment will take roughly %s. "
            "For one sized to a CPU, add :cpu to the config's name.",
            f"{hours:.0f} hours" if hours < 48 else f"{hours / 24:.0f} days",
        )
