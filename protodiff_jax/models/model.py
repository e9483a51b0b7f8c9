"""A method as encoder × learner × generator: pure functions of explicit weights."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import linen as nn
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from protodiff_jax.data.augment import View
from protodiff_jax.diffusion import average_probabilities
from protodiff_jax.encoders.vectors import Identity
from protodiff_jax.episodes import Task
from protodiff_jax.errors import UserError
from protodiff_jax.generators.base import Generator, Vectors
from protodiff_jax.generators.memory import Memory
from protodiff_jax.learners.base import Learner
from protodiff_jax.methods.base import Fitted, Method
from protodiff_jax.prototypes import Prototypes
from protodiff_jax.whitening import whiten

# {"params": {"encoder", "learner", "generator"}, "statistics", "whitening", "memory"}.
# Any may be absent, and only `params` are trained.
Weights = dict[str, Any]
Tree = Any
_REMAT_GROUP = 40
# How the inner loop takes a batch's tasks, as `overfit_prototypes`'s `vectorize`.
TASK_ORDERS = {"auto": None, "together": True, "in_turn": False}


@dataclass(frozen=True)
class Encoder:
    """A network, and the view of the images that it takes; no view where it takes vectors.

    With `remat`, `apply` takes a few examples at a time, and recomputes them for the gradient.
    """

    network: nn.Module
    view: View | None
    remat: bool = False

    @property
    def slots(self) -> int:
        """How many vectors lie end to end in an example's features."""
        return getattr(self.network, "slots", 1)

    @property
    def learns(self) -> bool:
        """Whether it has weights."""
        return not isinstance(self.network, Identity)

    def at_size(self, size: int) -> "Encoder":
        """The same network on images of another side; of the same for 0."""
        if not (self.view and size):
            return self
        return dataclasses.replace(self, view=dataclasses.replace(self.view, size=size))

    def unpooled(self) -> "Encoder":
        """The same network, giving each position's features end to end and not their average."""
        if getattr(self.network, "flatten", True):
            raise UserError(
                "config.pretrain.dense needs an encoder that averages its positions. Unset it, "
                "or take conv4 or resnet12 with config.encoder.flatten=false."
            )
        return dataclasses.replace(self, network=self.network.clone(flatten=True))

    def inputs(self, examples: Array, keys: PRNGKeyArray | None = None) -> Array:
        """Stored examples as the network's inputs, augmented if each has a key."""
        if self.view is None:
            return examples
        return self.view.plain(examples) if keys is None else self.view.random(keys, examples)

    def init(self, key: PRNGKeyArray, examples: Array) -> tuple[Tree, Tree]:
        """Fresh weights and batch statistics."""
        variables = self.network.init(key, self.inputs(examples), False)
        return variables.get("params", {}), variables.get("batch_stats", {})

    def apply(self, params: Tree, statistics: Tree, inputs: Array) -> Array:
        """Features under fixed statistics: each depends on its own input alone."""
        variables = {"params": params, "batch_stats": statistics}

        def features(inputs: Array) -> Array:
            return nn.apply(lambda network: network(inputs, False), self.network)(variables)

        if not self.remat or len(inputs) <= _REMAT_GROUP:
            return features(inputs)
        groups = -(-len(inputs) // _REMAT_GROUP)
        rows = jnp.arange(groups * -(-len(inputs) // groups)).reshape(groups, -1) % len(inputs)
        grouped = jax.lax.map(jax.checkpoint(features), jnp.asarray(inputs)[rows])
        return merge_tasks(grouped)[: len(inputs)]

    def train(
        self, key: PRNGKeyArray, params: Tree, statistics: Tree, inputs: Array
    ) -> tuple[Array, Tree]:
        """Features under the batch's own statistics, and those statistics."""
        features, changed = self.network.apply(
            {"params": params, "batch_stats": statistics},
            inputs,
            True,
            mutable="batch_stats",
            rngs={"dropout": key},
        )
        return features, changed.get("batch_stats", {})

    def encode(self, weights: Weights, examples: Array) -> Float[Array, "example dim"]:
        """The features of stored examples, before any whitening."""
        params = weights.get("params", {}).get("encoder", {})
        return self.apply(params, weights.get("statistics", {}), self.inputs(examples))


NO_ENCODER = Encoder(Identity(), None)


@dataclass(frozen=True)
class Head:
    """What works on features: a learner, and perhaps a generator on top of it.

    Attributes:
      memory: how the generator uses the training classes' means, where there are any.
      detach: the encoder learns from the task without the generator. A blend implies it.
    """

    learner: Learner
    generator: Generator | None = None
    memory: Memory | None = None
    detach: bool = False

    def bound(self, params: Tree, dropout: PRNGKeyArray | None = None) -> Learner:
        """The learner with its weights, so that its functions can be called."""
        rngs = {} if dropout is None else {"dropout": dropout}
        return self.learner.bind({"params": params.get("learner", {})}, rngs=rngs)

    def logits(self, params: Tree, queries: Array, vectors: Array) -> Array:
        """The learner's logits, for prototypes that fill all their slots."""
        prototypes = Prototypes(vectors, jnp.ones(vectors.shape[:2], bool))
        return self.bound(params).logits(prototypes, queries)

    def recalling(self, weights: Weights) -> Memory | None:
        """The memory, with the class means that these weights hold."""
        if self.memory is None or "memory" not in weights:
            return None
        return self.memory.holding(weights["memory"])

    def init(self, key: PRNGKeyArray, task: Task, constants: Weights | None = None) -> Tree:
        """Fresh parameters for tasks like this one."""
        learner_key, generator_key = jax.random.split(key)
        variables = self.learner.init(learner_key, task, task.support, task.support_labels)
        params = {"learner": variables.get("params", {})}
        if self.generator:
            vanilla, memory = (
                self.bound(params).prototypes(task).vectors,
                self.recalling(constants or {}),
            )
            variables = self.generator.init(generator_key, generator_key, vanilla, vanilla, memory)
            params["generator"] = variables.get("params", {})
        return params

    def generate(
        self,
        weights: Weights,
        key: PRNGKeyArray,
        vanilla: Vectors,
        shots: ArrayLike,
        how: Any = Generator.sample,
    ) -> Float[Array, "sample way slot dim"]:
        """A test's prototypes. `shots` counts the examples of each class, or of all alike."""
        assert self.generator
        variables, memory = (
            {"params": weights["params"].get("generator", {})},
            self.recalling(weights),
        )
        drawn: Any = self.generator.apply(variables, key, vanilla, memory, method=how)
        if memory:
            return vanilla + memory.trust(vanilla, shots) * (drawn - vanilla)
        return drawn

    def fit(self, weights: Weights, key: PRNGKeyArray, task: Task) -> Fitted:
        """Samples of the prototypes; just one where there is no generator."""
        whitening = weights.get("whitening", {})
        task = task._replace(
            support=whiten(whitening, task.support), unlabelled=whiten(whitening, task.unlabelled)
        )
        vectors, mask = self.bound(weights["params"]).prototypes(task)
        shots = jnp.zeros(task.way).at[task.support_labels].add(task.support_mask)
        samples = self.generate(weights, key, vectors, shots) if self.generator else vectors[None]
        return {"vectors": samples, "mask": mask}

    def score(self, weights: Weights, fitted: Fitted, queries: Array) -> Array:
        """Log probabilities, averaged over the samples."""
        queries = whiten(weights.get("whitening", {}), queries)

        def logits(vectors: Array) -> Array:
            prototypes = Prototypes(vectors, fitted["mask"])
            scores = self.bound(weights["params"]).logits(prototypes, queries)
            wanted = (len(queries), len(vectors))
            if scores.shape != wanted:
                raise UserError(
                    f"{type(self.learner).__name__}.logits returned the shape {scores.shape}. "
                    f"Make it [query, way], which here is {wanted}."
                )
            return scores

        return average_probabilities(jax.vmap(logits)(fitted["vectors"]))

    def method(self, name: str, weights: Weights, baseline: str | None = None) -> Method:
        """These weights as a method on the encoder's features."""
        params = weights.get("params", {}) | {"encoder": {}}
        bound = jax.tree.map(jnp.asarray, weights | {"params": params, "statistics": {}})
        fit, score = Partial(self.fit, bound), Partial(self.score, bound)
        return Method(name, fit, score, self.learner.unlabelled, baseline)


@dataclass(frozen=True)
class Overfitting:
    """The inner loop's settings."""

    optimizer: str
    steps: int
    learning_rate: float
    reencode_queries: bool
    tasks: str


@dataclass(frozen=True)
class Model:
    """One entry of `config.methods`.

    Attributes:
      encoder: the one that this method trains; the identity if it has a `source`.
      head: its learner and generator.
      transform: applied to each batch of training episodes.
      overfitting: how a generator's targets are found.
      source: the stage whose encoder it uses frozen; empty if it trains its own.
      baselines: the simpler methods that its generator must beat in order to be used.
    """

    encoder: Encoder
    head: Head
    transform: Callable[..., Any] | None = None
    overfitting: Overfitting | None = None
    source: str = ""
    baselines: tuple[str, ...] = ()


def merge_tasks(array: Array) -> Array:
    """Folds the task axis into the examples."""
    return rearrange(array, "task example ... -> (task example) ...")
