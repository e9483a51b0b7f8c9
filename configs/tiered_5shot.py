"""ProtoDiff on tieredImageNet, 5-way 5-shot, with a ResNet-12.

The paper's figures: Classifier-Baseline 83.74, Meta-Baseline 83.74, ProtoDiff 85.15.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import tiered_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = tiered_1shot.get_config(variants)
    config.episode.shot = 5
    return config
