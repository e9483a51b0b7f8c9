"""ProtoDiff on tieredImageNet, 5-way 1-shot, with a ResNet-12.

The paper's figures: Classifier-Baseline 68.07, Meta-Baseline 68.62, ProtoDiff 72.95.
`:cpu` trains as long as `mini_1shot:cpu`, once the images are decoded.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import base, mini_1shot


def on_tiered(config: ConfigDict) -> ConfigDict:
    """The data, and 120 epochs of it in stage 1."""
    config.data.name = "tiered_imagenet"
    config.pretrain.update(steps=105_000, batch=512, milestones=(1 / 3, 2 / 3))
    config.evaluation.validation_examples = 100
    return config


def get_config(variants: str = "") -> ConfigDict:
    return base.with_variants(on_tiered(base.get_config()), variants, mini_1shot.VARIANTS)
