"""Every key and its default. An experiment's file changes only what differs."""

from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from protodiff_jax.errors import lookup

Variant = Callable[[ConfigDict], None]


def _optimization(**changes: Any) -> dict[str, Any]:
    """The keys that both stages have."""
    return {
        "steps": 0,
        "crop_size": 0,  # the side at which the encoder trains on images; 0 for data.image_size
        "optimizer": "sgd",  # sgd (momentum 0.9), adam, rmsprop or muon
        "learning_rate": 0.1,
        "weight_decay": 5e-4,
        "schedule": "constant",  # constant, cosine, milestones or cooldown
        "warmup": 0.0,  # a share of the steps
        "cooldown": 0.2,  # the last share of them, in which that schedule falls to zero
        "milestones": (0.9,),  # shares of the steps, at which the rate is multiplied by `decay`
        "decay": 0.1,
        "clip": 0.0,  # the gradient's greatest length; 0 for no limit
        "average": 0.0,  # the decay of the weight average that is validated and kept; 0 for none
        "validate_every": 1000,  # steps between validations, each with a checkpoint
    } | changes


def get_config() -> ConfigDict:
    """Meta-Baseline and ProtoDiff on a ResNet-12, 5-way 1-shot."""
    config = ConfigDict()
    config.seed = 0
    config.quick_compile = False  # compile several times as fast, into code that runs slowly
    # Each is trained in turn from stage 1's encoder, and the first is the others' baseline. A name
    # joins a learner, a generator and `mlti` with "+"; the learner is meta_baseline unless named.
    config.methods = ("meta_baseline", "protodiff")
    config.data = {
        "name": "mini_imagenet",
        "store_size": 84,  # the side at which images are decoded and stored
        "resize": 0,  # if positive, the shorter side becomes this before the centre is stored
        "stretch": False,  # both sides become `resize`, whatever the image's shape
        "image_size": 84,  # the side at which the encoder sees them
        "channels": 3,
        "invert": False,
        "mean": (0.5,),  # the encoder sees (pixel - mean) / std, for pixels from 0 to 1
        "std": (0.5,),
        "rotations": False,  # quarter turns of the training classes are new classes
        "min_crop": 0.08,  # the least share of an image's area in a random crop; 1 for no crop
        "flip": True,
        "examples_per_class": 0,  # use only each class's first so many; 0 for all
        "validate_on_train": False,  # for data that has no validation classes
    }
    config.encoder = {
        "name": "resnet12",  # a name in models/names.py, or a pretrained model's name or folder
        "init": "",  # mini-resnet12[-full] or a PyTorch checkpoint, in the place of stage 1
        "widths": (),  # of the blocks; empty for the encoder's published ones
        "flatten": False,  # keep every position's features, instead of their average
        "final_relu": True,
        "frozen": False,  # stage 2 runs on stage 1's features; a pretrained model is always frozen
        "dtype": "float32",  # of the computation: float32 or bfloat16. Weights stay float32.
        "remat": False,  # recompute activations for the gradient: less memory, a third more work
    }
    config.episode = {  # see episodes.EpisodeSpec
        "way": 5,
        "shot": 1,
        "query": 15,
        "unlabelled": 0,
        "distractors": 0,
        "grouped": False,
    }
    # Stage 1: a classifier of all the training classes. With no steps, methods start from scratch.
    config.pretrain = _optimization(
        steps=30_000,
        schedule="cosine",
        warmup=0.05,
        batch=128,
        final_crop_size=0,  # crop_size in the `cooldown` share of the steps; 0 for the same
        cosine_scale=0.0,  # if positive, the head is this times a cosine, and else linear
        dense=False,  # classify each position of the last map, and not their average
    )
    # Stage 2: episodes.
    config.episodic = _optimization(
        steps=20_000,
        optimizer="adam",
        learning_rate=1e-4,  # of the encoder
        head_learning_rate=1e-3,  # of the learner and the generator
        weight_decay=0.0,
        schedule="cosine",
        clip=5.0,
        baseline_steps=0,  # the most steps of a method with no generator; 0 for no limit
        baseline_learning_rate=0.0,  # of such a method's encoder; 0 for learning_rate
        tasks=4,
        way=0,  # of training episodes; 0 for episode.way. Likewise shot and query.
        shot=0,
        query=0,
        labelled_share=1.0,
        frozen_examples=0,  # of each class, where stage 2 runs on frozen features; 0 for all
        augment=False,
        freeze_statistics=True,  # batch norm keeps stage 1's statistics, if there was a stage 1
        whiten=True,  # every method works on features whitened as for the `whitening` row
        keep_start=True,  # keep the untrained weights if no later ones validate better
    )
    config.learner = {
        "temperature": 10.0,  # where Meta-Baseline's starts
        "sigma": 5.0,  # where the learnt variances start
        "concentration": 0.1,  # IMP's α
        "tied": False,  # one variance for labelled and unlabelled clusters
        "threshold": -1.0,  # λ for IMP and DP-means; negative to derive it for each task
        "distance_temperature": 64.0,  # this and the next three are FEAT's; see learners.feat
        "contrast_temperature": 64.0,
        "balance": 0.01,
        "rescale": True,
    }
    config.overfit = {  # see overfit.overfit_prototypes
        "optimizer": "relative",
        "steps": 10,  # these two are for when the encoder's weights descend
        "learning_rate": 0.005,
        "frozen_steps": 10,  # and these for when the prototypes themselves do
        "frozen_learning_rate": 0.1,
        "reencode_queries": False,
        "tasks": "auto",  # together (vmap) or in_turn; auto takes them in turn on a CPU
    }
    config.generator = {  # see base.py, diffusion.py and memory.py in generators/
        "layers": 12,
        "width": 512,
        "heads": 16,
        "mlp_width": 512,
        "dropout": 0.0,
        "gates": True,
        "decode": False,
        "context": False,
        "memory": True,  # the condition also recalls the training classes, if there is a stage 1
        "blend": 1.0,  # with a memory, training classes move this far towards other classes;
        # that suits an encoder trained on just those classes, and a pretrained one ignores it
        "blend_floor": 1.0,  # each move is a random share of that, from this to 1
        "blend_partners": 4,  # a class moves towards the mean of so many
        "blend_affinity": 0.0,  # how strongly their draw favours the classes that resemble it
        "follow": True,  # train after the baseline, on its frozen encoder, and not with an encoder
        "must_win": True,  # use it only if it beats its baseline on fresh validation episodes
        "detach": False,  # the encoder learns as its baseline's does, and not through the generator
        "condition": "vanilla",  # vanilla, none or embedding
        "residual": True,
        "signal_scale": 1.0,
        "beta": 1.0,
        "schedule": "cosine",  # cosine, linear or paper
        "timesteps": 100,
        "predict_noise": False,
        "classify_from_noise": True,
    }
    config.sampler = {
        "name": "ddim",  # ddim, ancestral or feedback
        "steps": 1,
        "samples": 1,
        "latent_scale": 0.0,  # the standard deviation of the latent of `vae` and `flow`
        "gate": 0.1,  # the memory has no say on a task this far from its domain; 0 for no gate
        "fade": 0.5,  # its correction shrinks with this power of a class's number of examples
        "bfloat16": False,  # test with the transformer's matrix products in bfloat16
    }
    config.evaluation = {
        "dataset": "",  # test on this data set (--test-data), and not on data.name's test classes
        "episodes": 2000,
        "validation_episodes": 500,
        "validation_examples": 600,  # of each class, encoded at each validation
    }
    return config


