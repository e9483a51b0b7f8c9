"""ProtoDiff from miniImageNet (`--data`) to EuroSAT (`--test-data`), 5-way 5-shot.

The paper's figures: ProtoNet 73.29, ProtoDiff 87.25.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import eurosat_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = eurosat_1shot.get_config(variants)
    config.episode.shot = 5
    return config
