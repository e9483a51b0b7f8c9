"""MLTI with ProtoDiff on the gene expression of Tabula Muris, 5-way 1-shot.

The paper's figures: ProtoNet 80.03, MLTI 81.89, MLTI with ProtoDiff 84.03.
`:cpu` takes about six minutes (a projection).
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import _few_task, base


def get_config(variants: str = "") -> ConfigDict:
    config = _few_task.shared("tabula_muris")
    config.encoder.update(name="mlp", widths=(64, 64))
    return base.with_variants(config, variants, _few_task.VARIANTS)
