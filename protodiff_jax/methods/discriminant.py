"""Linear discriminant analysis for a few examples in many dimensions.

Features are first brought near to equal variance. A query then goes to the class whose mean is
nearest, by a blend of angle and distance, in the metric A⁻¹ of A = within-class scatter +
ridge · I. Directions in which the examples of one class differ count for less. With one example a
class there is no scatter; with many, the ridge fades.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from protodiff_jax.episodes import Task
from protodiff_jax.methods import arrays
from protodiff_jax.methods.base import Fitted, LeftOut
from protodiff_jax.methods.standardising import class_counts, standardise, standardised
from protodiff_jax.prototypes import IMPOSSIBLE

# These three and the sharpness in `_gains` come from benchmarks/accuracy/practitioner_defaults.py.
RIDGE = 0.3
VARIANCE_FLOOR = 0.2
DISTANCE_SHARE = 0.7
# Angles beat distances in an embedding, but cannot tell apart three classes on a line. So they are
# seen from a point above the centre, whose height matters below about this many dimensions.
FEW_DIMENSIONS = 16
# A feature is loud at this many times the usual variance. Loud noise may raise the variance floor
# by the second factor at most, which image features do not reach.
_LOUD, _MOST_RAISED = 100.0, 4.0


class _Analysis(NamedTuple):
    """The support in the fit's own coordinates.

    Attributes:
      frame: the metric, and all else that `score` needs but the weights and biases.
      directions: of the classes' means, from the centre.
      residuals: of the examples, from their classes' means.
      noise: a new example's expected squared distance from its class's true mean.
      between: that of a true mean from the centre.
    """

    frame: Fitted
    directions: Any
    residuals: Any
    noise: Any
    between: Any


def fit(key: PRNGKeyArray, task: Task) -> Fitted:
    """Finds the metric, the centre, and each class's direction from the centre."""
    return _fitted(_analyse(task))


def fit_and_leave_out(task: Task) -> tuple[Fitted, LeftOut]:
    """The fit of a task of NumPy arrays, and a way to score without one of its examples."""
    analysis = _analyse(task)
    return _fitted(analysis), functools.partial(_left_out, task, analysis)


def _left_out(task: Any, analysis: _Analysis, queries: Any, without: np.ndarray) -> np.ndarray:
    """Each query's logits, had the support lacked the example that `without` numbers.

    That example's class needs another. Taking it away moves one mean along its residual r, and
    changes the metric by Sherman and Morrison's formula. So nothing is fitted again, and only the
    features' scales and the two variances still owe anything to the example.
    """
    frame, directions, residuals, noise, between = analysis
    labels, r = task.support_labels[without], residuals[without]
    own = labels[:, None] == np.arange(task.way)
    counts, queries = frame["counts"] - own, standardised(frame, queries)

    def of_own(table: np.ndarray) -> np.ndarray:
        return np.take_along_axis(table, labels[:, None], 1)

    # Inner products in the old metric: q is the query, k each class, and c the example's own.
    bent_k, bent_r = _apply(frame, directions), _apply(frame, r)
    table = directions @ bent_k.T
    q_q, q_k, c_k = _squared_lengths(frame, queries)[:, None], queries @ bent_k.T, table[labels]
    q_r, r_r = (np.einsum("ij,ij->i", each, bent_r)[:, None] for each in (queries, r))
    k_r, k_k = r @ bent_k.T, table.diagonal()

    # The own class's mean takes a step along r, and the centre, with it, one along r and c.
    shares = []
    for sizes in (counts + own, counts):
        precisions = (sizes > 0) / (between + noise / np.maximum(sizes, 1))
        shares.append(of_own(precisions) / precisions.sum(1, keepdims=True))
    along_c = (shares[0] - shares[1]) / (1 - shares[0])
    q_step = shares[1] / of_own(counts)
    k_step = q_step - own / of_own(counts)
    c_r, c_c = of_own(k_r), of_own(c_k)
    stretch = 1 / np.maximum(of_own(counts) / (of_own(counts) + 1) - r_r, 1e-4)

    def afterwards(a_b: Any, first: tuple[Any, ...], second: tuple[Any, ...]) -> Any:
        """A product of two vectors. Each comes as its products with c and r, and its step."""
        (a_c, a_r, a_step), (b_c, b_r, b_step) = first, second
        a_b = a_b + along_c * (a_c + b_c) + along_c**2 * c_c
        a_r, b_r = a_r + along_c * c_r, b_r + along_c * c_r
        a_b = a_b + a_step * b_r + b_step * a_r + a_step * b_step * r_r
        return a_b + stretch * (a_r + a_step * r_r) * (b_r + b_step * r_r)

    q, k = (of_own(q_k), q_r, q_step), (c_k, k_r, k_step)
    gains, biases = _gains(frame, np.maximum(afterwards(k_k, k, k), 0), noise, counts)
    lengths = np.sqrt(np.maximum(afterwards(q_q, q, q), 0) + frame["height"])
    logits = (afterwards(q_k, q, k) * gains + biases) / lengths
    return np.where(counts > 0, logits, IMPOSSIBLE)


