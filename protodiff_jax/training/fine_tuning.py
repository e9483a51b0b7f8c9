"""Fine-tunes the later half of a pretrained network on a few images, as P>M>F does.

The logits are cosines to the classes' first mean features, seen from their centre. Those stay
fixed, so each step draws an image towards its own class. Images are cropped at random and never
mirrored, since left and right may be what tells classes apart.
"""

import functools
import itertools
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from PIL import Image

from protodiff_jax.hub.embedder import Network, unit_rows
from protodiff_jax.hub.tuned import Tensors, named_tensors, with_tensors
from protodiff_jax.runtime import backend, sharding
from protodiff_jax.training.step import TrainState, init_state, make_train_step

BATCH = 12
SHARPNESS = 12.0
BETAS = 0.8, 0.99
# Adam's greatest rate. A wider transformer gets less, in proportion.
_RATE, _RATE_WIDTH, _CONVOLUTION_RATE = 1.5e-4, 384, 2e-4
_WARM_UP = 0.15
# A crop keeps at least this share of each side. Brightness and contrast vary by the second share.
_LEAST_CROP, _JITTER = 0.75, 0.25
# How the names of transformers' and ResNets' weights say their depth.
_DEPTH = re.compile(r"(?:blocks/|params/stage|params/block_)(\d+)")


class Head(NamedTuple):
    """The features' centre, and each class's direction from there."""

    centre: Any
    directions: Any

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, way: int) -> "Head":
        """From the examples' features before any tuning."""
        features, members = unit_rows(features), np.eye(way, dtype=np.float32)[labels]
        centre = features.mean(0)
        return cls(centre, unit_rows(members.T @ (features - centre)))


class Tuner:
    """One compiled step, for any number of runs that start from the network's own weights."""

    def __init__(self, network: Network, bfloat16: bool | None = None) -> None:
        self.network = network
        bfloat16 = backend.has_fast_bfloat16() if bfloat16 is None else bfloat16
        tensors = named_tensors(jax.device_get(network.weights))
        depths = {name: int(found[1]) for name in tensors if (found := _DEPTH.match(name))}
        middle = (min(depths.values()) + max(depths.values())) / 2
        self.start = {name: np.float32(tensors[name]) for name in depths if depths[name] >= middle}
        self.rate, self._halved = _CONVOLUTION_RATE, set()
        if network.patch > 1:
            self.rate = _RATE * _RATE_WIDTH / max(len(tensors["norm/bias"]), _RATE_WIDTH)
            self._halved = {name for name in depths if bfloat16 and tensors[name].ndim == 2}
        self._frozen = self._rounded({k: v for k, v in tensors.items() if k not in self.start})
        workers = sharding.workers()
        self.devices = workers[: max(n for n in range(1, len(workers) + 1) if BATCH % n == 0)]
        self._optimizer = optax.inject_hyperparams(optax.adam)(0.0, *BETAS)
        self._step = make_train_step(self._loss, self._optimizer, devices=self.devices)

    def begin(self, head: Head) -> TrainState:
        """The state before a run's first step."""
        state = init_state(self.start, self._optimizer, (self._frozen, head))
        return jax.device_put(state, sharding.replicated(self.devices))

    def step(
        self, state: TrainState, pixels: np.ndarray, labels: np.ndarray, rate: float
    ) -> tuple[TrainState, float]:
        """The next state, and the loss on this batch before it."""
        state.optimizer.hyperparams["learning_rate"] = np.float32(rate)  # type: ignore[union-attr]
        batch = [x.reshape(len(self.devices), -1, *x.shape[1:]) for x in (pixels, labels)]
        state, metrics = self._step(state, batch)
        return state, float(metrics["loss"])

    def run(
        self,
        squares: Sequence[Image.Image],
        labels: np.ndarray,
        head: Head,
        steps: int,
        seconds: float,
        advance: Callable[[float], object],
    ) -> Tensors:
        """The tuned tensors, after so many steps or else seconds. The rate's decay fits either.

        `advance` is told of each further share of the run that is done.
        """
        random, state = np.random.default_rng(len(labels)), self.begin(head)
        order, size = _in_turns(labels, random), self.network.pixels.size
        done, started = 0.0, math.inf
        for step in itertools.count(1):
            rows = [*itertools.islice(order, BATCH)]
            pixels = np.stack([_varied(squares[row], size, random) for row in rows])
            share = min((done + 1 / steps) / _WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2
            state, _ = self.step(state, pixels, labels[rows], self.rate * share)
            started = min(started, time.monotonic())  # The first step may have compiled.
            before, done = done, min(max(step / steps, (time.monotonic() - started) / seconds), 1)
            advance(done - before)
            if done == 1:
                break
        return jax.tree.map(np.array, state.params)

    def _rounded(self, tensors: Tensors) -> Tensors:
        halve = functools.partial(jnp.asarray, dtype=jnp.bfloat16)
        return {name: halve(x) if name in self._halved else x for name, x in tensors.items()}

    def _loss(self, tuned: Tensors, constants: Any, batch: Any) -> Any:
        (frozen, head), (pixels, labels) = constants, batch
        weights = with_tensors(self.network.weights, frozen | self._rounded(tuned))
        features = unit_rows(self.network.apply(weights, pixels))
        logits = SHARPNESS * unit_rows(features - head.centre) @ head.directions.T
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), ({}, {})


def _in_turns(labels: np.ndarray, random: np.random.Generator) -> Iterator[int]:
    """Examples' numbers without end. Every class has a turn before any has the next."""
    members = [random.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    cycles = [itertools.cycle(rows) for rows in members]
    while True:
        yield from (next(cycles[place]) for place in random.permutation(len(cycles)))


def _varied(square: Image.Image, size: int, random: np.random.Generator) -> np.ndarray:
    """A random crop, in other light."""
    shares = random.uniform(_LEAST_CROP, 1) * random.uniform(0.92, 1.08, 2)
    sides = square.width * shares.clip(max=1)
    corner = random.uniform(0, square.width - sides)
    box: Any = (*corner, *(corner + sides).clip(max=square.width))
    levels = np.asarray(square.resize((size, size), Image.Resampling.BICUBIC, box), np.float32)
    contrast, brightness = random.uniform(1 - _JITTER, 1 + _JITTER, 2)
    levels = brightness * (levels.mean() + contrast * (levels - levels.mean()))
    return levels.round().clip(0, 255).astype(np.uint8)
