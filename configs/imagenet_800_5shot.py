"""ProtoDiff on ImageNet-800, 5-way 5-shot, with a ResNet-50. It needs `--splits`.

The paper's figures: Classifier-Baseline 96.14, Meta-Baseline 96.14, ProtoDiff 98.21.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import imagenet_800_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = imagenet_800_1shot.get_config(variants)
    config.episode.shot = 5
    return config
