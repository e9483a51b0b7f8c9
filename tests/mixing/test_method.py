"""The mixing method: its start from `lda`, its symmetries, its limits and its accuracy."""

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.special import softmax

from protodiff_jax import FewShotClassifier
from protodiff_jax.episodes import make_task
from protodiff_jax.errors import UserError
from protodiff_jax.methods.arrays import numpy_task
from protodiff_jax.mixing import geometry, method, network, weights
from protodiff_jax.models.names import METHODS

WAY, DIM, POOL = 4, 24, 44
SHOTS = np.array([0, 1, 2, 3, 3, 3])
seeds = st.integers(0, 2**16)


def make_rows(seed, labels, distance=3.0):
    random = np.random.default_rng(seed)
    means = distance * np.eye(DIM)[labels] + 1
    return np.float32(means + random.normal(size=means.shape) * np.linspace(1.1, 0.4, DIM))


def make_problem(seed):
    """An uneven support, an uneven pool, new examples, and the pool's labels."""
    truth = np.random.default_rng(seed).choice(WAY, POOL, p=[0.5, 0.3, 0.12, 0.08])
    rows = make_rows(seed, np.concatenate([SHOTS, truth, np.arange(WAY)]))
    return *np.split(rows, [len(SHOTS), len(SHOTS) + POOL]), truth


def chances(support, labels, pool, queries, name="mixing", **more):
    task = numpy_task(support, labels, max(labels) + 1, pool)._replace(**more)
    return softmax(METHODS[name].score(METHODS[name].fit(None, task), queries), axis=1)


def many_classes(seed, way, shot, pool, gap=0.55, dim=96):
    """Support, its labels, a pool and its labels."""
    random = np.random.default_rng(seed)
    labels = np.arange(way * (shot + pool)) % way
    rows = gap * random.normal(size=(way, dim))[labels] + random.normal(size=(len(labels), dim))
    rows, cut = np.float32(rows), way * shot
    return rows[:cut], labels[:cut], rows[cut:], labels[cut:]


def posed(support, pool):
    fitted = METHODS["mixing"].fit(None, numpy_task(support, SHOTS, WAY, pool))
    return method.rebuild("problem", network.Problem, fitted)


def gain(support, labels, pool, queries, truth):
    found = [chances(support, labels, pool, queries, name) for name in ("mixing", "lda")]
    return 100 * np.subtract(*[(each.argmax(1) == truth).mean() for each in found])


def test_an_untrained_network_is_lda():
    support, pool, new, _ = make_problem(0)
    untrained, queries = network.initialise(np.random.default_rng(0)), np.vstack([pool, new])
    fitted = method.fit(untrained, None, numpy_task(support, SHOTS, WAY, pool))
    found = softmax(method.score(fitted, queries), axis=1)
    np.testing.assert_allclose(found, chances(support, SHOTS, pool, queries, "lda"), atol=1e-6)


def test_with_no_pool_it_is_lda():
    support, _, new, _ = make_problem(0)
    found = (chances(support, SHOTS, support[:0], new, name) for name in ("mixing", "lda"))
    np.testing.assert_array_equal(*found)


@given(seeds, st.sampled_from([1e-12, 1.0, 1e12]))
def test_order_scale_and_origin_change_nothing(seed, scale):
    support, pool, new, _ = make_problem(seed)
    queries, random = np.concatenate([pool, new]), np.random.default_rng(seed)
    space = posed(support, pool).space
    cosines = geometry.link(space, queries, space.mask)[0].coordinates @ space.coordinates.T
    cosines = np.sort(np.vstack([cosines, space.coordinates @ space.coordinates.T]))
    # Rounding decides between neighbours that tie.
    assume(np.diff(cosines[:, -geometry.NEIGHBOURS - 2 :]).min() > 2e-6)
    names, first, second, columns = map(random.permutation, (WAY, len(support), POOL, DIM))
    moved = [np.float32(scale * (rows[:, columns] - 5)) for rows in (support, pool, queries)]
    found = chances(moved[0][first], names[SHOTS][first], moved[1][second], moved[2])
    np.testing.assert_allclose(found[:, names], chances(support, SHOTS, pool, queries), atol=2e-3)


def test_a_query_is_answered_alone_and_as_it_was_in_the_pool():
    support, pool, new, _ = make_problem(0)
    together = chances(support, SHOTS, pool, np.concatenate([pool, new]))
    alone = [chances(support, SHOTS, pool, row[None])[0] for row in (pool[-1], *new)]
    np.testing.assert_allclose(together[-5:], alone, atol=1e-4)
    problem = posed(support, pool)
    stored = network.infer(weights.read_weights()["mixing"], problem)[1].T[len(support) :]
    np.testing.assert_allclose(together[:POOL], softmax(stored, axis=1), atol=1e-4)


def test_jax_with_padding_agrees_with_numpy_without():
    support, pool, new, _ = make_problem(0)
    queries, junk = np.concatenate([pool, new]), np.full((2, DIM), np.nan, np.float32)

    @jax.jit
    def padded(real):
        masks = {"support_mask": np.arange(8) < 6, "unlabelled_mask": np.arange(POOL + 2) < real}
        rows = (
            np.vstack([support, junk]),
            np.append(SHOTS, [0, 4]),
            WAY + 1,
            np.vstack([pool, junk]),
        )
        fitted = METHODS["mixing"].fit(jax.random.key(0), make_task(*rows, **masks))
        return jax.nn.softmax(METHODS["mixing"].score(fitted, queries))

    for real in (0, 1, 9, POOL):
        expected = np.pad(chances(support, SHOTS, pool[:real], queries), ((0, 0), (0, 1)))
        np.testing.assert_allclose(padded(real), expected, atol=2e-3)


