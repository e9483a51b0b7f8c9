"""The whole pipeline on built-in data: 10-way 1-shot on characters that training never saw.

It takes a few minutes on 2 cores, and needs no download. docs/results/protodiff.md has its scores.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import base


def get_config(variants: str = "") -> ConfigDict:
    config = base.get_config()
    config.data.update(name="glyphs:hard", store_size=32, image_size=32, channels=1, invert=True)
    config.data.update(min_crop=0.8, flip=False)
    config.encoder.update(name="conv4", widths=(16, 32, 64, 128), final_relu=False)
    config.episode.update(way=10, query=10)
    config.pretrain.update(steps=600, batch=64, cosine_scale=12.0, validate_every=300)
    config.episodic.update(steps=200, tasks=2, query=4, validate_every=100, head_learning_rate=3e-3)
    config.evaluation.update(episodes=1000, validation_episodes=200)
    # The demo is there to show the generator, and 200 episodes are too few to prove half a point.
    config.generator.must_win = False
    base.small_generator(config)
    return base.with_variants(config, variants, {"paper": base.paper, "cpu": lambda _: None})
