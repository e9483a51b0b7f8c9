import jax
import numpy as np
import optax
import pytest

from protodiff_jax.models.muon import muon

AXES = {"kernel": optax.contrib.MuonDimensionNumbers((0, 1, 2), 3), "bias": None}


@pytest.mark.parametrize("rank", [0, 1, 5, 64])
@pytest.mark.parametrize("shape", [(3, 3, 32, 64), (1, 1, 3, 16), (1, 1, 8, 8)])
def test_it_takes_optaxs_steps_and_keeps_its_state(shape, rank):
    random = np.random.default_rng(0)

    def draw(rank):
        kernel = random.normal(size=(*shape[:3], rank)) @ random.normal(size=(rank, shape[3]))
        return {"kernel": np.float32(kernel), "bias": np.float32(random.normal(size=shape[3]))}

    ours = muon(0.05)
    theirs = optax.contrib.muon(
        -1.0, adam_learning_rate=-0.25, weight_decay=0.05, muon_weight_dimension_numbers=AXES
    )
    params = draw(2)
    state = theirs.init(params)
    for _ in range(2):
        gradients = draw(rank)
        found = ours.update(gradients, state, params)
        wanted = _, state = theirs.update(gradients, state, params)
        jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=2e-3), found, wanted)
