"""The inner loop: the prototypes that overfitting on a task's own queries gives."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jaxtyping import Array, Float, Int

from protodiff_jax.errors import lookup
from protodiff_jax.prototypes import class_means, cosine_logits, cross_entropy
from protodiff_jax.runtime import backend

OPTIMIZERS: dict[str, Callable[[float], optax.GradientTransformation]] = {
    # Moves each array by `rate` times its own length, so one rate suits any scale of features.
    "relative": lambda rate: optax.chain(optax.scale_by_trust_ratio(), optax.scale(-rate)),
    "adam": optax.adam,
    "sgd": optax.sgd,
}


def overfit_prototypes(
    encode: Callable[[Any, Array], Array] | None,
    params: Any,
    support: Float[Array, "task support ..."],
    support_labels: Int[Array, "task support"],
    queries: Float[Array, "task query ..."],
    query_labels: Int[Array, "task query"],
    *,
    way: int,
    steps: int = 10,
    learning_rate: float = 0.05,
    optimizer: str = "relative",
    summarise: Callable[[Array, Array, int], Array] = class_means,
    logits: Callable[[Array, Array], Array] = cosine_logits,
    reencode_queries: bool = False,
    vectorize: bool | None = None,
) -> Float[Array, "task way ..."]:
    """Fine-tunes a copy of the encoder on each task, and returns its prototypes z*.

    The loss is the cross-entropy of the task's queries (Du et al., 2023). Zero steps give the
    vanilla prototypes. The result is a target: no gradient flows through it.

    Args:
      encode: `encode(params, inputs)` gives features. With None the inputs are features already,
        and the descent is on the prototypes themselves.
      params: the encoder's weights, from which every task starts.
      support: inputs to `encode`.
      support_labels: in `range(way)`.
      queries: features, which stay fixed; with `reencode_queries`, inputs to `encode`.
      query_labels: in `range(way)`.
      way: the number of classes.
      steps: gradient steps.
      learning_rate: of `optimizer`.
      optimizer: `relative`, `adam` or `sgd`.
      summarise: from features, labels and `way` to prototypes.
      logits: from query features and prototypes to logits.
      reencode_queries: whether the queries also pass through the tuned weights.
      vectorize: `vmap` over tasks, or take them in turn. The default takes them in turn when an
        encoder is tuned on a CPU, where that is faster, and else uses `vmap`.
    """
    descent = lookup(OPTIMIZERS, optimizer, "inner-loop optimizer")(learning_rate)
    if vectorize is None:
        vectorize = encode is None or not backend.on_cpu()

    def overfit_task(start: Any, task: tuple[Array, ...]) -> Array:
        inputs, labels, query_inputs, answers = task

        def prototypes(tuned: Any) -> Array:
            return summarise(encode(tuned, inputs), labels, way) if encode else tuned

        def loss(tuned: Any) -> Array:
            features = encode(tuned, query_inputs) if encode and reencode_queries else query_inputs
            return cross_entropy(logits(features, prototypes(tuned)), answers)

        def step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], None]:
            tuned, state = carry
            updates, state = descent.update(jax.grad(loss)(tuned), state, tuned)
            return (optax.apply_updates(tuned, updates), state), None

        start = start if encode else summarise(inputs, labels, way)
        (tuned, _), _ = jax.lax.scan(step, (start, descent.init(start)), length=steps)
        return prototypes(tuned)

    @jax.jit
    def overfit_tasks(start: Any, tasks: tuple[Array, ...]) -> Array:
        if vectorize:
            return jax.vmap(overfit_task, in_axes=(None, 0))(start, tasks)
        return jax.lax.map(lambda task: overfit_task(start, task), tasks)

    tasks = (support, support_labels, queries, query_labels)
    return jax.lax.stop_gradient(overfit_tasks(*jax.lax.stop_gradient((params, tasks))))
