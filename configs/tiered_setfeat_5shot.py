"""SetFeat, alone and with ProtoDiff, on tieredImageNet, 5-way 5-shot, with its ResNet-12.

The paper's figures: SetFeat 87.59, SetFeat with ProtoDiff 88.75.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import tiered_setfeat_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = tiered_setfeat_1shot.get_config(variants)
    config.episode.shot = 5
    return config
