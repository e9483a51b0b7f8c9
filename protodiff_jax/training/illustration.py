"""What a trained method does on one task: its prototypes, its clusters, and where it looks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from protodiff_jax.configuration import flatten, from_flat
from protodiff_jax.data.dataset import Split
from protodiff_jax.episodes import Episode, EpisodeSpec, Task, index_classes, make_task
from protodiff_jax.evaluation.scores import draw_episodes
from protodiff_jax.overfit import overfit_prototypes
from protodiff_jax.prototypes import Prototypes, accuracy
from protodiff_jax.training import build
from protodiff_jax.training.model import Head
from protodiff_jax.training.trained import load_examples, load_model
from protodiff_jax.training.workdir import Workdir
from protodiff_jax.whitening import whiten

PATH_STEPS = 10
Vectors = Float[Array, "way slot dim"]


def draw_task(split: Split, spec: EpisodeSpec, seed: int) -> Episode:
    """The first test episode of this seed: no picture is of a chosen task."""
    episodes = draw_episodes(index_classes(split.labels, split.groups), spec, 1, seed)
    return jax.tree.map(lambda part: np.asarray(part)[0], episodes)


class Illustration:
    """One method of a finished workdir, on one episode. All features are the learner's inputs."""

    def __init__(
        self, folder: Workdir, method: str, split: Split, episode: Episode, seed: int
    ) -> None:
        trained = load_model(folder.path)
        self.config, self.method, self.episode = trained.config, method, episode
        self.model, self.key = build.model(self.config, method), jax.random.key(seed)
        self.encoder = build.encoder(self.config)
        weights = folder.load_weights(method)[0]
        self.params, self.whitening = weights.get("params", {}), weights.get("whitening", {})
        self.encoder_weights = folder.load_weights(trained.encoder_stage(method))[0]
        embedder = trained.embedder(method)
        rows = np.concatenate([episode.support, episode.query, episode.unlabelled])
        if split.read:
            examples = np.stack([embedder.prepare(split.read(int(row))) for row in rows])
        else:
            examples = load_examples(self.config, split)[rows]
        features = np.asarray(jax.jit(whiten)(self.whitening, embedder.encode(examples)))
        sections = np.cumsum([len(episode.support), len(episode.query)])
        self.support_examples, self.query_examples, _ = np.split(examples, sections)
        self.support, self.queries, self.unlabelled = np.split(features, sections)
        self.way = int(episode.support_labels.max()) + 1

    def _task(self, support: Any, unlabelled: Any = None) -> Task:
        shot = len(support) // self.way
        return make_task(support, self.episode.support_labels, self.way, unlabelled, shot=shot)

    def _vectors(self, support: Array, *_: Any) -> Vectors:
        return self.model.head.learn(self.params, "prototypes", self._task(support)).vectors

    def _logits(self, queries: Array, vectors: Vectors) -> Array:
        prototypes = Prototypes(vectors, jnp.ones(vectors.shape[:2], bool))
        return self.model.head.learn(self.params, "logits", prototypes, queries)

    def _encode(self, params: Any, examples: Array) -> Array:
        weights = self.encoder_weights | {"params": {"encoder": params}}
        return whiten(self.whitening, self.encoder.encode(weights, examples))

    @functools.cached_property
    def vanilla(self) -> np.ndarray:
        """v."""
        return np.asarray(jax.jit(self._vectors)(self.support))

    @functools.cached_property
    def overfitted(self) -> np.ndarray:
        """z*, by the inner loop that the method was trained with. It reads the queries' labels."""
        tuned, options = self.params.get("encoder"), self.model.overfit
        return np.asarray(
            overfit_prototypes(
                self._encode if tuned else None,
                tuned,
                jnp.asarray(self.support_examples if tuned else self.support)[None],
                self.episode.support_labels[None],
                jnp.asarray(
                    self.query_examples if tuned and options["reencode_queries"] else self.queries
                )[None],
                self.episode.query_labels[None],
                way=self.way,
                summarise=self._vectors,
                logits=self._logits,
                **options,
            )
        )[0]

    def _generate(self, changes: dict[str, Any], function: str) -> np.ndarray:
        head: Head = build.model(from_flat(flatten(self.config) | changes), self.method).head
        assert head.generator is not None
        apply = functools.partial(head.generator.apply, method=function)
        return np.asarray(
            jax.jit(apply)({"params": self.params["generator"]}, self.key, self.vanilla)
        )

    def generated(self) -> np.ndarray:
        """The mean of the generator's samples, under the config's sampler."""
        return self._generate({}, "sample").mean(0)

    def path(self) -> tuple[np.ndarray, Float[np.ndarray, "step way slot dim"]]:
        """The times T … 0, and the prototypes at each on the sampler's way from noise."""
        last = self.config.generator.timesteps
        steps = min(PATH_STEPS, last)
        times = np.linspace(last, 0, steps + 1).round().astype(int)
        return times, self._generate({"sampler.steps": steps}, "path")

    def accuracies(self, sets: Float[np.ndarray, "set way slot dim"]) -> np.ndarray:
        """The accuracy on the task's queries under each set of prototypes."""

        def score(vectors: Vectors) -> Array:
            return accuracy(
                self._logits(jnp.asarray(self.queries), vectors), self.episode.query_labels
            )

        return np.asarray(jax.jit(jax.vmap(score))(sets))

    def clusters(self) -> tuple[np.ndarray, np.ndarray]:
        """The means of the learner's clusters, and their classes; −1 for none."""
        learn = functools.partial(self.model.head.learn, self.params, "clusters")
        found = jax.device_get(jax.jit(learn)(self._task(self.support, self.unlabelled)))
        return found.means[found.mask], found.labels[found.mask]

    def grad_cam(
        self, sets: Float[np.ndarray, "set way slot dim"], queries: np.ndarray
    ) -> Float[np.ndarray, "query set height width"]:
        """Evidence for each of these queries' own class, under each set of prototypes."""

        def evidence(example: Array, label: Array, vectors: Vectors) -> Array:
            def logit() -> Array:
                features = self._encode(self.encoder_weights["params"]["encoder"], example[None])
                return self._logits(features, vectors)[0, label]

            return grad_cam(logit)[0]

        over_both = jax.vmap(jax.vmap(evidence, (None, None, 0)), (0, 0, None))
        labels = self.episode.query_labels[queries]
        return np.asarray(jax.jit(over_both)(self.query_examples[queries], labels, sets))


