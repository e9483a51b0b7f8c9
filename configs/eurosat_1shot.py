"""ProtoDiff from miniImageNet (`--data`) to EuroSAT (`--test-data`), 5-way 1-shot.

The paper's figures: ProtoNet 54.19, ProtoDiff 65.93.
`:cpu` takes as long as `mini_1shot:cpu`, or a minute with that run's workdir as `--reuse`.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import _cross_domain


def get_config(variants: str = "") -> ConfigDict:
    return _cross_domain.get_config("eurosat", variants)
