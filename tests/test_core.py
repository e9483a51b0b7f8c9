"""Prototypes, whitening and statistics, against answers worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from protodiff_jax import prototypes, whitening
from protodiff_jax.evaluation.statistics import interval_for_new_classes, mean_and_interval
from protodiff_jax.prototypes import greatest


def test_class_means_skip_padding_and_leave_an_empty_class_at_zero():
    features = jnp.array([[1.0, 0.0], [3.0, 2.0], [9.0, 9.0], [5.0, 5.0]])
    mask = jnp.array([True, True, False, True])
    means = prototypes.class_means(features, jnp.array([0, 0, 0, 2]), 3, mask)
    assert means.tolist() == [[2.0, 1.0], [0.0, 0.0], [5.0, 5.0]]


def test_logits_by_hand():
    query, means = jnp.array([[3.0, 4.0]]), jnp.array([[1.0, 0.0], [0.0, 2.0]])
    np.testing.assert_allclose(prototypes.cosine_logits(query, means), [[6, 8]], rtol=1e-6)
    np.testing.assert_allclose(prototypes.euclidean_logits(query, means), [[-20, -13]])


def test_a_zero_prototype_has_a_finite_cosine_and_gradient():
    def loss(means):
        return prototypes.cross_entropy(prototypes.cosine_logits(jnp.eye(2), means), jnp.arange(2))

    value, gradient = jax.value_and_grad(loss)(jnp.zeros((2, 2)))
    assert value == pytest.approx(np.log(2))
    assert np.isfinite(gradient).all()


@given(st.permutations(range(6)))
def test_class_means_ignore_the_order_of_examples(order):
    features, labels = np.arange(12.0).reshape(6, 2), np.array([0, 1, 2, 0, 1, 2])
    means = prototypes.class_means(features[order], labels[order], 3)
    assert means.tolist() == [[3, 4], [5, 6], [7, 8]]


def test_whitening_evens_out_a_stretched_axis():
    features = np.random.default_rng(0).normal(size=(2000, 3)) * [5, 1, 1]
    strongest = whitening.fit_whitenings(jnp.array(features), jnp.arange(2000) % 2, (0.001,))[0]
    mapped = (prototypes.unit(features) - strongest["centre"]) @ strongest["matrix"]
    np.testing.assert_allclose(np.cov(mapped.T), np.eye(3) / 3, atol=0.01)


def test_the_interval_is_students():
    # Mean 2, standard error 1/√3, and t(0.975, 2) = 4.3027.
    assert mean_and_interval(np.array([1, 2, 3])) == pytest.approx((2, 4.3027 / 3**0.5), rel=1e-4)


def test_more_episodes_of_the_same_classes_do_not_narrow_the_interval_for_new_ones():
    # The classes' effects are 1.5, 1.5 and −1.5, with variance 3. Their mean has variance 1, and
    # an episode holds two of them, so the standard error is 2.
    classes = np.tile([[7, 7, 8, 8], [7, 7, 9, 9], [8, 8, 9, 9]], (10_000, 1))
    values = np.tile([3, 0, 0], 10_000)
    assert interval_for_new_classes(values, classes) == pytest.approx(2 * 4.3027, rel=1e-3)


@pytest.mark.parametrize("classes", [[[0, 1]] * 6, [[0, 1], [0, 2], [1, 2]] * 2])
def test_classes_that_show_no_effect_leave_the_interval_as_it_is(classes):
    values = np.array([1, 2, 3, 3, 2, 1])
    assert interval_for_new_classes(values, np.array(classes)) == mean_and_interval(values)[1]


def test_the_gradient_of_greatest_goes_whole_to_the_first_winner():
    values = jnp.array([[1.0, 3.0, 3.0], [-2.0, -5.0, -4.0]])
    assert greatest(values).tolist() == [3, -2]
    gradient = jax.grad(lambda values: greatest(values) @ jnp.array([2.0, 7.0]))(values)
    assert gradient.tolist() == [[0, 2, 0], [7, 0, 0]]
