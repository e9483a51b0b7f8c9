"""ProtoDiff on ImageNet-800, 5-way 1-shot, with a ResNet-50. It needs `--splits`.

The paper's figures: Classifier-Baseline 86.07, Meta-Baseline 89.70, ProtoDiff 92.13.
The decoded images take about 155 GB in the cache. `:cpu` takes 100 of each class, and trains as
long as `mini_1shot:cpu`.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import base, mini_1shot


def cpu(config: ConfigDict) -> None:
    """As for miniImageNet, on part of each class."""
    mini_1shot.cpu(config)
    config.data.examples_per_class, config.evaluation.validation_examples = 100, 20


def get_config(variants: str = "") -> ConfigDict:
    config = base.get_config()
    config.data.update(name="imagenet_800", store_size=224, image_size=224, validate_on_train=True)
    config.encoder.name = "resnet50"
    config.pretrain.update(steps=360_000, batch=256, milestones=(1 / 3, 2 / 3), weight_decay=1e-4)
    config.evaluation.validation_examples = 20
    return base.with_variants(config, variants, mini_1shot.VARIANTS | {"cpu": cpu})