def joint(config: ConfigDict) -> None:
    """The generator trains together with an encoder of its own, and no gate limits it."""
    config.generator.follow, config.sampler.gate = False, 0.0


def paper_stage_two(config: ConfigDict) -> None:
    """Stage 2 as ProtoDiff's paper gives it, and Meta-Baseline's as its own paper does.

    ProtoDiff's paper leaves open the length, β, dropout and the inner loop. The first three are
    from its authors' code. The inner loop is ours, and `reference` has theirs.
    """
    joint(config)
    config.episodic.update(optimizer="sgd", learning_rate=1e-3, head_learning_rate=1e-3, tasks=4)
    config.episodic.update(weight_decay=5e-4, schedule="constant", warmup=0.0, clip=0.0)
    config.episodic.update(average=0.0, whiten=False, keep_start=False, validate_every=200)
    config.episodic.update(baseline_steps=4000, freeze_statistics=False, augment=False)
    config.learner.rescale = False
    config.overfit.update(steps=10, learning_rate=0.005)
    config.generator.update(layers=12, width=512, heads=16, mlp_width=512, beta=10.0)
    config.generator.update(gates=False, decode=True, context=False, signal_scale=0.0)
    config.generator.update(memory=False, detach=False, dropout=0.1, must_win=False)
    config.generator.update(schedule="paper", classify_from_noise=False)
    config.sampler.update(name="ddim", steps=10, samples=1, latent_scale=1.0)


def paper(config: ConfigDict) -> None:
    """The ProtoDiff paper's literal recipe."""
    config.encoder.final_relu = True
    config.pretrain.update(schedule="milestones", warmup=0.0, cosine_scale=0.0)
    paper_stage_two(config)


def reference(config: ConfigDict) -> None:
    """The settings of the authors' public code. docs/method.md lists what is not copied."""
    paper(config)
    config.episodic.update(learning_rate=1e-4, baseline_learning_rate=1e-3)
    config.overfit.update(optimizer="adam", learning_rate=1e-6, frozen_learning_rate=1e-3)
    config.generator.update(mlp_width=2048, schedule="linear")
    config.sampler.name = "feedback"


def small_generator(config: ConfigDict) -> None:
    """A denoiser that trains in minutes on a CPU."""
    config.generator.update(layers=2, width=64, heads=2, mlp_width=128)


def smoke(config: ConfigDict) -> None:
    """Every stage, with checkpoints, in under a minute. The accuracy means nothing."""
    config.quick_compile = True
    needed = config.episode.shot + config.episode.query + config.episode.unlabelled
    config.data.update(store_size=16, image_size=16, examples_per_class=max(20, needed))
    config.encoder.update(widths=(8, 8))
    if config.encoder.name.startswith("resnet"):
        config.encoder.name = "conv4"
    config.pretrain.update(steps=min(config.pretrain.steps, 8), batch=16, crop_size=0)
    config.pretrain.final_crop_size = config.episodic.crop_size = 0
    config.episodic.update(steps=4, tasks=2, way=0, query=2, labelled_share=1.0)
    config.pretrain.validate_every, config.episodic.validate_every = 4, 2
    config.overfit.update(steps=2, frozen_steps=2)
    config.generator.update(layers=1, width=16, heads=2, mlp_width=16)
    config.evaluation.update(episodes=50, validation_episodes=10)


def with_variants(config: ConfigDict, names: str, variants: Mapping[str, Variant]) -> ConfigDict:
    """Applies the comma-separated variants in order, but for `smoke`, which goes last."""
    for name in sorted(filter(None, names.split(",")), key=lambda name: name == "smoke"):
        lookup({"smoke": smoke, **variants}, name, "variant")(config)
    return config
