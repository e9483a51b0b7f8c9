"""ProtoDiff from miniImageNet (`--data`) to ISIC (`--test-data`), 5-way 5-shot.

The paper's figures: ProtoNet 39.57, ProtoDiff 45.65.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import isic_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = isic_1shot.get_config(variants)
    config.episode.shot = 5
    return config