def _analyse(task: Task) -> _Analysis:
    xp = arrays.namespace(task.support)
    support, fitted = standardise(task)
    labels, mask, counts = task.support_labels, task.support_mask, class_counts(task)
    means = arrays.segment_sum(support, labels, task.way) / xp.maximum(counts, 1)[:, None]
    residuals = xp.where(mask[:, None], support - means[labels], 0)
    noisy = xp.square(residuals).sum(0) > 0.05 * xp.square(support).sum(0)
    spreads = even_spreads(support, VARIANCE_FLOOR * (1 + 20 / counts.sum()), noisy)
    means, residuals, scale = means / spreads, residuals / spreads, fitted["scale"] * spreads
    metric = _metric(residuals)
    sizes = xp.where(mask, counts[labels], 1)
    noise = _noise(_squared_lengths(metric, residuals), sizes)

    # The centre weighs each mean by its precision. Any other weights move the boundary between a
    # small class and a large one, because the small one's mean has strayed further.
    present = counts > 0
    way = arrays.count(present)
    offsets = _squared_lengths(metric, means - means.sum(0) / way)
    spread = xp.maximum((present * offsets).sum() / xp.maximum(way - 1, 1), 1e-12)
    errors = present * noise / xp.maximum(counts, 1)
    between = xp.maximum(spread - errors.sum() / way, 0.1 * spread)
    precisions = present / (between + errors)
    centre = precisions @ means / precisions.sum()

    frame = metric | {
        "origin": fitted["origin"] + centre * scale,
        "scale": scale,
        "height": FEW_DIMENSIONS / support.shape[1] * spread,
        "counts": counts,
    }
    return _Analysis(frame, means - centre, residuals, noise, between)


def _fitted(analysis: _Analysis) -> Fitted:
    frame, directions, _, noise, _ = analysis
    gains, biases = _gains(frame, _squared_lengths(frame, directions), noise, frame["counts"])
    return frame | {"weights": _apply(frame, directions).T * gains, "biases": biases}


def _gains(frame: Fitted, lengths: Any, noise: Any, counts: Any) -> tuple[Any, Any]:
    """Each class's factor and bias, from its direction's squared length and its size."""
    xp = arrays.namespace(lengths)
    present = frame["counts"] > 0
    way = arrays.count(present)
    # Calibrated on average over the development tasks: more classes and shots want more.
    shots = frame["counts"].sum() / way
    lift = FEW_DIMENSIONS / len(frame["scale"])
    sharpness = one_shot_sharpness(way) * (1.8 - 0.8 / shots) * (1 + lift)
    lengths = lengths + frame["height"]
    # Distance is blended in as the means become reliable, less the part that is their own error.
    share = DISTANCE_SHARE * (1 - 1 / shots)
    errors = present * noise / xp.maximum(counts, 1)
    by_angle = sharpness * (1 - share) / xp.sqrt(lengths)
    by_distance = sharpness * share / xp.sqrt((present * lengths).sum(-1, keepdims=True) / way)
    gains = by_angle + by_distance
    return gains, frame["height"] * gains - by_distance * (lengths - errors) / 2


