"""ProtoDiff as a generator with a memory, as a function of its weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from protodiff_jax.episodes import make_task
from protodiff_jax.generators.memory import Memory
from protodiff_jax.prototypes import class_means, cosine_logits
from tests.plans import plan_of

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
SUPPORT, QUERIES, MEMORY = (RANDOM.normal(size=(n, 12)).astype(np.float32) for n in (6, 9, 7))
LABELS = np.array([0, 0, 1, 1, 2, 2])
TASK = make_task(SUPPORT, LABELS, 3)


def head_of(variants, changes=None):
    return plan_of(f"mini_1shot:{variants}", changes).models["protodiff"].head


def predict(head, params, task, queries):
    weights = {"params": params} | {"memory": MEMORY}
    return head.score(weights, head.fit(weights, KEY, task), queries)


def start(head):
    return head.init(KEY, TASK, {"memory": MEMORY})


def recall(vanilla, means, forgotten=None):
    return Memory(forgotten=forgotten).holding(means.reshape(len(means), -1)).recall(vanilla)


@pytest.mark.parametrize("variants", ["smoke", "paper,smoke"])
def test_an_untrained_denoiser_equals_the_baseline(variants):
    head = head_of(variants, {"sampler.samples": 3})
    untrained = jax.jit(lambda: predict(head, start(head), TASK, QUERIES))()
    baseline = cosine_logits(QUERIES, class_means(SUPPORT, LABELS, 3))
    np.testing.assert_allclose(untrained, jax.nn.log_softmax(baseline), atol=1e-5)


def test_the_papers_denoiser_has_twelve_blocks_of_width_512():
    params = jax.eval_shape(head_of("paper").init, KEY, TASK)["generator"]
    # A block has six 512 × 512 maps with biases, and two layer norms. Around the blocks: two
    # embeddings and a decoder for 12 features, time's embedding, three positions, a last norm.
    blocks = 12 * (6 * 512 * 513 + 4 * 512)
    rest = 2 * 13 * 512 + 513 * 12 + 513 * 512 + 3 * 512 + 2 * 512
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == blocks + rest


@pytest.fixture(scope="module")
def disturbed():
    """Log probabilities under a denoiser whose weights are all away from their start."""
    head = head_of("smoke", {"sampler.gate": 0.0})
    shapes = jax.eval_shape(lambda: start(head))
    params = jax.tree.map(lambda leaf: np.float32(RANDOM.normal(0, 0.3, leaf.shape)), shapes)
    compiled = jax.jit(lambda *arguments: predict(head, *arguments))
    return lambda queries: np.asarray(compiled(params, TASK, queries))


def test_other_queries_change_no_prediction(disturbed):
    before, order = disturbed(QUERIES), RANDOM.permutation(9)
    baseline = cosine_logits(QUERIES, class_means(SUPPORT, LABELS, 3), 1.0)
    assert (before.argmax(1) != baseline.argmax(1)).any()
    np.testing.assert_allclose(disturbed(QUERIES[order]), before[order], atol=1e-6)
    replaced = np.concatenate([QUERIES[:1], 5 + QUERIES[:0:-1] ** 2])
    np.testing.assert_allclose(disturbed(replaced)[0], before[0], atol=1e-6)


def test_recall_by_hand():
    memory = jnp.array([[2.0, 0], [-2, 0], [0, 1], [0, -1]])[:, None]
    # The cosines are 0.6, −0.6, 0.8 and −0.8, of length √2.
    broad, middle, narrow = recall(jnp.array([[[3.0, 4.0]]]), memory)[:, 0, 0]
    np.testing.assert_allclose(broad, 0.3 * np.array([1.2, 1.6]) / 2**0.5, rtol=1e-5)
    for read_out, sharpness in ((middle, 8), (narrow, 20)):
        scaled = sharpness * np.array([0.6, 0.8])
        np.testing.assert_allclose(read_out, np.sinh(scaled) / np.cosh(scaled).sum(), rtol=1e-4)


def test_a_blend_moves_a_class_part_of_the_way_to_one_other():
    memory = Memory(blend=0.5, blend_floor=0, blend_partners=1).holding(jnp.eye(4))
    shifts = np.asarray(memory.blend_shifts(KEY, jnp.zeros(500, int)))
    np.testing.assert_allclose(shifts.sum(1), 0, atol=1e-6)
    assert ((shifts > 0).sum(1) <= 1).all() and shifts[:, 1:].any(0).all()
    assert -0.5 <= shifts[:, 0].min() < -0.45


def test_a_whole_blend_puts_a_class_at_the_mean_of_its_partners():
    means = jnp.eye(50)
    moved = np.asarray(
        means[0] + Memory(blend=1).holding(means).blend_shifts(KEY, jnp.zeros(9, int))
    )
    np.testing.assert_allclose(moved.sum(1), 1, atol=1e-6)
    np.testing.assert_allclose(4 * moved, np.round(4 * moved), atol=1e-6)
    assert moved.min() == 0 and (moved > 0).sum(1).max() == 4


def test_affinity_draws_other_classes_by_their_likeness():
    means = jnp.array([[1.0, 0], [0, 1], [0, -1], [-1, 0]])
    memory = Memory(blend=1, blend_partners=20_000, blend_affinity=np.log(3)).holding(means)
    moved = means[0] + memory.blend_shifts(KEY, jnp.zeros(1, int))[0]
    # The others' cosines are 0, 0 and −1, so their odds are 3 : 3 : 1.
    np.testing.assert_allclose(moved, [-1 / 7, 0], atol=0.015)


def test_a_forgotten_class_is_not_recalled():
    memory = jnp.array([[2.0, 0], [-2, 0], [0, 1], [0, -1]])[:, None]
    recalled = recall(jnp.array([[[3.0, 4.0]]]), memory, jnp.array([False, False, True, True]))
    assert not recalled[..., 1].any() and (recalled[..., 0] > 0).all()


def test_recall_turns_with_the_feature_space():
    turn = np.linalg.qr(RANDOM.normal(size=(12, 12)))[0]
    turned = recall(SUPPORT[:, None] @ turn, MEMORY[:, None] @ turn)
    np.testing.assert_allclose(turned, recall(SUPPORT[:, None], MEMORY[:, None]) @ turn, atol=1e-4)


def test_familiarity_by_hand():
    memory = Memory(gate=0.4).holding(jnp.array([[1.0, 0], [-1, 0]]))
    for cosine, wanted in ((0.0, 1), (0.3, 0.5), (0.6, 0)):
        vanilla = jnp.array([[[2.0, 0]], [[cosine, (1 - cosine**2) ** 0.5]]])
        assert memory.familiarity(vanilla) == pytest.approx(wanted, abs=1e-5)


def test_the_gate_leaves_a_task_from_another_domain_to_the_baseline():
    head = head_of("smoke")
    shapes = jax.eval_shape(lambda: start(head))
    params = jax.tree.map(lambda leaf: np.float32(RANDOM.normal(0, 0.3, leaf.shape)), shapes)
    weights = {"params": params, "memory": MEMORY - MEMORY.mean(0)}
    sample = jax.jit(lambda vanilla: head.generate(weights, KEY, vanilla, 1)[0])
    familiar = np.eye(12, dtype=np.float32)[:3, None]
    np.testing.assert_array_equal(sample(familiar + 3), familiar + 3)
    assert np.abs(sample(familiar) - familiar).max() > 0.01


@pytest.mark.parametrize(
    ("changes", "shares"),
    [
        ({}, [1, 1 / 2, 1 / 3]),
        ({"episode.shot": 4}, [1, 1 / 2, 1 / 3]),
        ({"episode.shot": 4, "generator.blend": 0.0}, [1, 1, 2 / 3]),
        ({"sampler.fade": 0.0}, [1, 1, 1]),
    ],
)
def test_the_correction_fades_with_each_class_s_own_number_of_examples(changes, shares):
    head = head_of("smoke", {"sampler.gate": 0.0} | changes)
    shapes = jax.eval_shape(lambda: start(head))
    random = np.random.default_rng(1)
    params = jax.tree.map(lambda leaf: np.float32(random.normal(0, 0.3, leaf.shape)), shapes)
    weights, means = {"params": params, "memory": MEMORY}, SUPPORT[:3]

    def correction(counts):
        labels = np.pad(np.repeat([0, 1, 2], counts), (0, 16 - sum(counts)))
        task = make_task(means[labels], labels, 3, support_mask=np.arange(16) < sum(counts))
        return jax.jit(head.fit)(weights, KEY, task)["vectors"][0, :, 0] - means

    whole = correction([1, 1, 1])
    assert np.abs(whole).max(1).min() > 0.01
    wanted = np.array(shares)[:, None] * whole
    np.testing.assert_allclose(correction([1, 4, 9]), wanted, atol=1e-4)
