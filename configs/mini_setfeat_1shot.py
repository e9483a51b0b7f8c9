"""SetFeat, alone and with ProtoDiff, on miniImageNet, 5-way 1-shot, with its ResNet-12.

The paper's figures: SetFeat 68.32, SetFeat with ProtoDiff 71.25.
`:cpu` scores 40.17 with SetFeat alone, in three minutes.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import base, mini_1shot


def shared() -> ConfigDict:
    """The encoder with mappers, and the learner that matches their vectors."""
    config = base.get_config()
    config.methods = ("setfeat", "setfeat+protodiff")
    config.encoder.name = "setfeat12"
    base.joint(config)
    return config


def cpu(config: ConfigDict) -> None:
    """A narrow Conv-4 with ten mappers, at 32 pixels, frozen after a short stage 1."""
    mini_1shot.cpu(config)
    config.data.update(store_size=32, image_size=32, min_crop=0.4, examples_per_class=300)
    config.encoder.update(name="setfeat4", widths=(16, 32, 64, 64), frozen=True)
    config.pretrain.update(steps=2000, crop_size=24, validate_every=1000)
    config.episodic.steps = 400
    config.evaluation.update(validation_examples=100, validation_episodes=200)


def paper(config: ConfigDict) -> None:
    """The paper's recipe, with as many steps for SetFeat alone as with ProtoDiff."""
    base.paper(config)
    config.episodic.baseline_steps = 0


VARIANTS = {"paper": paper, "cpu": cpu}


def get_config(variants: str = "") -> ConfigDict:
    return base.with_variants(shared(), variants, VARIANTS)
