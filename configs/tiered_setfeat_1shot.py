"""SetFeat, alone and with ProtoDiff, on tieredImageNet, 5-way 1-shot, with its ResNet-12.

The paper's figures: SetFeat 73.63, SetFeat with ProtoDiff 75.97.
`:cpu` trains as long as `mini_setfeat_1shot:cpu`, once the images are decoded and encoded.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import base, mini_setfeat_1shot, tiered_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = tiered_1shot.on_tiered(mini_setfeat_1shot.shared())
    return base.with_variants(config, variants, mini_setfeat_1shot.VARIANTS)
