"""The two stages, made from a plan and data for the outer loop to run."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, PRNGKeyArray

from protodiff_jax.episodes import Episode, index_classes, make_task
from protodiff_jax.evaluation.scores import draw_episodes, score_episodes
from protodiff_jax.methods.base import Method
from protodiff_jax.models.examples import Pool
from protodiff_jax.models.features import pool_features
from protodiff_jax.models.model import Weights
from protodiff_jax.models.optimization import Optimization
from protodiff_jax.models.plan import Plan
from protodiff_jax.models.trained import cosine_method
from protodiff_jax.training.batches import episode_batches, example_batches
from protodiff_jax.training.loading import Loader
from protodiff_jax.training.loop import Stage
from protodiff_jax.training.losses import ClassifierHead, classifier_loss, episodic_loss
from protodiff_jax.training.step import Loss, Tree, init_state, make_train_step
from protodiff_jax.workdir.folder import STAGE_ONE


@dataclass(frozen=True, eq=False)
class Validation:
    """Fixed episodes of the validation classes."""

    plan: Plan
    pool: Pool

    @functools.cached_property
    def _episodes(self) -> Episode:
        plan, index = self.plan, index_classes(self.pool.split.labels, self.pool.split.groups)
        count = 2 * plan.evaluation.validation_episodes
        return draw_episodes(index, plan.test_spec, count, plan.seed)

    def _half(self, fresh: bool) -> Episode:
        count = self.plan.evaluation.validation_episodes
        half = slice(count, None) if fresh else slice(count)
        return jax.tree.map(lambda array: np.asarray(array)[half], self._episodes)

    def scores(self, method: Method, features: np.ndarray, fresh: bool = False) -> np.ndarray:
        """The accuracy on each episode that chooses weights, or on as many `fresh` ones."""
        episodes = self._half(fresh)
        return score_episodes(method, features, episodes, self.plan.test_spec, seed=self.plan.seed)

    def fresh_classes(self) -> np.ndarray:
        """The class of each labelled example, in each fresh episode."""
        return self.pool.split.labels[self._half(fresh=True).support]

    def accuracy(self, method: Method, features: np.ndarray) -> float:
        """The mean over the episodes that choose weights, given the features of the pool."""
        return float(self.scores(method, features).mean())


def _keys(plan: Plan, stage: int) -> PRNGKeyArray:
    """For the encoder, the head and the batches. Methods share them, and so see the same tasks."""
    return jax.random.split(jax.random.fold_in(jax.random.key(plan.seed), 100 + stage), 3)


def _stage(
    name: str,
    settings: Optimization,
    start: Partial,
    losses: Mapping[int, Loss],
    loader: Loader,
    batch: Callable[[int], Any],
    validate: Callable[[Weights], float],
    **options: Any,
) -> Stage:
    """`start` gives the first weights. Its arrays are arguments, so seeds share a compilation."""
    optimizer = settings.transformation()
    phases = {
        first: make_train_step(loss, optimizer, average=settings.average, devices=loader.devices)
        for first, loss in losses.items()
    }

    @jax.jit
    def first_state(start: Partial) -> Any:
        params, statistics = start()
        return init_state(params, optimizer, statistics)

    steps, every, state = settings.steps, settings.validate_every, first_state(start)
    return Stage(name, steps, every, state, phases, batch, validate, loader.local, **options)


def stage_one(plan: Plan, train: Pool, validation: Validation, batch: int) -> Stage:
    """A classifier of all the training classes, validated as Classifier-Baseline."""
    settings, (encoder_key, head_key, batch_key) = plan.pretrain, _keys(plan, 1)
    encoder = plan.encoder.at_size(settings.crop_size)
    example: Any = np.asarray(train.values[:1])

    def first_features(key: PRNGKeyArray) -> Array:
        return encoder.apply(*encoder.init(key, example), encoder.inputs(example))

    width = jax.eval_shape(first_features, encoder_key).shape[1]
    classes, slots = len(train.split.classes), encoder.slots
    head = ClassifierHead(classes, slots, width // slots, settings.cosine_scale)

    def start(encoder_key: PRNGKeyArray, head_key: PRNGKeyArray) -> tuple[Tree, Tree]:
        params, statistics = encoder.init(encoder_key, example)
        classifier = head.init(head_key, jnp.ones((1, width)))["params"]
        return {"encoder": params, "classifier": classifier}, statistics

    def validate(weights: Weights) -> float:
        features = pool_features(plan, weights, validation.pool, label="")
        return validation.accuracy(cosine_method(plan, STAGE_ONE, {}), features)

    loader, rows = Loader(train.values, batch), example_batches(batch_key, train.split, batch)

    def load(step: int) -> Any:
        return loader.load(rows(step))

    trained = encoder.unpooled() if settings.dense else encoder
    losses = {0: classifier_loss(trained, head)}
    if size := settings.final_crop_size:
        losses[settings.cooldown_start] = classifier_loss(trained.at_size(size), head)
    first = Partial(start, encoder_key, head_key)
    return _stage(STAGE_ONE, settings, first, losses, loader, load, validate)


def stage_two(
    plan: Plan, method: str, origin: Weights, train: Pool, validation: Validation, tasks: int
) -> Stage:
    """Episodic training of one method, from an earlier stage's weights or, given `{}`, anew."""
    settings, (encoder_key, head_key, batch_key) = plan.episodic_for(method), _keys(plan, 2)
    model, spec = plan.models[method], plan.train_spec
    encoder, head = model.encoder, model.head
    constants = {"whitening": origin.get("whitening", {}) if settings.whiten else {}}
    if head.memory and "class_means" in origin:
        constants["memory"] = origin["class_means"][
            "whitened" if constants["whitening"] else "plain"
        ]
    labels: Array = jnp.arange(spec.way)
    examples: Any = np.asarray(train.values[: spec.way])

    def start(encoder_key: PRNGKeyArray, head_key: PRNGKeyArray, origin: Weights) -> Any:
        params, statistics = encoder.init(encoder_key, examples)
        earlier = origin.get("params", {})
        if origin and params:
            params, statistics = earlier["encoder"], origin.get("statistics", {})
        features = encoder.apply(params, statistics, encoder.inputs(examples))
        fresh = head.init(head_key, make_task(features, labels, spec.way), constants)
        learner = earlier.get("learner", fresh["learner"])
        return fresh | {"encoder": params, "learner": learner}, statistics

    def validate(weights: Weights) -> float:
        features = validation.pool.values
        if encoder.learns:
            features = pool_features(plan, weights, validation.pool, label="")
        return validation.accuracy(head.method(method, weights | constants), features)

    freeze = settings.freeze_statistics and bool(origin)
    small = dataclasses.replace(model, encoder=encoder.at_size(settings.crop_size))
    loss = episodic_loss(small, spec, constants, augment=settings.augment, freeze_statistics=freeze)
    unlabelled = head.learner.unlabelled != "ignored" and not head.learner.trained_as
    loader = Loader(train.values, tasks)
    rows = episode_batches(batch_key, train.split, spec, tasks, unlabelled)

    def load(step: int) -> Any:
        episodes, key = rows(step)
        if model.transform is None:
            return loader.load(episodes)
        # A transform mixes tasks, so every host needs the examples of them all.
        inputs, key = train.values[episodes.inputs], jax.random.wrap_key_data(key)
        mixed = model.transform(key, inputs, *episodes[1:3], way=spec.way)
        return loader.share(episodes._replace(inputs=mixed))

    first = Partial(start, encoder_key, head_key, origin)
    options = {"keep_start": settings.keep_start, "constants": constants}
    return _stage(method, settings, first, {0: loss}, loader, load, validate, **options)
