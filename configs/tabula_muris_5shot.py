"""MLTI with ProtoDiff on the gene expression of Tabula Muris, 5-way 5-shot.

The paper's figures: ProtoNet 89.20, MLTI 90.12, MLTI with ProtoDiff 91.35.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import tabula_muris_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = tabula_muris_1shot.get_config(variants)
    config.episode.shot = 5
    return config
