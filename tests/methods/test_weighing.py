"""The rule that weighs evidence, and the closed forms that give it held-out logits."""

import numpy as np
import pytest
from scipy.special import log_softmax

from protodiff_jax.methods import angle, discriminant, weighing
from protodiff_jax.methods.arrays import numpy_task

RANDOM = np.random.default_rng(0)


def test_it_recovers_the_weights_that_made_the_labels():
    logits = RANDOM.normal(size=(3, 5000, 4))
    chances = log_softmax(2 * logits[0] + 0.5 * logits[1], axis=1)
    labels = (chances + RANDOM.gumbel(size=(5000, 4))).argmax(1)
    found = weighing.fit_weights(logits, labels, np.full(3, 0.3))
    np.testing.assert_allclose(found, [2, 0.5, 0], atol=0.08)


def test_with_nothing_to_go_by_the_weights_are_the_fixed_ones():
    found = weighing.fit_weights(np.zeros((2, 6, 3)), np.arange(6) % 3, np.array([0.7, 0.1]))
    np.testing.assert_allclose(found, [0.7, 0.1], rtol=1e-4)


def test_a_few_right_answers_do_not_make_it_certain_and_a_wrong_source_is_never_negative():
    right, labels = 3 * np.eye(4), np.arange(4)
    assert 1 < weighing.fit_weights(right[None], labels, np.ones(1))[0] < 2
    assert (
        0
        < weighing.fit_weights(-np.tile(right, (1, 99, 1)), np.tile(labels, 99), np.ones(1))
        < 0.01
    )


@pytest.mark.parametrize("module", [discriminant, angle])
@pytest.mark.parametrize(("sizes", "dim"), [([4] * 5, 200), ([2, 9, 30], 200), ([40, 40, 25], 12)])
def test_leaving_out_in_closed_form_is_close_to_fitting_again(module, sizes, dim):
    labels = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
    features = RANDOM.normal(size=(len(sizes), dim))[labels] / 2 + RANDOM.normal(
        size=(len(labels), dim)
    )
    features = (features + 2).astype(np.float32)
    task, rows = numpy_task(features, labels, len(sizes), features[:0]), np.arange(len(labels))
    fitted, left_out = module.fit_and_leave_out(task)
    exact = []
    for row in rows:
        without = module.fit_and_leave_out(task._replace(support_mask=rows != row))[0]
        exact.append(module.score(without, features[[row]])[0])
    exact, found, seen = (
        log_softmax(each, axis=1)
        for each in (exact, left_out(features, rows), module.score(fitted, features))
    )
    assert np.abs(found - exact).mean() < 0.06 * np.abs(exact).mean()
    assert np.abs(found - exact).mean() < np.abs(seen - exact).mean() / 2