def one_shot_sharpness(way: Any) -> Any:
    """The logit of a cosine of 1, with one example of each of so many classes."""
    return 3.5 + 2 * arrays.namespace(way).log(way)


def score(fitted: Fitted, queries: Float[Array, "query dim"]) -> Float[Array, "query way"]:
    """Linear in the query, and divided by its length so that an outlier is not made certain."""
    xp = arrays.namespace(fitted["weights"])
    queries = standardised(fitted, queries)
    lengths = xp.sqrt(_squared_lengths(fitted, queries) + fitted["height"])
    logits = (queries @ fitted["weights"] + fitted["biases"]) / lengths[:, None]
    return xp.where(fitted["counts"] > 0, logits, IMPOSSIBLE)


def even_spreads(
    centred: Float[Array, "row dim"], floor: Array | float, noisy: Bool[Array, " dim"] | bool
) -> Float[Array, " dim"]:
    """Divisors that even out the features' variances, and keep their sum.

    Each variance first gains `floor` times the mean one. Features that are far louder than the rest
    and `noisy`, varying within the classes, would make that mean drown the others, so they count
    for little in it. The rows' mean squared length must be 1.
    """
    xp = arrays.namespace(centred)
    variances = xp.square(centred).sum(0) / xp.maximum(xp.square(centred).sum(), 1) + 1e-20
    logs, varies = xp.log(variances), variances > 1e-18

    def mean(values: Array, among: Array) -> Array:
        return (values * among).sum() / xp.maximum(arrays.count(among), 1)

    usual = mean(logs, varies & (logs <= mean(logs, varies) + math.log(10)))
    quiet = ~(noisy & (logs > usual + math.log(_LOUD)))
    ceiling = _MOST_RAISED * mean(variances, quiet)
    # Past the ceiling, a loud feature gains as much for its size as the others do.
    typical = xp.where(quiet, ceiling, _MOST_RAISED * variances)
    floored = variances + floor * xp.where(variances.mean() > ceiling, typical, variances.mean())
    return xp.sqrt(floored * (variances / floored).sum() / variances.sum())


def _metric(residuals: Float[Array, "row dim"]) -> Fitted:
    """A⁻¹ as `whitener`ᵀ `whitener`, or with few rows as (I − `nuisance`ᵀ `nuisance`) / ridge."""
    xp = arrays.namespace(residuals)
    count, dim = residuals.shape
    gram = arrays.gram(residuals if count < dim else residuals.T)
    identity = xp.eye(len(gram), dtype=gram.dtype)
    if count < dim:  # Woodbury's identity.
        return {"nuisance": arrays.divide_by_root(gram + RIDGE * identity, residuals)}
    return {"whitener": arrays.divide_by_root(gram + RIDGE * identity, identity)}


def _apply(metric: Fitted, rows: Float[Array, "row dim"]) -> Float[Array, "row dim"]:
    if "whitener" in metric:
        return rows @ metric["whitener"].T @ metric["whitener"]
    return (rows - rows @ metric["nuisance"].T @ metric["nuisance"]) / RIDGE


def _squared_lengths(metric: Fitted, rows: Float[Array, "row dim"]) -> Float[Array, " row"]:
    xp = arrays.namespace(rows)
    if "whitener" in metric:
        return xp.square(rows @ metric["whitener"].T).sum(1)
    removed = xp.square(rows @ metric["nuisance"].T).sum(1)
    return xp.maximum(xp.square(rows).sum(1) - removed, 0) / RIDGE


def _noise(leverages: Float[Array, " row"], class_sizes: Float[Array, " row"]) -> Array:
    """A new example's expected squared distance from its class's true mean.

    Each residual is measured in the metric that the others give, by Sherman and Morrison's formula.
    """
    xp = arrays.namespace(leverages)
    leverages = leverages * class_sizes / xp.maximum(class_sizes - 1, 1)
    held_out = leverages / xp.maximum(1 - leverages, 1e-3)
    return held_out.sum() / xp.maximum(arrays.count(class_sizes > 1), 1)
