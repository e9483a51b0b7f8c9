"""Tests methods on one split, on the features of a trained model or of a frozen encoder.

Every pretrained encoder is taken to have seen ImageNet.
"""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from protodiff_jax.errors import UserError
from protodiff_jax.evaluation.requirements import check_episodes
from protodiff_jax.evaluation.results import Comparison, Protocol, compare
from protodiff_jax.methods.base import Method
from protodiff_jax.training import build
from protodiff_jax.training.trained import TrainedModel, load_examples


def compare_trained(
    model: TrainedModel, methods: Sequence[Method], protocol: Protocol, from_imagenet: bool
) -> Comparison:
    """Encodes the split once for each encoder. Others' methods get the model's default one."""
    check_episodes(protocol.split, protocol.spec)
    encoded: dict[str, np.ndarray] = {}

    def features(method: Method) -> np.ndarray:
        owner = method.name if model.methods.get(method.name) is method else model.default
        stage = model.encoder_stage(owner)
        if stage not in encoded:
            encoded[stage] = model.features(owner, protocol.split)
        return encoded[stage]

    seen = from_imagenet and build.is_pretrained(model.config)
    return compare(methods, features, protocol, model.config.encoder.name, seen)


def compare_frozen(
    config: ConfigDict, methods: Sequence[Method], protocol: Protocol, from_imagenet: bool
) -> Comparison:
    """Tests on the features of the config's pretrained encoder, or on vectors as they are."""
    name = config.encoder.name
    if build.learns_encoder(config):
        raise UserError(f"The encoder {name} has no weights yet. Train it, and give its --workdir.")
    check_episodes(protocol.split, protocol.spec)
    features = load_examples(config, protocol.split)
    seen = from_imagenet and build.is_pretrained(config)
    return compare(methods, lambda _: features, protocol, name, seen)
