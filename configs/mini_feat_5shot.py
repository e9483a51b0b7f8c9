"""FEAT, alone and with ProtoDiff, on miniImageNet, 5-way 5-shot, with a ResNet-12.

The paper's figures: FEAT with ProtoDiff 85.16. FEAT's own paper has 82.05.
`:full` scores 75.92 against FEAT's 75.84, as the mean of three seeds. Each takes three minutes of
one core from --config.encoder.init=mini-resnet12-full, once the images' features are in the cache.
`:cpu` scores 66.40 with FEAT alone, in six minutes with `mini_1shot:cpu` as `--reuse`.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import base, mini_feat_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = base.with_variants(base.get_config(), variants, mini_feat_1shot.VARIANTS)
    config.episode.shot = 5
    return mini_feat_1shot.with_feat(config)
