"""The whole pipeline on built-in data: 5-way 1-shot on characters that training never saw.

It takes a few minutes on 2 cores, and needs no download. docs/results.md has what it scores.
"""

from ml_collections import ConfigDict

from protodiff_jax.configs import base


def get_config(variants: str = "") -> ConfigDict:
    config = base.get_config()
    config.data.update(name="glyphs", store_size=32, image_size=32, channels=1, invert=True)
    config.data.update(min_crop=0.8, flip=False)
    config.encoder.update(name="conv4", widths=(16, 32, 64, 128), flatten=True, final_relu=False)
    config.pretrain.update(steps=1000, batch=64, cosine_scale=12.0, validate_every=250)
    config.episodic.update(steps=150, tasks=2, query=8, validate_every=50)
    base.small_generator(config)
    return base.with_variants(config, variants, {"paper": base.paper, "cpu": lambda _: None})
