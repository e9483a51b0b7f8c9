"""FEAT, alone and with ProtoDiff, on miniImageNet, 5-way 1-shot, with a ResNet-12.

The paper's figures: FEAT with ProtoDiff 68.97. FEAT's own paper has 66.78.
`:full` scores 60.52 against FEAT's 60.17, as the mean of three seeds. Each takes two minutes of one
core from --config.encoder.init=mini-resnet12-full, once the images' features are in the cache.
`:cpu` scores 49.63 with FEAT alone, in five minutes with `mini_1shot:cpu` as `--reuse`.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import base, mini_1shot

# FEAT's published settings, by encoder and shot.
_KEYS = ("balance", "distance_temperature", "contrast_temperature")
_PUBLISHED = {
    ("resnet12", 1): (0.01, 64.0, 64.0),
    ("resnet12", 5): (0.1, 64.0, 32.0),
    ("conv4", 1): (1.0, 64.0, 16.0),
    ("conv4", 5): (0.1, 32.0, 64.0),
}


def full(config: ConfigDict) -> None:
    """`mini_1shot:full`, frozen: episodes harm that encoder, and a faster rate harms FEAT."""
    mini_1shot.full(config)
    config.encoder.frozen = True
    config.episodic.head_learning_rate = 1e-4


VARIANTS = mini_1shot.VARIANTS | {"full": full}


def with_feat(config: ConfigDict) -> ConfigDict:
    """The attention block learns at ten times the encoder's rate."""
    config.methods = ("feat", "feat+protodiff")
    settings = _PUBLISHED[config.encoder.name, config.episode.shot]
    config.learner.update(dict(zip(_KEYS, settings, strict=True)))
    config.episodic.learning_rate = config.episodic.head_learning_rate / 10
    config.episodic.update(baseline_steps=0, baseline_learning_rate=0.0)
    return config


def get_config(variants: str = "") -> ConfigDict:
    return with_feat(base.with_variants(base.get_config(), variants, VARIANTS))
