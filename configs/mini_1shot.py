"""ProtoDiff on miniImageNet, 5-way 1-shot, with a ResNet-12.

The paper's figures: Classifier-Baseline 58.91, Meta-Baseline 63.17, ProtoDiff 66.63.
`:narrow` scores 55.66 against Meta-Baseline's 54.54, in 75 minutes of one core, or 5 with
--config.encoder.init=mini-resnet12. `:cpu` takes 20, and scores 50.05 against 49.58.
docs/results/protodiff.md has `:narrow` with `paper`, `reference` and `joint`.
`:cpu,paper_episodes` is the paper's stage 2 on that run's stage 1.
`:full` scores 60.63 against Meta-Baseline's 60.41, in 16 minutes of two cores and 10 GB, with
--config.encoder.init=mini-resnet12-full. Without that, its stage 1 takes 14 GB and 18 core-hours.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import base


def cpu(config: ConfigDict) -> None:
    """A Conv-4 that learns from 32-pixel crops and is tested at 48 pixels."""
    config.data.update(store_size=56, image_size=48, min_crop=0.25)
    config.encoder.update(name="conv4", widths=(32, 64, 128, 256), final_relu=False)
    config.pretrain.update(steps=18_000, batch=64, crop_size=32, cosine_scale=12.0)
    config.pretrain.validate_every = 2000
    config.episodic.update(steps=1200, tasks=2, query=8, validate_every=200)
    config.episodic.head_learning_rate = 3e-3
    config.overfit.update(steps=5, learning_rate=0.01)
    config.evaluation.validation_examples = 200
    base.small_generator(config)


def narrow(config: ConfigDict) -> None:
    """A ResNet-12 of about half the width. Its stage 1 ships as `mini-resnet12`."""
    config.data.update(store_size=84, image_size=64, min_crop=0.2)
    config.encoder.update(name="resnet12", widths=(16, 64, 128, 256), final_relu=False)
    config.pretrain.update(steps=7200, batch=128, crop_size=32, final_crop_size=48)
    config.pretrain.update(optimizer="muon", learning_rate=0.02, weight_decay=0.05)
    config.pretrain.update(cosine_scale=12.0, validate_every=1200)
    config.episodic.update(steps=400, baseline_steps=100, tasks=2, query=8, validate_every=100)
    config.episodic.update(learning_rate=2e-5, head_learning_rate=3e-3, frozen_examples=100)
    config.evaluation.validation_examples = 200
    base.small_generator(config)


def full(config: ConfigDict) -> None:
    """The paper's ResNet-12, as a CPU can train it. Its stage 1 ships as `mini-resnet12-full`."""
    narrow(config)
    config.data.image_size = 80
    config.encoder.widths = (64, 128, 256, 512)
    config.pretrain.update(steps=14_000, batch=256, final_crop_size=64, dense=True)
    config.pretrain.update(schedule="cooldown", warmup=0.01, validate_every=1000)
    config.generator.update(blend_partners=16, blend_affinity=5.0)
    # The generator's gain on this encoder is small, so it needs long training and a precise test.
    config.episodic.update(steps=2000, validate_every=400, augment=True)
    config.evaluation.validation_episodes = 2000


VARIANTS = {
    "full": full,
    "narrow": narrow,
    "paper": base.paper,
    "paper_episodes": base.paper_stage_two,
    "reference": base.reference,
    "joint": base.joint,
    "cpu": cpu,
}


def get_config(variants: str = "") -> ConfigDict:
    return base.with_variants(base.get_config(), variants, VARIANTS)
