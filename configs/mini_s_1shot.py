"""MLTI with ProtoDiff on miniImageNet-S, which has 12 training classes, 5-way 1-shot.

The paper's figures: ProtoNet 36.26, MLTI 41.36, MLTI with ProtoDiff 44.75.
`:cpu` takes three minutes of one core. ProtoNet scores 30.14, and neither addition beats it.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import _few_task, base


def get_config(variants: str = "") -> ConfigDict:
    config = _few_task.shared("mini_imagenet_s")
    return base.with_variants(config, variants, _few_task.VARIANTS)
