"""A user's task with a pool, priors or copies: the estimate, the limits and the notices."""

import numpy as np
import pytest

from protodiff_jax.labelling import labeller
from protodiff_jax.labelling.labeller import Labeller
from protodiff_jax.labelling.seen import Seen
from protodiff_jax.methods import calibration
from tests.mixing.test_method import many_classes


def learn(support, labels, pool=None):
    return Labeller().learn(Seen.of(support), labels, unlabelled=pool)


@pytest.mark.parametrize("with_pool", [False, True], ids=["lda", "mixing"])
def test_copies_change_neither_the_estimate_nor_the_confidence(with_pool):
    support, labels, queries, _ = many_classes(0, way=5, shot=3, pool=4, gap=0.25)
    pool = queries if with_pool else None
    once = learn(support, labels, pool)
    twice = learn(np.tile(support, (2, 1)), np.tile(labels, 2), pool)
    assert twice.review[:2] == once.review[:2]
    np.testing.assert_allclose(once.probabilities(queries), twice.probabilities(queries), atol=2e-3)


def test_copies_go_out_together_and_never_empty_a_class():
    labels, copies = np.array([0, 0, 1, 1, 1, 2, 2, 0]), np.array([0, 1, 1, 2, 3, 4, 4, 3])
    folds = calibration.assign_folds(np.eye(8), labels, copies)
    assert folds.tolist() == [0, 1, 1, 2, 3, -1, -1, 3]


def test_the_estimate_is_that_of_the_model_with_the_pool():
    found = []
    for seed in range(4):
        support, labels, pool, truth = many_classes(seed, way=8, shot=2, pool=20, gap=0.5)
        alone, helped = learn(support, labels), learn(support, labels, pool)
        right = 100 * (helped.probabilities(pool).argmax(1) == truth).mean()
        found.append((alone.review.accuracy, helped.review.accuracy, right))
    alone, estimate, right = np.mean(found, axis=0)
    assert abs(estimate - right) < 12 < estimate - alone


@pytest.mark.parametrize(
    ("module", "limit", "value", "words"),
    [
        (labeller, "MOST_PAIRS", 5 * 25, "room for 10 of the 40 unlabelled"),
        (labeller, "MOST_PAIRS", 50, "none was used"),
        (calibration, "_MOST_REVIEWING", 1, "only 5 labelled examples were held out"),
    ],
)
def test_past_a_limit_it_says_what_ran(monkeypatch, module, limit, value, words):
    examples = many_classes(0, way=5, shot=3, pool=8)[:3]
    assert learn(*examples).notices == []
    monkeypatch.setattr(module, limit, value)
    (notice,) = learn(*examples).notices
    assert words in notice
