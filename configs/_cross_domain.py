"""What the cross-domain experiments share: they differ only in the data that they test on."""

from ml_collections import ConfigDict

from protodiff_jax.configs import base, mini_1shot


def get_config(dataset: str, variants: str) -> ConfigDict:
    """A ResNet-10 trained on miniImageNet. `:cpu` trains exactly as `mini_1shot:cpu` does."""
    config = base.get_config()
    config.data.update(store_size=224, image_size=224)
    config.encoder.name = "resnet10"
    config.evaluation.dataset = dataset
    return base.with_variants(config, variants, mini_1shot.VARIANTS)
