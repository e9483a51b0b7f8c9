"""What checks show: how accurate the guesses are, and which of them can be accepted.

A *check* is an image that was drawn at random, and labelled without sight of its guess. Each is
held out in turn, so checks teach the classifier too, like any other example.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, ndtri

from protodiff_jax.errors import UserError
from protodiff_jax.labelling.labeller import Labeller
from protodiff_jax.labelling.seen import CHECK

# Guesses are accepted if checks as good as theirs would arise this rarely from worse guesses.
# Many limits are tried, which can double the risk in all.
RISK = 0.05
_FEWEST_RECENT, _MOST_CHECKS = 5, 5000
_Z = float(ndtri(0.975))


class Estimate(NamedTuple):
    """An accuracy and its 95% interval, in %, and the number of checks behind them."""

    accuracy: float
    low: float
    high: float
    checks: int

    def sentence(self) -> str:
        """As the commands and the app give it."""
        return f"Estimated accuracy: {self.accuracy:.1f}% ({self.low:.1f} to {self.high:.1f})"

    def more_checks(self, half_width: float, waiting: int) -> int | None:
        """About how many more of the `waiting` images would bring the interval to ± so many points.

        None if no number would. A few checks may be lucky, so it goes by the interval's middle.

        >>> Estimate(50.0, 9.5, 90.5, 2).more_checks(10, 100_000)
        91
        """
        for more in range(min(waiting, _MOST_CHECKS)):
            worth = _worth(self.checks + more, waiting - more)
            low, high = interval((self.low + self.high) / 200, worth)
            if high - low <= 2 * half_width:
                return more
        return None


class Acceptance(NamedTuple):
    """Which guesses are right as often as was asked.

    Attributes:
      confidence: accept those that have this much or more. It is infinite if none can be.
      checks_needed: if so, about how many checks in all would show some to be. It is None if the
        surest of the checks are wrong too often, so that more labels are needed first.
    """

    confidence: float
    checks_needed: int | None = None


def interval(share: float, count: float) -> tuple[float, float]:
    """Wilson's 95% interval, in %. SciPy's takes whole counts only.

    >>> [round(end, 1) for end in interval(0.8, 10)]
    [49.0, 94.3]
    """
    middle = (share * count + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    return 100 * max(middle - half, 0), 100 * min(middle + half, 1)


def outcomes(labeller: Labeller) -> tuple[np.ndarray, np.ndarray]:
    """Whether each check is labelled rightly when it is held out, and with what confidence.

    A check that alone shows its class counts as wrong, since that class would have been unknown.
    """
    labels, likeliest = labeller.labels, labeller.held_out_labels
    groups = np.unique(np.stack([labels, labeller.relatives]), axis=1)
    alone = np.bincount(groups[0])[labels] == 1
    rows = (labeller.support.roles == CHECK) & ((likeliest >= 0) | alone)
    return (likeliest == labels)[rows], labeller.held_out_confidence[rows]


def estimate(labeller: Labeller, waiting: float = math.inf) -> Estimate | None:
    """The accuracy on the images that have no label, if there are checks.

    If those are few, `waiting` in all, their own luck widens the interval.
    """
    right, _ = outcomes(labeller)
    if not (right.size and labeller.held_out_labels.max() >= 0):
        return None
    share, count = float(right.mean()), len(right)
    return Estimate(100 * share, *interval(share, _worth(count, waiting)), count)


def _worth(checks: int, waiting: float) -> float:
    """How many checks of an endless collection would say as much."""
    return 1 / (1 / checks + 1 / max(waiting, checks))


def check_precision(precision: float) -> None:
    """Refuses a precision that no number of checks could show."""
    if not 0 < precision < 1:
        raise UserError(f"The precision is {precision}. Give a share between 0 and 1, as in 0.95.")


def acceptance(labeller: Labeller, precision: float) -> Acceptance:
    """The confidence from which the checks show guesses to be right with this `precision`."""
    return accept(*outcomes(labeller), precision)


def accept(right: np.ndarray, confidences: np.ndarray, precision: float) -> Acceptance:
    """`acceptance`, from the checks' `outcomes`.

    It takes the most checks, from the surest down, that pass a one-sided binomial test.

    >>> accept(np.arange(70) < 60, np.arange(100, 30, -1), 0.95)
    Acceptance(confidence=41.0, checks_needed=None)
    >>> accept(np.ones(20, bool), np.ones(20), 0.95)
    Acceptance(confidence=inf, checks_needed=59)
    """
    check_precision(precision)
    order = np.argsort(-confidences, kind="stable")
    ranked, counts = confidences[order], np.arange(1, len(order) + 1)
    ends = np.diff(ranked, append=-1) < 0  # No limit can part checks that are equally sure.
    errors, counts, ranked = np.cumsum(~right[order])[ends], counts[ends], ranked[ends]

    def passing(times: float) -> np.ndarray:
        """With `times` as many checks like these."""
        return betainc(times * (counts - errors) + 1e-9, times * errors + 1, precision) <= RISK

    if passing(1).any():
        return Acceptance(float(ranked[passing(1)][-1]))
    fewest = math.ceil(math.log(RISK) / math.log(precision))
    if not len(order):
        return Acceptance(math.inf, fewest)
    for total in np.ceil(np.geomspace(fewest, 100 * fewest, 400)):
        if total > len(order) and passing(total / len(order)).any():
            return Acceptance(math.inf, int(total))
    return Acceptance(math.inf)


def recent_change(labeller: Labeller, features: np.ndarray) -> float | None:
    """The % of these images whose guess the latest quarter of the labels has changed.

    Those labels cannot have gained more than that, so once it is small, more help little. It is
    None while those labels are too few to tell, or the earlier ones hold only one class.
    """
    count = len(labeller.labels)
    recent = np.arange(count) >= count - math.ceil(count / 4)
    if recent.sum() < _FEWEST_RECENT or len(set(labeller.labels[~recent])) < 2 or not len(features):
        return None
    fits = labeller, labeller.learn(forget=recent)
    now, before = (each.classes[each.probabilities(features).argmax(1)] for each in fits)
    return float(100 * (now != before).mean())
