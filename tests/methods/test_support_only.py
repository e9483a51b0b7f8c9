import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from protodiff_jax import UserError
from protodiff_jax.episodes import make_task
from protodiff_jax.methods import calibration, discriminant, novelty, support_only
from protodiff_jax.methods.arrays import numpy_task
from protodiff_jax.models.names import METHODS

KEY = jax.random.key(0)


def blobs(counts, dim, seed=0, gap=1.0):
    random = np.random.default_rng(seed)
    labels = np.arange(len(counts)).repeat(counts)
    centres = gap * random.normal(size=(len(counts), dim))
    return (centres[labels] + random.normal(size=(len(labels), dim))).astype(np.float32), labels


def logits(name, support, labels, queries):
    def run(task, queries):
        return METHODS[name].score(METHODS[name].fit(KEY, task), queries)

    return np.asarray(jax.jit(run)(make_task(support, labels, max(labels) + 1), queries))


@pytest.mark.parametrize("method", support_only.METHODS, ids=lambda method: method.name)
def test_scale_order_and_padding_change_nothing_and_an_empty_class_is_impossible(method):
    features, labels = blobs([2, 3, 7], 20)
    queries, mask = features[:4] + 0.5, np.arange(12) != 3
    garbage, order = np.where(mask[:, None], features, np.nan), np.arange(12)[::-1]
    cases = [
        (features, labels, mask, queries),
        (features * 1e-25, labels, mask, queries * 1e-25),
        (features * 1e25, labels, mask, queries * 1e25),
        (features[order], labels[order], mask[order], queries),
        (garbage, np.where(mask, labels, 0), mask, queries),
        (np.ones_like(features), labels, mask, queries),
    ]

    def run(support, labels, mask, queries):
        return method.score(
            method.fit(KEY, make_task(support, labels, 4, support_mask=mask)), queries
        )

    plain, *same, identical = softmax(
        jax.jit(jax.vmap(run))(*map(np.stack, zip(*cases, strict=True))), -1
    )
    assert plain.argmax(1).tolist()[:3] == [0, 0, 1]
    assert (plain[:, 3] == 0).all()
    np.testing.assert_allclose(same, [plain] * 4, atol=2e-3)
    np.testing.assert_allclose(identical[:, :3], 1 / 3, atol=1e-3)


