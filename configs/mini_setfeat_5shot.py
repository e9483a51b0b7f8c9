"""SetFeat, alone and with ProtoDiff, on miniImageNet, 5-way 5-shot, with its ResNet-12.

The paper's figures: SetFeat 82.71, SetFeat with ProtoDiff 83.95.
`:cpu` scores 55.14 against SetFeat's 54.79, in a minute if it can `--reuse` the 1-shot run.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import mini_setfeat_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = mini_setfeat_1shot.get_config(variants)
    config.episode.shot = 5
    return config
