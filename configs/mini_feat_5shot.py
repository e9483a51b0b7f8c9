"""FEAT, alone and with ProtoDiff, on miniImageNet, 5-way 5-shot, with a ResNet-12.

The paper's figures: FEAT with ProtoDiff 85.16. FEAT's own paper has 82.05.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import mini_5shot, mini_feat_1shot


def get_config(variants: str = "") -> ConfigDict:
    return mini_feat_1shot.with_feat(mini_5shot.get_config(variants), variants)
