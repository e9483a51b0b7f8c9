"""The accelerator's code path, lowered for a GPU and a TPU, and the check of its memory."""

import jax
import numpy as np
import pytest

from protodiff_jax import UserError
from protodiff_jax.data.dataset import Split
from protodiff_jax.episodes import make_task
from protodiff_jax.experiments import capacity
from protodiff_jax.models.examples import Pool
from protodiff_jax.models.names import ENCODERS
from protodiff_jax.runtime import backend
from tests.plans import plan_of

LABELS = np.arange(6).repeat(4)
SPLIT = Split("train", tuple("abcdef"), LABELS, ("",) * len(LABELS), "generated")
POOL = Pool(SPLIT, np.zeros((len(LABELS), 16, 16, 3), np.uint8))
SIZES = {"pretrain.batch": 8, "episodic.tasks": 8}
RESNET = {"encoder.name": "resnet12", "encoder.widths": [16], "encoder.dtype": "bfloat16"}


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(backend, "on_cpu", lambda: False)


def lowered(function, *arguments):
    exported = jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(*arguments)
    assert exported.platforms == ("cuda", "tpu")
    return exported.mlir_module()


@pytest.mark.parametrize(
    ("variants", "name", "convolves"),
    [
        ("smoke", "pretrain", True),
        ("smoke", "meta_baseline", True),
        ("smoke", "protodiff", False),
        ("paper,smoke", "protodiff", True),
        ("smoke", "imp", True),
    ],
)
def test_every_step_lowers(variants, name, convolves):
    plan = plan_of(f"mini_1shot:{variants}", RESNET | {"methods": ["imp", "protodiff"]})
    stage = capacity.rehearsal(plan, name, POOL, SIZES)
    program = lowered(stage.step_after(0), jax.device_get(stage.state), stage.batch(0))
    assert ("stablehlo.convolution" in program) == convolves
    assert "stablehlo.all_reduce" in program and "lapack" not in program


@pytest.mark.parametrize("sampler", ["ddim", "ancestral", "feedback"])
def test_the_sampler_lowers(sampler):
    head = plan_of("mini_1shot:paper,smoke", {"sampler.name": sampler}).models["protodiff"].head
    key, support = jax.random.key(0), np.ones((2, 8), np.float32)

    def fit(support):
        task = make_task(support, np.arange(2), 2)
        return head.fit({"params": head.init(key, task)}, key, task)

    assert "stablehlo.while" in lowered(fit, support)


@pytest.mark.parametrize(
    ("free", "wanted"), [(20, ("auto", False)), (10, ("in_turn", False)), (4, ("in_turn", True))]
)
def test_the_cheapest_remedy_that_fits_is_taken(monkeypatch, free, wanted):
    def needs(plan):
        return 1e9 * (
            12 - 4 * (plan.settings["overfit.tasks"] == "in_turn") - 5 * plan.encoder.remat
        )

    monkeypatch.setattr(capacity, "rehearsal", lambda plan, *_: plan)
    monkeypatch.setattr(capacity, "step_bytes", needs)
    monkeypatch.setattr(capacity, "state_bytes", lambda stage: 0)
    monkeypatch.setattr(capacity, "encoding_bytes", lambda *_: 0)
    monkeypatch.setattr(backend, "free_memory", lambda: free * 1e9)
    (plan,) = capacity.fitted_plans(
        plan_of("mini_1shot:paper"), ["protodiff"], POOL, SIZES
    ).values()
    assert (plan.models["protodiff"].overfitting.tasks, plan.encoder.remat) == wanted


def test_a_stage_whose_step_fits_but_whose_validation_does_not_is_refused(monkeypatch):
    monkeypatch.setattr(capacity, "step_bytes", lambda stage: 0)
    # Less than the 512 images of one batch, as floats.
    monkeypatch.setattr(backend, "free_memory", lambda: 512 * 16 * 16 * 3 * 4)
    with pytest.raises(UserError, match="pretrain needs"):
        capacity.fitted_plans(plan_of("mini_1shot:smoke"), ["pretrain"], POOL, SIZES)


def test_a_stage_that_cannot_fit_is_refused_before_any_training(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "free_memory", lambda: 1000)
    words = "--config=mini_1shot:smoke", "--data=glyphs:small", "--config.encoder.widths=4"
    status, _, err = cli(*words, f"--workdir={tmp_path}")
    assert (status, "pretrain needs" in err) == (2, True)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("name", ["resnet10", "resnet50", "resnet12"])
def test_rematerialisation_keeps_less_for_the_gradient_and_the_same_weights(name):
    images = jax.ShapeDtypeStruct((64, 64, 64, 3), np.float32)

    def kept(remat):
        network = ENCODERS[name](widths=(16,) * 4, remat=remat)

        def forward(images):
            variables = network.init(jax.random.key(0), images, True)
            features = jax.vjp(lambda x: network.apply(variables, x, True, mutable=True)[0], images)
            return variables, features[1]

        variables, saved = jax.eval_shape(forward, images)
        return variables, sum(leaf.size for leaf in jax.tree.leaves(saved))

    (plain, much), (redone, little) = kept(False), kept(True)
    assert plain == redone and little < much / 3
