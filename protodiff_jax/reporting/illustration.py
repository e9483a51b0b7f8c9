"""What a trained method does on a task: its prototypes, its clusters, and where it looks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, PRNGKeyArray

from protodiff_jax.data.dataset import Split
from protodiff_jax.diffusion import average_probabilities
from protodiff_jax.episodes import Episode, EpisodeSpec, Task, index_classes, make_task
from protodiff_jax.evaluation.scores import draw_episodes
from protodiff_jax.imp.algorithm import Clusters
from protodiff_jax.models.build import make_plan
from protodiff_jax.models.features import load_examples
from protodiff_jax.models.trained import load_model
from protodiff_jax.prototypes import accuracy, inverse_lengths
from protodiff_jax.training.losses import overfitted_prototypes
from protodiff_jax.whitening import Whitening, whiten
from protodiff_jax.workdir.folder import Workdir

PATH_STEPS = 10
# `Illustration.many_tasks` draws so many tasks, from at most so many classes and examples of each.
_TASKS, _CLASSES, _EXAMPLES = 300, 20, 30
_COARSE_SIZE = 64  # Images of this side or less leave four blocks a map of 4 × 4 at most.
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
        self.plan, self.method, self.split = trained.plan, method, split
        self.episode, self.seed, self.key = episode, seed, jax.random.key(seed)
        self.model, self.encoder = self.plan.models[method], self.plan.encoder
        self.weights: dict[str, Any] = {"params": {}} | folder.load_weights(method)[0]
        self.params, self.whitening = self.weights["params"], self.weights.get("whitening", {})
        self.encoder_weights = folder.load_weights(trained.encoder_stage(method))[0]
        self._embedder = trained.embedder(method)
        examples, features = self._read(
            np.concatenate([episode.support, episode.query, episode.unlabelled])
        )
        sections = np.cumsum([len(episode.support), len(episode.query)])
        self.support_examples, self.query_examples, _ = np.split(examples, sections)
        self.support, self.queries, self.unlabelled = np.split(features, sections)
        self.way = int(episode.support_labels.max()) + 1
        self.shot = len(episode.support_labels) // self.way

    def _read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These rows of the split, as the encoder's inputs and as features."""
        if read := self.split.read:
            examples = np.stack([self._embedder.prepare(read(int(row))) for row in rows])
        else:
            examples = load_examples(self.plan, self.split)[rows]
        features = jax.jit(whiten)(self.whitening, self._embedder.encode(examples))
        return examples, np.asarray(features)

    def _vectors(self, support: Array, labels: Array, way: int) -> Vectors:
        task = make_task(support, labels, way, shot=len(support) // way)
        return self.model.head.bound(self.params).prototypes(task).vectors

    def _logits(self, queries: Array, vectors: Vectors) -> Array:
        return self.model.head.logits(self.params, queries, vectors)

    @functools.cached_property
    def vanilla(self) -> np.ndarray:
        """v."""
        vectors = jax.jit(self._vectors, static_argnums=2)
        return np.asarray(vectors(self.support, self.episode.support_labels, self.way))

    @functools.cached_property
    def overfitted(self) -> np.ndarray:
        """z*, by the inner loop that the method was trained with. It reads the queries' labels."""
        examples = jnp.concatenate([self.support_examples, self.query_examples])
        features = jnp.concatenate([self.support, self.queries])
        labels = self.episode.support_labels[None], self.episode.query_labels[None]
        inputs = self.model.encoder.inputs(examples)
        found = overfitted_prototypes(
            self.model, self.weights, inputs[None], features[None], *labels, self.way
        )
        return np.asarray(found[0])

    @property
    def times(self) -> np.ndarray:
        """The diffusion times T … 0 of a path."""
        last = self.plan.settings["generator.timesteps"]
        return np.linspace(last, 0, min(PATH_STEPS, last) + 1).round().astype(int)

    def _samples(self, key: PRNGKeyArray, vanilla: Vectors, shot: int) -> Array:
        return self.model.head.generate(self.weights, key, vanilla, shot)

    def _path(self, key: PRNGKeyArray, vanilla: Vectors, shot: int) -> Array:
        plan = make_plan(self.plan.settings | {"sampler.steps": len(self.times) - 1})
        head: Any = plan.models[self.method].head
        return head.generate(self.weights, key, vanilla, shot, type(head.generator).path)

    def generated(self) -> np.ndarray:
        """The mean of the generator's samples, under the config's sampler."""
        return np.asarray(jax.jit(self._samples)(self.key, self.vanilla, self.shot)).mean(0)

    def path(self) -> Float[np.ndarray, "step way slot dim"]:
        """The prototypes at each of the `times`, on one sample's way from noise."""
        return np.asarray(jax.jit(self._path)(self.key, self.vanilla, self.shot))

    def many_tasks(self) -> tuple[EpisodeSpec, Float[np.ndarray, "task set"]]:
        """Accuracies under v, under the config's sampler, and at each of the `times` of a path.

        The tasks have the run's way and shot. They share a few examples, which are cheap to encode.
        """
        labels, wanted = self.split.labels, self.plan.test_spec
        classes = np.random.default_rng(self.seed).permutation(labels.max() + 1)
        classes = classes[: max(_CLASSES, wanted.way)]
        size = int(min(max(_EXAMPLES, wanted.shot + wanted.query), np.bincount(labels).min()))
        _, features = self._read((np.searchsorted(labels, classes)[:, None] + range(size)).ravel())
        shot = min(wanted.shot, size - 1)
        spec = EpisodeSpec(min(wanted.way, len(classes)), shot, min(wanted.query, size - shot))
        index = index_classes(np.repeat(np.arange(len(classes)), size))

        def score(pool: Array, task: tuple[PRNGKeyArray, Episode]) -> Array:
            key, episode = task
            vanilla = self._vectors(pool[episode.support], episode.support_labels, spec.way)

            def under(samples: Array) -> Array:
                logits = jax.vmap(self._logits, (None, 0))(pool[episode.query], samples)
                return accuracy(average_probabilities(logits), episode.query_labels)

            ends = [under(vanilla[None]), under(self._samples(key, vanilla, shot))]
            steps = jax.vmap(under)(self._path(key, vanilla, shot)[:, None])
            return jnp.append(jnp.stack(ends), steps)

        @jax.jit
        def score_all(pool: Array, episodes: Episode) -> Array:
            tasks = (jax.random.split(self.key, _TASKS), episodes)
            return jax.lax.map(functools.partial(score, pool), tasks, batch_size=10)

        return spec, np.asarray(score_all(features, draw_episodes(index, spec, _TASKS, self.seed)))

    def clusters(self) -> tuple[np.ndarray, np.ndarray]:
        """The means of the learner's clusters, and their classes; −1 for none."""

        def clusters(task: Task) -> Clusters:
            return self.model.head.bound(self.params).clusters(task)

        labels, shot = self.episode.support_labels, len(self.support) // self.way
        task = make_task(self.support, labels, self.way, self.unlabelled, shot=shot)
        found = jax.device_get(jax.jit(clusters)(task))
        return found.means[found.mask], found.labels[found.mask]

    def logits(self, sets: Float[np.ndarray, "set way slot dim"]) -> np.ndarray:
        """The queries' logits under each set of prototypes."""
        return np.asarray(jax.jit(jax.vmap(self._logits, (None, 0)))(self.queries, sets))

    @property
    def cam_zoom(self) -> int:
        """Grad-CAM enlarges small queries, if the encoder averages and so takes any size."""
        averages = not getattr(self.encoder.network, "flatten", True)
        return 2 if averages and self.plan.data.image_size <= _COARSE_SIZE else 1

    def grad_cam(
        self, sets: Float[np.ndarray, "set way slot dim"], queries: np.ndarray
    ) -> Float[np.ndarray, "set query height width"]:
        """Each position's share of a query's margin: its own class's logit, less the mean logit."""
        encoder, examples = self.encoder, self.query_examples[queries]
        if self.cam_zoom > 1 and (read := self.split.read):
            encoder = encoder.at_size(self.cam_zoom * self.plan.data.image_size)
            sizes = {
                key: self.cam_zoom * getattr(self.plan.data, key)
                for key in ("store_size", "resize")
            }
            pixels = dataclasses.replace(self.plan.data, **sizes).pixels
            examples = np.stack([pixels.prepare(read(int(self.episode.query[n]))) for n in queries])

        def evidence(example: Array, label: Array, vectors: Vectors) -> Array:
            def encode() -> Array:
                return encoder.encode(self.encoder_weights, example[None])[0]

            def margin(features: Array) -> Array:
                logits = self._logits(features[None], vectors)[0]
                return logits[label] - logits.mean()

            features = whiten(self.whitening, encode())
            value, gradient = jax.value_and_grad(margin)(features)
            # A cosine's gradient is at right angles to the features, so that its map would count
            # the object's own activations against it. This restores the part along them.
            weights = gradient + (value - gradient @ features) * features / (features @ features)
            return grad_cam(lambda: weights @ _whiten_at_fixed_length(self.whitening, encode()))[0]

        over_both = jax.vmap(jax.vmap(evidence, (0, 0, None)), (None, None, 0))
        labels = self.episode.query_labels[queries]
        return np.asarray(jax.jit(over_both)(examples, labels, sets))


def _whiten_at_fixed_length(whitening: Whitening, features: Array) -> Array:
    """`whiten`, with no gradient through the lengths that it divides by."""

    def unit(vector: Array) -> Array:
        return vector * jax.lax.stop_gradient(inverse_lengths(vector))

    if "matrix" in whitening:
        return unit((unit(features) - whitening["centre"]) @ whitening["matrix"])
    return unit(features - whitening["centre"]) if whitening else features


def grad_cam(score: Callable[[], Array]) -> Float[Array, "example height width"]:
    """Grad-CAM (Selvaraju et al., 2017) of a score that calls an encoder with a `read_out`.

    It is Σ_channel gradient × activation on the last feature map, with its sign. Under average
    pooling the gradient is the same at every position, which gives Grad-CAM's own formula. What
    that leaves of the score, such as a bias, is spread evenly: the map adds up to the score.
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
    value, heat = jax.value_and_grad(gated)(jnp.ones(shapes[-1]))
    return heat + (value - heat.sum()) / heat.size


def picture_spec(spec: EpisodeSpec, split: Split) -> EpisodeSpec:
    """The run's task with three classes, as the ProtoDiff paper draws, and up to 30 queries."""
    spec = dataclasses.replace(spec, way=min(3, spec.way))
    if spec.grouped or spec.unlabelled:
        return spec
    smallest = int(np.bincount(split.labels).min())
    shot = max(min(spec.shot, smallest - 1), 1)
    return EpisodeSpec(spec.way, shot, max(min(30, smallest - shot), 1))
