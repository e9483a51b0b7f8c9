"""Tests a trained model's methods on one split."""

from collections.abc import Sequence

import numpy as np

from protodiff_jax.evaluation.requirements import check_episodes
from protodiff_jax.evaluation.results import Comparison, Protocol, compare
from protodiff_jax.methods.base import Method
from protodiff_jax.training import build
from protodiff_jax.training.trained import TrainedModel, load_examples


def compare_trained(
    model: TrainedModel, methods: Sequence[Method], protocol: Protocol, from_imagenet: bool
) -> Comparison:
    """Encodes the split once for each encoder. A method not the model's own gets its first one."""
    check_episodes(protocol.split, protocol.spec)
    examples = load_examples(model.config, protocol.split)
    encoded: dict[str, np.ndarray] = {}

    def features(name: str) -> np.ndarray:
        owner = name if name in model.methods else next(iter(model.methods))
        stage = model.encoder_stage(owner)
        if stage not in encoded:
            encoded[stage] = model.encode(owner, examples)
        return encoded[stage]

    seen = from_imagenet and build.is_pretrained(model.config) and model.embedder().seen_imagenet
    return compare(methods, features, protocol, model.config.encoder.name, seen)
