"""MLTI with ProtoDiff on ISIC, which has 4 training classes, 2-way 1-shot.

The paper's figures: ProtoNet 58.56, MLTI 62.82, MLTI with ProtoDiff 66.13.
`:cpu` takes about six minutes (a projection).
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import _few_task, base


def get_config(variants: str = "") -> ConfigDict:
    config = _few_task.shared("isic_few_task")
    config.episode.way = 2
    config.data.validate_on_train = True
    return base.with_variants(config, variants, _few_task.VARIANTS)