def grad_cam(score: Callable[[], Array]) -> Float[Array, "example height width"]:
    """Grad-CAM (Selvaraju et al., 2017) of a score that calls an encoder with a `read_out`.

    It is the positive part of Σ_channel gradient × activation, on the last feature map. Under
    average pooling the gradient is the same at every position, which gives Grad-CAM's own formula.
    """
    shapes: list[tuple[int, ...]] = []

    def gated(gates: Array | None) -> Array:
        def intercept(call: Any, arguments: Any, options: Any, context: Any) -> Any:
            if context.method_name != "read_out":
                return call(*arguments, **options)
            (*earlier, last), *others = arguments
            shapes.append(last.shape[:-1])
            last *= gates[..., None] if gates is not None and gates.shape == shapes[-1] else 1
            return call([*earlier, last], *others, **options)

        with nn.intercept_methods(intercept):
            return score()

    jax.eval_shape(lambda: gated(None))
    # The derivative by a factor on a position's activations is that sum over its channels.
    return nn.relu(jax.grad(gated)(jnp.ones(shapes[-1])))


def picture_spec(spec: EpisodeSpec, split: Split) -> EpisodeSpec:
    """The ProtoDiff paper's 3-way 5-shot task, or as near to it as the split allows."""
    way = min(3, spec.way)
    if spec.grouped or spec.unlabelled:
        return dataclasses.replace(spec, way=way)
    smallest = int(np.bincount(split.labels).min())
    shot = max(min(5, smallest // 2), 1)
    return EpisodeSpec(way, shot, min(30, smallest - shot))
