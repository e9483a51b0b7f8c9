"""ProtoDiff on CIFAR-FS, 5-way 5-shot, with miniImageNet's recipe at 32 pixels.

The paper has no figure for it.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import cifar_fs_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = cifar_fs_1shot.get_config(variants)
    config.episode.shot = 5
    return config
