"""ProtoNet on miniImageNet, 5-way 1-shot: a Conv-4 trained on episodes from scratch.

For 5 shots, add `--config.episode.shot=5`. `:cpu` takes about a quarter of an hour on 2 cores
(a projection).
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import base


def cpu(config: ConfigDict) -> None:
    """Smaller images, and fewer and smaller episodes."""
    config.data.update(store_size=48, image_size=32, min_crop=0.5)
    config.episodic.update(steps=6000, way=15, query=4, validate_every=1000)
    config.evaluation.validation_examples = 200


def get_config(variants: str = "") -> ConfigDict:
    config = base.get_config()
    config.methods = ("protonet",)
    config.encoder.update(name="conv4", flatten=True)
    config.pretrain.steps = 0
    config.episodic.update(steps=60_000, tasks=1, way=30, augment=True)
    config.episodic.update(optimizer="adam", learning_rate=1e-3, schedule="cosine")
    return base.with_variants(config, variants, {"cpu": cpu})
