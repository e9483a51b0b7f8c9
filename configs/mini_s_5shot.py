"""MLTI with ProtoDiff on miniImageNet-S, which has 12 training classes, 5-way 5-shot.

The paper's figures: ProtoNet 50.72, MLTI 55.34, MLTI with ProtoDiff 58.18.
`:cpu` takes four minutes of one core. ProtoNet scores 42.73 and MLTI 43.29; ProtoDiff is not used.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import mini_s_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = mini_s_1shot.get_config(variants)
    config.episode.shot = 5
    return config
