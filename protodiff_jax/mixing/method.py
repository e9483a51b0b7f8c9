"""The method `mixing`: `lda`, corrected by what the unlabelled examples say."""

from typing import Any

from jaxtyping import Array, Bool, Float, PRNGKeyArray

from protodiff_jax.episodes import Task
from protodiff_jax.methods import arrays, discriminant
from protodiff_jax.methods.base import Fitted, Method
from protodiff_jax.mixing import geometry, network
from protodiff_jax.mixing.network import Parameters, Problem, Verdict
from protodiff_jax.mixing.shift import find_shift, remove_shift
from protodiff_jax.mixing.weights import read_weights
from protodiff_jax.prototypes import IMPOSSIBLE

SHIFT_NOTICE = (
    "The unlabelled examples differ as a whole from the labelled ones, as photos do from catalogue "
    "pictures, and that difference was removed. An accuracy measured on the labelled examples will "
    "not hold for the others: label a few of those to find out."
)


def pose(
    key: PRNGKeyArray, task: Task, features: Float[Array, "row dim"], pool: Bool[Array, " row"]
) -> tuple[Fitted, Problem]:
    """`lda`'s fit and the network's problem, for rows that begin with the task's support.

    Rows in neither the support nor the `pool` are scored as new examples would be.
    """
    xp = arrays.namespace(features)
    labels = (task.support_labels == xp.arange(task.way)[:, None]) & task.support_mask
    labels = xp.pad(labels, ((0, 0), (0, len(pool) - len(task.support))))
    support, present = labels.any(0), labels.any(1)
    shift = find_shift(features, support, pool, present.sum())
    features = remove_shift(shift, features)
    fitted = discriminant.fit(key, task._replace(support=features[: len(task.support)]))
    space, links = geometry.survey(features, support | pool, task.way)
    start, labels = _start(fitted, features), labels.astype(features.dtype)
    no_prior = xp.zeros_like(start)
    problem = Problem(space, links, labels, present, pool, start, no_prior, shift.any())
    return fitted | {"shift": shift}, problem


def fit(parameters: Parameters, key: PRNGKeyArray, task: Task) -> Fitted:
    """Infers the pool's weight in each class. With no unlabelled example, this is `lda`."""
    xp = arrays.namespace(task.support)
    if not len(task.unlabelled):
        return discriminant.fit(key, task)
    mask = xp.concatenate([task.support_mask, task.unlabelled_mask])
    features = xp.concatenate([task.support, task.unlabelled]).astype(xp.float32)
    features = xp.where(mask[:, None], features, task.support[task.support_mask.argmax()])
    pool = xp.pad(task.unlabelled_mask, (len(task.support), 0))
    fitted, problem = pose(key, task, features, pool)
    if task.unlabelled_prior is not None:
        prior = xp.where(task.unlabelled_mask, task.unlabelled_prior.T, 0)
        problem = problem._replace(prior=xp.pad(prior, ((0, 0), (len(task.support), 0))))
    verdict = network.infer(parameters, problem)[0]
    # The weights go with it, so that a stored fit outlives them.
    weights = {f"weights.{name}": array for name, array in parameters.items()}
    return fitted | weights | _flatten("problem", problem) | _flatten("verdict", verdict)


def score(fitted: Fitted, queries: Float[Array, "query dim"]) -> Array:
    """Class logits. A query that is in the pool gets the answer that was found for it there."""
    xp = arrays.namespace(fitted["weights"])
    if "shift" not in fitted:
        return discriminant.score(fitted, queries)
    problem, verdict = rebuild("problem", Problem, fitted), rebuild("verdict", Verdict, fitted)
    queries = remove_shift(fitted["shift"], queries)
    start = _start(fitted, queries)
    links, twins = geometry.link(problem.space, queries, problem.pool)
    logits = network.classify(weights_of(fitted), problem, verdict, links, start, twins)
    return xp.where(problem.present, xp.where(problem.pool.any(), logits, start).T, IMPOSSIBLE)


def weights_of(fitted: Fitted) -> Parameters:
    """The network that a fit holds."""
    keys = [key for key in fitted if key.startswith("weights.")]
    return {key.removeprefix("weights."): fitted[key] for key in keys}


def _flatten(name: str, part: Any) -> Fitted:
    """Nested named tuples as a plain table of arrays, which is what can be stored."""
    if not hasattr(part, "_fields"):
        return {name: part}
    tables = (_flatten(f"{name}.{field}", getattr(part, field)) for field in part._fields)
    return {key: array for table in tables for key, array in table.items()}


def rebuild(name: str, kind: Any, fitted: Fitted) -> Any:
    """The named tuple of that `kind` which a fit holds under `name`."""
    if name in fitted:
        return fitted[name]
    parts = kind.__annotations__.items()
    return kind(*(rebuild(f"{name}.{field}", part, fitted) for field, part in parts))


def _start(fitted: Fitted, features: Array) -> Float[Array, "way row"]:
    return (discriminant.score(fitted, features) * (fitted["counts"] > 0)).T.copy()


def _notices(fitted: Fitted) -> list[str]:
    return [SHIFT_NOTICE] if "shift" in fitted and fitted["shift"].any() else []


def _fit_shipped(key: PRNGKeyArray, task: Task) -> Fitted:
    return fit(read_weights()["mixing"], key, task)


METHOD = Method("mixing", _fit_shipped, score, "optional", "lda", notices=_notices, in_numpy=True)
