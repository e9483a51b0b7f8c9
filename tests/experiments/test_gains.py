"""The two methods gain where they should, on small seeded data and through a whole run."""

import numpy as np

from protodiff_jax import train
from protodiff_jax.configs import base


def write_classes(path, features):
    """`[class, example, dim]`, with a third of the classes in each split."""
    classes, each, dim = features.shape
    splits = np.repeat(["train", "val", "test"], classes // 3 * each)
    labels = np.arange(classes).repeat(each)
    np.savez(path, features=features.reshape(-1, dim), labels=labels, splits=splits)
    return path


def small_config():
    """The defaults at a size that trains in seconds. The recipe's own keys stay as they are."""
    config = base.get_config()
    config.quick_compile = True
    config.episodic.update(steps=60, tasks=4, query=5, validate_every=30, head_learning_rate=0.01)
    config.generator.update(layers=1, width=16, heads=2, mlp_width=16)
    config.evaluation.update(episodes=300, validation_episodes=200)
    return config


def test_the_default_recipe_beats_meta_baseline(tmp_path):
    random = np.random.default_rng(0)
    # The classes differ in 8 directions, which only the memory can tell from the other 56.
    means = random.normal(size=(90, 1, 8)) @ random.normal(size=(8, 64)) / 3
    data = write_classes(tmp_path / "data.npz", means + 2 * random.normal(size=(90, 30, 64)))
    row = train(small_config(), data=data, workdir=tmp_path / "run")[-1]
    assert (row["method"], row["baseline"], row["fallback"]) == ("protodiff", "meta_baseline", None)
    assert row["gain"] > 2 * row["gain_ci95"] > 0


def test_a_trained_imp_beats_prototypes_on_classes_with_several_modes(tmp_path):
    random = np.random.default_rng(0)
    modes = random.normal(size=(60, 3, 4)).repeat(12, axis=1)
    data = write_classes(tmp_path / "data.npz", modes + 0.1 * random.normal(size=modes.shape))
    config = small_config()
    config.methods, config.episode.shot, config.pretrain.steps = ("protonet", "imp"), 8, 0
    config.encoder.update(name="mlp", widths=(48,))
    config.learner.sigma = 0.1
    config.episodic.update(learning_rate=1e-3, keep_start=False)
    row = train(config, data=data, workdir=tmp_path / "run")[-1]
    assert (row["method"], row["baseline"], row["untrained"]) == ("imp", "protonet", False)
    assert row["gain"] > 10
