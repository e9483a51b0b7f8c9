"""ProtoDiff from miniImageNet (`--data`) to ISIC (`--test-data`), 5-way 1-shot.

The paper's figures: ProtoNet 29.62, ProtoDiff 34.97.
`:cpu` takes as long as `mini_1shot:cpu`, or a minute with that run's workdir as `--reuse`.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import _cross_domain


def get_config(variants: str = "") -> ConfigDict:
    return _cross_domain.get_config("isic", variants)
