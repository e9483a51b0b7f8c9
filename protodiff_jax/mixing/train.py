"""Trains the mixing network on files of features, such as `protodiff embed` writes.

    python -m protodiff_jax.mixing.train runs/features/tuning/*.npz --out=runs/mixing.safetensors

`--out` is rewritten as training goes on, so it may not be the shipped `weights.safetensors`. To
ship a finished network, copy it there.
"""

import argparse
import functools
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from protodiff_jax.errors import UserError
from protodiff_jax.files import claim
from protodiff_jax.methods.arrays import NO_KEY, numpy_task
from protodiff_jax.mixing import geometry, method, network, tasks
from protodiff_jax.mixing.network import Parameters, Problem
from protodiff_jax.mixing.tasks import Bank, Drawn, Shape
from protodiff_jax.mixing.weights import SHIPPED, read_weights, write_weights

# Each shape's share of the tasks. Large ones cost more, and each says more.
SHAPES = {
    Shape(96, 6, 2): 0.37,
    Shape(256, 16, 4): 0.48,
    Shape(256, 40, 17): 0.118,
    Shape(512, 80, 41): 0.03,
    Shape(1024, 200, 65): 0.002,
}
INVENTED_SHARE = 0.2
TASKS_A_STEP, _REPORT_EVERY = 4, 250
# Posing a task costs about as much as learning from it, so each is used several times.
USES, _KEPT = 5, 1000
Example = tuple[Problem, Any]

logger = logging.getLogger(__name__)


def pose(drawn: Drawn, way: int) -> Example:
    """The network's problem, and the labels of the rows to score; −1 for the other rows.

    Tasks of one shape give arrays of one shape, however many features they have.
    """
    rows: Any = drawn.features
    pool: Any = drawn.pool
    support = np.flatnonzero(drawn.support)
    task = numpy_task(rows[support], drawn.labels[support], way, rows[:0])
    problem: Any = method.pose(NO_KEY, task, rows, pool)[1]
    space, links = problem.space, problem.links
    spare = min(len(rows), geometry.most_axes(way)) - len(space.energies)
    coordinates = np.pad(links.coordinates, ((0, 0), (spare, 0)))
    space = space._replace(
        origin=None,
        scale=None,
        axes=None,
        coordinates=coordinates * space.mask[:, None],
        energies=np.pad(space.energies, (spare, 0)),
    )
    problem = problem._replace(space=space, links=links._replace(coordinates=coordinates))
    return problem._replace(prior=drawn.prior.T), np.where(drawn.support, -1, drawn.labels)


def loss(parameters: Parameters, example: Example) -> tuple[Array, Array]:
    """The cross-entropy less that of `lda`, and the gain in accuracy over `lda` in points.

    The loss is scaled up on tasks that `lda` finds easy, where there is more to spoil than to gain.
    The last round but one counts too, so that the rounds settle and do not swing.
    """
    problem, labels = example
    present, shares = (
        problem.present[:, None],
        (labels >= 0) / jnp.maximum((labels >= 0).sum(), 8),
    )
    logits = jnp.stack([*network.infer(parameters, problem)[1:], problem.start]) + problem.prior
    chances = jax.nn.log_softmax(jnp.where(present, logits, -1e4), axis=1)
    last, before, theirs = -(chances * jax.nn.one_hot(labels, len(present), axis=0)).sum(1) @ shares
    accuracies = 100 * (chances.argmax(1) == labels) @ shares
    excess = 0.75 * last + 0.25 * before - theirs
    return excess / jnp.sqrt(theirs + 0.2), accuracies[0] - accuracies[2]