def test_the_pool_helps_on_few_classes_and_on_many():
    problems = map(make_problem, range(20))
    assert np.mean([gain(s, SHOTS, pool, pool, truth) for s, pool, _, truth in problems]) > 12
    support, labels, pool, truth = many_classes(0, way=130, shot=2, pool=6, gap=0.7)
    assert gain(support, labels, pool, pool, truth) > 4


def test_a_pool_that_is_half_strangers_does_no_harm():
    gains = []
    for seed in range(8):
        support, labels, pool, truth = many_classes(seed, way=12, shot=3, pool=16, gap=0.45)
        known, asked = labels < 6, (truth < 6) & (np.arange(len(truth)) >= 96)
        gains.append(gain(support[known], labels[known], pool[:96], pool[asked], truth[asked]))
    assert np.mean(gains) > -1


def test_the_pools_prior_teaches_it_about_new_queries():
    right = []
    for seed in range(6):
        support, labels, rows, truth = many_classes(seed, way=5, shot=1, pool=30, gap=0.35)
        prior = np.float32(3 * np.eye(5)[truth[:75]])
        found = [
            chances(support, labels, rows[:75], rows[75:], unlabelled_prior=each)
            for each in (None, prior)
        ]
        right.append([100 * (each.argmax(1) == truth[75:]).mean() for each in found])
    without, helped = np.mean(right, axis=0)
    assert helped > without + 10


def test_a_shift_is_noticed_and_removed_and_uneven_classes_or_strangers_are_not_one():
    support, labels, pool, truth = many_classes(0, way=12, shot=2, pool=12, gap=0.8)
    offset = np.float32(3 * np.random.default_rng(1).normal(size=96))

    def notices(pool):
        return METHODS["mixing"].notices(
            METHODS["mixing"].fit(None, numpy_task(support, labels, 12, pool))
        )

    assert notices(pool + offset) == [method.SHIFT_NOTICE]
    assert gain(support, labels, pool + offset, pool + offset, truth) > 20
    for same in (pool, pool[truth == 0], pool[truth < 3], np.vstack([pool, pool + offset])):
        assert notices(same) == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "case", ["all alike", "zeros", "repeats", "one vast example", "one feature"]
)
def test_degenerate_features_give_probabilities(case):
    support, pool, new, _ = make_problem(0)
    if case in ("all alike", "zeros"):
        support, pool = (np.full_like(rows, case != "zeros") for rows in (support, pool))
    elif case == "repeats":
        pool = np.resize(support, pool.shape)
    elif case == "one feature":
        support, pool, new = (rows[:, :1] for rows in (support, pool, new))
    else:
        pool[0] *= 1e6
    model = FewShotClassifier().fit(support, SHOTS, unlabelled=pool)
    answers = model.predict_proba(np.concatenate([pool, new, 0 * new]))
    np.testing.assert_allclose(answers.sum(1), 1, atol=1e-5)
    if case == "repeats":
        assert answers[: len(SHOTS)].argmax(1).tolist() == SHOTS.tolist()
    if case == "one vast example":
        without = FewShotClassifier().fit(support, SHOTS, pool[1:]).predict_proba(pool[1:])
        assert np.abs(answers[1:POOL] - without).mean() < 0.05


def test_neighbours_are_the_nearest_others_across_blocks(monkeypatch):
    monkeypatch.setattr(geometry, "_ROWS_AT_ONCE", 16)
    rows, mask = make_rows(0, np.arange(50) % 3), np.arange(50) != 7
    links = geometry.survey(rows, mask, 3)[1]
    cosines = np.where(mask & ~np.eye(50, dtype=bool), links.coordinates @ links.coordinates.T, -9)
    np.testing.assert_array_equal(
        links.neighbours.T, np.argsort(-cosines)[:, : geometry.NEIGHBOURS]
    )


def test_a_regression_signal_is_that_of_a_ridge_which_never_saw_the_row():
    support, pool, _, _ = make_problem(0)
    problem = posed(support, pool)
    shares = np.random.default_rng(0).random(problem.labels.shape, np.float32)
    mixture, start = network._mixture(problem, shares), network.initialise(np.random.default_rng(0))
    view = network._view(start, problem, problem.links, problem.start, mixture, shares)
    points, ridge = problem.space.coordinates, network._RIDGES[0]
    sums = points[1:].T @ shares[:, 1:].T
    slopes = np.linalg.solve(points[1:].T @ points[1:] + ridge * np.eye(points.shape[1]), sums)
    expected = points[0] @ slopes / np.sqrt((slopes * sums).sum(0) + 0.05 / (1 + ridge))
    np.testing.assert_allclose(
        network._regressions(view, mixture, shares)[0, :, 0], expected, atol=1e-4
    )


def test_weights_that_are_damaged_or_too_new_are_refused(tmp_path, monkeypatch):
    (tmp_path / "cut").write_bytes(weights.SHIPPED.read_bytes()[:999])
    with pytest.raises(UserError, match="Reinstall"):
        weights.read_weights(tmp_path / "cut")
    with monkeypatch.context() as patch:
        patch.setattr(weights, "FORMAT", weights.FORMAT + 1)
        weights.write_weights(tmp_path / "new", {"mixing": {"row": np.ones(2)}})
    with pytest.raises(UserError, match="Upgrade"):
        weights.read_weights(tmp_path / "new")
