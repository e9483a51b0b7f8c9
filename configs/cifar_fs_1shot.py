"""ProtoDiff on CIFAR-FS, 5-way 1-shot, with miniImageNet's recipe at 32 pixels.

The paper has no figure for it. `:cpu` takes no longer than `mini_1shot:cpu`.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import base, mini_1shot


def _small_images(config: ConfigDict) -> None:
    config.data.update(name="cifar_fs", store_size=32, image_size=32, min_crop=0.5)


def cpu(config: ConfigDict) -> None:
    """As for miniImageNet, at the images' own size."""
    mini_1shot.cpu(config)
    _small_images(config)


def get_config(variants: str = "") -> ConfigDict:
    config = base.get_config()
    _small_images(config)
    return base.with_variants(config, variants, mini_1shot.VARIANTS | {"cpu": cpu})
