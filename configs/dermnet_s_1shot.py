"""MLTI with ProtoDiff on DermNet-S, which has 30 training classes, 5-way 1-shot.

The paper's figures: ProtoNet 44.21, MLTI 49.38, MLTI with ProtoDiff 51.53.
`:cpu` takes about six minutes (a projection).
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import _few_task, base


def get_config(variants: str = "") -> ConfigDict:
    config = _few_task.shared("dermnet_s")
    return base.with_variants(config, variants, _few_task.VARIANTS)
