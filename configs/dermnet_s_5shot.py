"""MLTI with ProtoDiff on DermNet-S, which has 30 training classes, 5-way 5-shot.

The paper's figures: ProtoNet 60.33, MLTI 65.19, MLTI with ProtoDiff 67.97.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import dermnet_s_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = dermnet_s_1shot.get_config(variants)
    config.episode.shot = 5
    return config
