"""ProtoDiff on miniImageNet, 5-way 5-shot, with a ResNet-12.

The paper's figures: Classifier-Baseline 77.76, Meta-Baseline 79.26, ProtoDiff 83.48.
`:full` scores 75.81, from --config.encoder.init=mini-resnet12-full. That is Meta-Baseline's
figure, since the generator does not win on validation classes. After `mini_1shot:full` has filled
the cache, it takes half an hour of one core.
`:narrow` likewise scores 71.66, in five minutes of one core from mini-resnet12.
`:narrow` and `:cpu` can `--reuse` stage 1 from `mini_1shot`. After it, `:cpu` takes six minutes of
one core, and scores 66.49 against Meta-Baseline's 66.10.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import mini_1shot


def get_config(variants: str = "") -> ConfigDict:
    config = mini_1shot.get_config(variants)
    config.episode.shot = 5
    return config