def examples(
    random: np.random.Generator, banks: Sequence[Bank], shapes: dict[Shape, float]
) -> Iterator[Example]:
    """An endless stream, drawn from a stock in which a new task replaces the oldest."""
    stock: list[Example] = []
    while True:
        for _ in range(1 if len(stock) >= _KEPT // 4 else USES):
            shape = [*shapes][random.choice(len(shapes), p=[*shapes.values()])]
            able = [bank for bank in banks if len(bank.features) > shape.fewest]
            bank = None
            if able and random.random() > INVENTED_SHARE:
                bank = able[random.integers(len(able))]
            drawn = tasks.draw_task(random, shape, bank)
            stock = [*stock[1 - _KEPT :], jax.device_put(pose(drawn, shape.way))]
        yield from (stock[index] for index in random.integers(len(stock), size=USES))


def train(
    parameters: Parameters, stream: Iterator[Example], steps: int, rate: float
) -> Iterator[Parameters]:
    """Yields the weights now and then. Muon moves the matrices, and Adam the rest."""
    flat, unflatten = ravel_pytree(parameters)
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 50, steps)
    optimiser = optax.contrib.muon(schedule, weight_decay=0.02)

    @functools.partial(jax.jit, compiler_options=_compiler_options())
    def gradient(flat: Array, example: Example) -> tuple[Array, Array]:
        scores, slope = jax.value_and_grad(lambda p: loss(unflatten(p), example), has_aux=True)(
            flat
        )
        # One task on which the rounds are unstable must not outweigh the others. Many
        # classes give a surer gradient, and such tasks are rare, so they count for more.
        slope = jnp.nan_to_num(slope / jnp.maximum(jnp.linalg.norm(slope), 1))
        return slope * max(len(example[0].present) / 16, 1) ** 0.5, jnp.stack(scores)

    @jax.jit
    def update(flat: Array, state: optax.OptState, slopes: list[Array]) -> tuple:
        change, state = optimiser.update(
            unflatten(sum(slopes[1:], slopes[0])), state, unflatten(flat)
        )
        return flat + ravel_pytree(change)[0], state

    state, recent = jax.jit(optimiser.init)(parameters), []
    for step in range(1, steps + 1):
        slopes, scores = zip(
            *(gradient(flat, next(stream)) for _ in range(TASKS_A_STEP)), strict=True
        )
        flat, state = update(flat, state, list(slopes))
        recent += jax.device_get(scores)
        if step % _REPORT_EVERY == 0 or step == steps:
            message = "Step %d, %.0f s of CPU: loss %.4f, %+.2f points over lda."
            logger.info(message, step, time.process_time(), *np.mean(recent, axis=0))
            recent = []
            yield unflatten(flat)


def _compiler_options() -> dict[str, Any]:
    """On a CPU, XLA's YNNPACK speeds up products but slows small sums. Not every release has it."""
    options: dict[str, Any] = {
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    }
    try:
        jax.jit(jnp.negative).lower(0.0).compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def main(words: Sequence[str] | None = None) -> None:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", type=Path, help="with none, all tasks are invented")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--init", type=Path, help="weights to go on from")
    parser.add_argument("--steps", type=int, default=14_000)
    parser.add_argument("--rate", type=float, default=0.003)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--overwrite", action="store_true", help="replace any file at --out")
    flags = parser.parse_args(words)
    if flags.out.is_dir() or flags.out.resolve() == SHIPPED.resolve():
        parser.error(f"--out={flags.out} is a folder or the shipped weights. Name a new file.")
    try:
        start = read_weights(flags.init)["mixing"] if flags.init else None
        stored = [np.load(path) for path in flags.features]
        banks = [
            tasks.make_bank(each["features"], each["labels"], each.get("elsewhere"))
            for each in stored
        ]
    except (UserError, OSError, KeyError, ValueError) as error:
        parser.error(
            f"{error}. Give files of features from `protodiff embed`, and weights from here."
        )
    try:
        claim(flags.out, flags.overwrite)
    except UserError as error:
        parser.error(str(error))
    stream = examples(np.random.default_rng(flags.seed), banks, SHAPES)
    start = start or network.initialise(np.random.default_rng(flags.seed))
    for parameters in train(start, stream, flags.steps, flags.rate):
        write_weights(flags.out, {"mixing": parameters})
        claim(flags.out, overwrite=True)  # A claim serves one writing.


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    main()
