import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from protodiff_jax import UserError
from protodiff_jax.data.augment import View
from protodiff_jax.encoders.convnets import Conv4
from protodiff_jax.models.model import Encoder
from protodiff_jax.training.batches import Examples
from protodiff_jax.training.losses import ClassifierHead, classifier_loss


def test_the_dense_loss_is_the_mean_over_the_last_maps_positions():
    random, key = np.random.default_rng(0), jax.random.key(0)
    encoder, head = Encoder(Conv4((4, 6), flatten=False), View(8)), ClassifierHead(3, 1, 6, 0.0)
    images, labels = random.integers(256, size=(5, 8, 8, 3), dtype=np.uint8), np.arange(5) % 3
    weights, (params, statistics) = random.normal(size=(1, 3, 6)), encoder.init(key, images)
    classifier = {"weights": weights, "bias": np.zeros((1, 3))}
    batch = Examples(images, labels, jax.random.key_data(jax.random.split(key, 5)))
    dense = encoder.unpooled()
    found, _ = classifier_loss(dense, head)(
        {"encoder": params, "classifier": classifier}, statistics, batch
    )

    averaged, flat = (
        np.asarray(each.train(key, params, statistics, each.inputs(images))[0])
        for each in (encoder, dense)
    )
    positions = flat.reshape(5, 4, 6)
    np.testing.assert_allclose(positions.mean(1), averaged, atol=1e-5)
    log_chances = log_softmax(positions @ weights[0].T, axis=2)
    assert found == pytest.approx(-log_chances[np.arange(5), :, labels].mean(), abs=1e-4)
    with pytest.raises(UserError, match="pretrain.dense"):
        dense.unpooled()
