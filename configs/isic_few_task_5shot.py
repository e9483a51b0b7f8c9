"""MLTI with ProtoDiff on ISIC, which has 4 training classes, 2-way 5-shot.

The paper's figures: ProtoNet 66.25, MLTI 71.52, MLTI with ProtoDiff 76.23.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import isic_few_task_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = isic_few_task_1shot.get_config(variants)
    config.episode.shot = 5
    return config
