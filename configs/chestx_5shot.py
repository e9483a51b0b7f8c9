"""ProtoDiff from miniImageNet (`--data`) to ChestX (`--test-data`), 5-way 5-shot.

The paper's figures: ProtoNet 24.05, ProtoDiff 28.54.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import chestx_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = chestx_1shot.get_config(variants)
    config.episode.shot = 5
    return config
