"""ProtoDiff from miniImageNet (`--data`) to CropDisease (`--test-data`), 5-way 5-shot.

The paper's figures: ProtoNet 79.72, ProtoDiff 90.15.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import crop_disease_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = crop_disease_1shot.get_config(variants)
    config.episode.shot = 5
    return config
