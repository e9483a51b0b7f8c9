"""How each stage takes its gradient steps. configs/base.py explains the fields."""

import math
from dataclasses import dataclass

import optax

from protodiff_jax.errors import lookup
from protodiff_jax.models.muon import muon


@dataclass(frozen=True)
class Optimization:
    """What both stages have."""

    steps: int
    crop_size: int
    optimizer: str
    learning_rate: float
    weight_decay: float
    schedule: str
    warmup: float
    cooldown: float
    milestones: tuple[float, ...]
    decay: float
    clip: float
    average: float
    validate_every: int

    @property
    def cooldown_start(self) -> int:
        """How many steps come before the cool-down."""
        return self.steps - math.ceil(round(self.cooldown * self.steps, 6))

    def transformation(self) -> optax.GradientTransformation:
        """The optimizer, for weights whose top level names the model's parts."""
        steps, warmup = max(self.steps, 1), int(self.warmup * self.steps)
        drops = {round(share * steps) - warmup: self.decay for share in self.milestones}
        schedules = {
            "constant": optax.constant_schedule(1.0),
            "cosine": optax.cosine_decay_schedule(1.0, steps - warmup),
            "milestones": optax.piecewise_constant_schedule(1.0, drops),
            "cooldown": optax.linear_schedule(
                1.0, 0.0, steps - self.cooldown_start, self.cooldown_start - warmup
            ),
        }
        after_warmup = lookup(schedules, self.schedule, "learning-rate schedule")
        ramp = optax.linear_schedule(0.0, 1.0, warmup) if warmup else after_warmup
        decay = optax.add_decayed_weights(self.weight_decay)
        rules = {
            "sgd": (decay, optax.trace(0.9)),
            "adam": (decay, optax.scale_by_adam()),
            "rmsprop": (decay, optax.scale_by_rms(0.99, eps_in_sqrt=False, bias_correction=True)),
            "muon": (muon(self.weight_decay),),
        }
        head_rate = getattr(self, "head_learning_rate", self.learning_rate)
        rates = {True: optax.scale(self.learning_rate), False: optax.scale(head_rate)}
        # Checkpoints name the optimizer's state by its place in this chain.
        return optax.chain(
            optax.clip_by_global_norm(self.clip) if self.clip else optax.identity(),
            *lookup(rules, self.optimizer, "optimizer"),
            optax.partition(rates, lambda params: {part: part == "encoder" for part in params}),
            optax.scale_by_learning_rate(optax.join_schedules([ramp, after_warmup], [warmup])),
        )


@dataclass(frozen=True)
class Pretraining(Optimization):
    """Stage 1."""

    batch: int
    final_crop_size: int
    cosine_scale: float
    dense: bool


@dataclass(frozen=True)
class Episodic(Optimization):
    """Stage 2."""

    head_learning_rate: float
    baseline_steps: int
    baseline_learning_rate: float
    tasks: int
    way: int
    shot: int
    query: int
    labelled_share: float
    frozen_examples: int
    augment: bool
    freeze_statistics: bool
    whiten: bool
    keep_start: bool
