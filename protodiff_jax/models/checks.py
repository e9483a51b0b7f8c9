"""Refuses settings that cannot run, before any work is done."""

import dataclasses
import math

from protodiff_jax import diffusion, overfit
from protodiff_jax.configuration import Flat, defaults
from protodiff_jax.episodes import EpisodeSpec
from protodiff_jax.errors import UserError, lookup
from protodiff_jax.generators.denoiser import Denoiser
from protodiff_jax.generators.memory import Memory
from protodiff_jax.models import names
from protodiff_jax.models.model import TASK_ORDERS, Overfitting
from protodiff_jax.models.optimization import Episodic, Pretraining
from protodiff_jax.models.plan import Data, Evaluation

# Every other number is 0 or more.
_LEAST = {
    **dict.fromkeys(["episode.way", "evaluation.episodes", "evaluation.validation_episodes"], 2),
    **dict.fromkeys(["episode.shot", "episode.query", "episodic.tasks", "pretrain.batch"], 1),
    **dict.fromkeys(["pretrain.validate_every", "episodic.validate_every", "encoder.widths"], 1),
    **dict.fromkeys(["data.store_size", "data.image_size", "sampler.steps", "sampler.samples"], 1),
    **{f"generator.{key}": 1 for key in ("width", "heads", "mlp_width", "timesteps")},
    "generator.blend_partners": 1,
    **dict.fromkeys(["learner.temperature", "learner.sigma", "learner.concentration"], 1e-30),
    **dict.fromkeys(["learner.distance_temperature", "learner.contrast_temperature"], 1e-30),
    **dict.fromkeys(["data.min_crop", "data.std"], 0.001),
    **dict.fromkeys(["learner.threshold", "data.mean"], -math.inf),
}
_MOST = {
    "seed": 2**31 - 1,
    **dict.fromkeys(["data.min_crop", "episodic.labelled_share", "generator.blend_floor"], 1),
    **dict.fromkeys(["pretrain.milestones", "episodic.milestones"], 1),
    **dict.fromkeys(["pretrain.cooldown", "episodic.cooldown"], 1),
    **dict.fromkeys(["pretrain.warmup", "episodic.warmup", "generator.dropout"], 0.99),
    **dict.fromkeys(["pretrain.average", "episodic.average"], 0.999999),
}
_CHOICES: dict[str, dict] = {
    "sampler.name": diffusion.SAMPLERS,
    "generator.schedule": diffusion.SCHEDULES,
    "overfit.optimizer": overfit.OPTIMIZERS,
    "overfit.tasks": TASK_ORDERS,
}
# These are no class's fields: `build` and the pipeline read them by name.
_READ_BY_NAME = {"seed", "quick_compile", "methods", "encoder.init", "encoder.frozen"}
_READ_BY_NAME |= {f"generator.{key}" for key in ("follow", "memory", "detach", "must_win")}
_READ_BY_NAME |= {"overfit.frozen_steps", "overfit.frozen_learning_rate"}


def check_settings(settings: Flat) -> None:
    """Raises a `UserError` that names the key. A plug-in checks its own fields."""
    fields = _fields()
    for key in defaults():
        if key not in fields | _READ_BY_NAME:
            raise UserError(f"config.{key} reaches no field. Give a class that field, or drop it.")
        _check_range(key, settings[key])
    for key, table in _CHOICES.items():
        lookup(table, settings[key], f"config.{key}")
    methods = settings["methods"]
    if not methods or len(set(methods)) < len(methods):
        raise UserError("config.methods must name one method or more, each once.")
    for key in ("data.mean", "data.std"):
        if len(settings[key]) not in (1, settings["data.channels"]):
            raise UserError(f"Give config.{key} one value, or one for each channel.")
    if settings["encoder.flatten"] and settings["episodic.crop_size"]:
        raise UserError(
            "config.episodic.crop_size would change the length of flattened features. Unset it, "
            "or config.encoder.flatten."
        )
    width, heads = settings["generator.width"], settings["generator.heads"]
    if width % heads:
        raise UserError(
            f"Make config.generator.width ({width}) a multiple of config.generator.heads ({heads})."
        )
    steps, last = settings["sampler.steps"], settings["generator.timesteps"]
    if steps > last:
        raise UserError(
            f"Make config.sampler.steps ({steps}) at most config.generator.timesteps ({last})."
        )


def _check_range(key: str, entry: object) -> None:
    least, most = _LEAST.get(key, 0), _MOST.get(key, math.inf)
    for value in entry if isinstance(entry, list) else [entry]:
        if isinstance(value, int | float) and not (least <= value <= most and value < math.inf):
            bounds = f"from {least} to {most}" if key in _MOST else f"{least} or more"
            raise UserError(f"config.{key} is {value}. Make it {bounds}.")


def _fields() -> set[str]:
    """The keys that some class has a field for."""
    generators = [*names.table("generator").values(), Denoiser, Memory]
    classes: dict[str, list] = {
        "data": [Data],
        "encoder": [*names.table("encoder").values()],
        "episode": [EpisodeSpec],
        "pretrain": [Pretraining],
        "episodic": [Episodic],
        "learner": [*names.table("learner").values()],
        "overfit": [Overfitting],
        "generator": generators,
        "sampler": generators,
        "evaluation": [Evaluation],
    }
    return {
        f"{section}.{field.name}"
        for section, kinds in classes.items()
        for kind in kinds
        for field in dataclasses.fields(kind)
    }