def test_the_simple_methods_by_hand():
    # The support's mean is (2, 0), and its mean squared length about that is 4.
    support = np.array([[4.0, 0], [2, 2], [2, -2], [0, 0]])
    labels, query = [0, 0, 1, 1], np.array([[2.0, 2]])
    expected = {
        "cosine": [10 * 8 / 80**0.5, 0],
        "nearest_mean": [-5 * 2 / 4, -5 * 10 / 4],
        "centred_cosine": [10 * 0.5**0.5, -10 * 0.5**0.5],
        "soft_neighbours": [logsumexp([-10, 0], b=0.5), logsumexp([-20, -10], b=0.5)],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(logits(name, support, labels, query)[0], values, atol=1e-4)


def test_logistic_regression_agrees_with_scikit_learn():
    features, labels = blobs([2, 3, 7], 20, gap=0.5)
    centred = features - features.mean(0)
    scale = np.sqrt(np.square(centred).sum(1).mean())
    peer = LogisticRegression(C=support_only.INVERSE_PENALTY, class_weight="balanced", tol=1e-8)
    expected = peer.fit(centred / scale, labels).predict_proba(centred / scale / 2)
    ours = logits("logistic_regression", features, labels, features - centred / 2)
    np.testing.assert_allclose(softmax(ours, 1), expected, atol=2e-3)


def test_logistic_regression_stays_at_its_solution_when_it_converges_early():
    method, labels = METHODS["logistic_regression"], np.arange(5)
    supports = np.random.default_rng(0).normal(size=(300, 5, 40)).astype(np.float32)

    def run(support):
        return method.score(method.fit(KEY, make_task(support, labels, 5)), support)

    own = softmax(jax.jit(jax.vmap(run))(supports), -1)[:, labels, labels]
    assert ((own > 0.8) & (own < 0.97)).all()


@pytest.mark.parametrize("rows", [3, 9])
def test_both_forms_of_the_metric_are_the_inverse(rows):
    residuals, _ = blobs([rows], 5)
    inverse = np.linalg.inv(residuals.T @ residuals + discriminant.RIDGE * np.eye(5))
    metric = discriminant._metric(jnp.asarray(residuals))
    np.testing.assert_allclose(discriminant._apply(metric, jnp.eye(5)), inverse, atol=1e-4)
    lengths = discriminant._squared_lengths(metric, jnp.eye(5))
    np.testing.assert_allclose(lengths, inverse.diagonal(), atol=1e-4)


def test_lda_ignores_a_direction_in_which_classes_vary():
    support, labels = np.array([[-9.0, 0], [3, 0], [-3, 4], [9, 4]]), [0, 0, 1, 1]
    query = np.array([[5.0, 0]])
    assert logits("nearest_mean", support, labels, query).argmax() == 1
    assert logits("lda", support, labels, query).argmax() == 0


def test_lda_hears_quiet_features_beside_loud_ones():
    features, labels = blobs([210, 210], 400, gap=0.3)
    features[:, :100] = 2.5 * np.random.default_rng(1).normal(size=(420, 100))
    support = np.r_[:10, 210:220]
    accuracy = {}
    for name in ("lda", "logistic_regression"):
        found = logits(name, features[support], labels[support], np.delete(features, support, 0))
        accuracy[name] = (found.argmax(1) == np.delete(labels, support)).mean()
    assert accuracy["lda"] > accuracy["logistic_regression"] + 0.04


@pytest.mark.parametrize(
    ("dim", "loud", "noise"), [(32, 1, 1e3), (32, 12, 1e2), (32, 1, 1e6), (4, 1, 1e3)]
)
def test_lda_is_not_deafened_by_very_noisy_features(dim, loud, noise):
    features, labels = blobs([105] * 3, dim, gap=8 / dim**0.5)
    features[:, :loud] = noise * np.random.default_rng(1).normal(size=(315, loud))
    support = np.arange(315) % 105 < 5
    peer = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
    theirs = peer.fit(features[support], labels[support]).score(
        features[~support], labels[~support]
    )
    task = numpy_task(features[support], labels[support], 3, features[:0])
    found = discriminant.score(discriminant.fit(None, task), features[~support]).argmax(1)
    assert (found == labels[~support]).mean() > max(theirs - 0.02, 0.8)


@pytest.mark.parametrize("dim", [5, 40])
def test_lda_is_the_same_in_numpy_and_in_jax(dim):
    features, labels = blobs([2, 3, 7], dim)
    found = discriminant.score(
        discriminant.fit(None, numpy_task(features, labels, 3, features[:0])), features
    )
    assert type(found) is np.ndarray and found.dtype == np.float32
    np.testing.assert_allclose(found, logits("lda", features, labels, features), atol=1e-3)


def test_lda_tells_apart_three_classes_on_a_line():
    support = np.array([[0.0], [1], [10], [11], [20], [21]])
    found = logits("lda", support, [0, 0, 1, 1, 2, 2], np.array([[3.0], [8], [13], [18]]))
    assert found.argmax(1).tolist() == [0, 1, 1, 2]


def test_lda_does_not_let_a_large_class_swallow_a_small_one():
    features, labels = blobs([201, 230], 400, gap=0.4)
    support = np.r_[0, 201:231]
    recalls = {}
    for name in ("lda", "nearest_mean"):
        found = logits(name, features[support], labels[support], np.delete(features, support, 0))
        recalls[name] = (found.argmax(1) == np.delete(labels, support)).reshape(2, 200).mean(1)
    assert recalls["nearest_mean"][0] < 0.1
    assert recalls["lda"].min() > 0.8


def test_large_supports_are_dealt_into_folds_whatever_their_order():
    features, labels = blobs([1, 3, 200], 4)
    folds = calibration.assign_folds(features, labels)
    assert (folds[0], sorted(folds[1:4])) == (-1, [0, 1, 2])
    assert np.bincount(folds[4:]).tolist() == [20] * 10
    assert (calibration.assign_folds(features[::-1], labels[::-1]) == folds[::-1]).all()


def test_expected_calibration_error_by_hand():
    confidences, correct = np.array([1.0, 1.0, 0.5, 0.5]), np.array([True, False, True, True])
    assert calibration.expected_calibration_error(confidences, correct) == pytest.approx(50)


def test_the_unknown_threshold_keeps_its_false_alarm_rate():
    features, labels = blobs([1100, 1100, 1100, 300], 30)
    rank = np.arange(len(labels)) % 1100
    support, known = (rank < 100) & (labels < 3), (rank >= 100) & (labels < 3)
    scores = novelty.novelty(novelty.class_directions(features[support], labels[support]), features)
    strange = scores > novelty.threshold(features[support], labels[support], 0.1)
    assert strange[known].mean() == pytest.approx(0.1, abs=0.04)
    assert strange[labels == 3].mean() > 0.9


@pytest.mark.parametrize("share", [0.02, 0.05, 0.1])
def test_the_unknown_threshold_keeps_its_rate_with_two_examples_a_class(share):
    random, labels, lost = np.random.default_rng(0), np.tile(np.arange(6), 50), []
    for _ in range(150):
        features = 1 + random.normal(size=(6, 60))[labels] + random.normal(size=(300, 60))
        directions = novelty.class_directions(features[:12], labels[:12])
        limit = novelty.threshold(features[:12], labels[:12], share)
        lost.append((novelty.novelty(directions, features[12:]) > limit).mean())
    assert np.mean(lost) == pytest.approx(share, abs=0.03)


def test_one_example_a_class_gives_no_threshold():
    with pytest.raises(UserError, match="how much a class varies"):
        novelty.threshold(np.array([[1.0, 0], [3, 4]]), np.arange(2))
