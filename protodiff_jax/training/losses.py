"""The losses of the two stages, in the form that `make_train_step` takes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float, Int, PRNGKeyArray

from protodiff_jax.episodes import EpisodeSpec, Task, make_task
from protodiff_jax.learners.base import classification_loss
from protodiff_jax.models.model import TASK_ORDERS, Encoder, Head, Model, Weights, merge_tasks
from protodiff_jax.overfit import overfit_prototypes
from protodiff_jax.prototypes import Prototypes, accuracy, unit
from protodiff_jax.training.batches import Episodes, Examples
from protodiff_jax.training.step import Loss, Metrics, Tree
from protodiff_jax.whitening import whiten


class ClassifierHead(nn.Module):
    """Stage 1's head: linear, or `cosine_scale` times a cosine. Each slot has its own.

    Where an example has features for several positions, each position is a row of the result.
    """

    classes: int
    slots: int
    dim: int
    cosine_scale: float

    @nn.compact
    def __call__(self, features: Array) -> Float[Array, "row slot classes"]:
        dim = self.dim
        features = features.reshape(-1, self.slots, dim)
        start = nn.initializers.normal(dim**-0.5)
        weights = self.param("weights", start, (self.slots, self.classes, dim))
        if self.cosine_scale:
            return self.cosine_scale * jnp.einsum("esd,scd->esc", unit(features), unit(weights))
        bias = self.param("bias", nn.initializers.zeros, (self.slots, self.classes))
        return jnp.einsum("esd,scd->esc", features, weights) + bias


def classifier_loss(encoder: Encoder, head: ClassifierHead) -> Loss:
    """Stage 1: cross-entropy over all the training classes."""

    def loss(params: Tree, statistics: Tree, batch: Examples) -> tuple[Array, tuple[Tree, Metrics]]:
        keys = jax.random.wrap_key_data(batch.keys)
        inputs = encoder.inputs(batch.inputs, keys)
        features, statistics = encoder.train(keys[0], params["encoder"], statistics, inputs)
        scores: Any = head.apply({"params": params["classifier"]}, features)
        logits = merge_tasks(scores)
        labels = batch.labels.repeat(len(logits) // len(features))
        value, metrics = classification_loss(logits, labels)
        return value, (statistics, metrics)

    return loss


def episodic_loss(
    model: Model, spec: EpisodeSpec, constants: Weights, *, augment: bool, freeze_statistics: bool
) -> Loss:
    """Stage 2: the mean loss of a batch of tasks. `constants` are the weights that stay fixed."""
    encoder, head = model.encoder, model.head
    sections = np.cumsum([spec.way * spec.shot, spec.way * spec.query])

    def task_loss(
        weights: Weights, key: PRNGKeyArray, episode: Episodes, features: Array, overfitted: Any
    ) -> tuple[Array, Metrics]:
        support, queries, unlabelled = jnp.split(features, sections)
        task = make_task(support, episode.support_labels, spec.way, unlabelled, shot=spec.shot)
        if head.generator:
            return generator_loss(head, weights, key, episode, task, queries, overfitted)
        return head.bound(weights["params"], key)(task, queries, episode.query_labels)

    def loss(params: Tree, statistics: Tree, batch: Episodes) -> tuple[Array, tuple[Tree, Metrics]]:
        tasks, examples = batch.inputs.shape[:2]
        keys = jax.vmap(lambda key: jax.random.split(key, 3))(jax.random.wrap_key_data(batch.keys))
        crop_keys = jax.vmap(lambda key: jax.random.split(key, examples))(keys[:, 0]).ravel()
        inputs = encoder.inputs(merge_tasks(batch.inputs), crop_keys if augment else None)
        measured: Tree = {}
        if freeze_statistics:
            features = encoder.apply(params["encoder"], statistics, inputs)
        else:
            features, measured = encoder.train(keys[0, 1], params["encoder"], statistics, inputs)
        # z* has the batch statistics that gave v, so that zero inner steps give z* = v.
        weights = constants | {"params": params, "statistics": measured or statistics}
        inputs = inputs.reshape(tasks, examples, *inputs.shape[1:])
        features = whiten(weights.get("whitening", {}), features).reshape(tasks, examples, -1)
        overfitted = None
        if head.generator:
            labels = batch.support_labels, batch.query_labels
            overfitted = overfitted_prototypes(model, weights, inputs, features, *labels, spec.way)
        over_tasks = jax.vmap(functools.partial(task_loss, weights))
        outcomes = over_tasks(keys[:, 2], batch, features, overfitted)
        value, metrics = jax.tree.map(jnp.mean, outcomes)
        return value, (measured, metrics)

    return loss


def overfitted_prototypes(
    model: Model,
    weights: Weights,
    inputs: Float[Array, "task example ..."],
    features: Float[Array, "task example dim"],
    support_labels: Int[Array, "task support"],
    query_labels: Int[Array, "task query"],
    way: int,
) -> Float[Array, "task way slot dim"]:
    """z* for a batch of tasks, whose examples are the support and then the queries."""
    settings, weights = model.overfitting, jax.lax.stop_gradient(weights)
    assert settings
    params, tuned = weights["params"], weights["params"].get("encoder")
    sections = np.cumsum([support_labels.shape[1], query_labels.shape[1]])
    support = jnp.split(inputs if tuned else features, sections, axis=1)[0]
    reencoded = tuned and settings.reencode_queries
    queries = jnp.split(inputs if reencoded else features, sections, axis=1)[1]

    def encode(tuned: Tree, inputs: Array) -> Array:
        features = model.encoder.apply(tuned, weights.get("statistics", {}), inputs)
        return whiten(weights.get("whitening", {}), features)

    def summarise(support: Array, labels: Array, way: int) -> Array:
        task = make_task(support, labels, way, shot=len(support) // way)
        return model.head.bound(params).prototypes(task).vectors

    return overfit_prototypes(
        encode if tuned else None,
        tuned,
        support,
        support_labels,
        queries,
        query_labels,
        way=way,
        steps=settings.steps,
        learning_rate=settings.learning_rate,
        optimizer=settings.optimizer,
        summarise=summarise,
        logits=functools.partial(model.head.logits, params),
        reencode_queries=settings.reencode_queries,
        vectorize=TASK_ORDERS[settings.tasks],
    )


def generator_loss(
    head: Head,
    weights: Weights,
    key: PRNGKeyArray,
    episode: Episodes,
    task: Task,
    queries: Float[Array, "query dim"],
    overfitted: Float[Array, "way slot dim"],
) -> tuple[Array, Metrics]:
    """Algorithm 1 for any learner and generator, with the memory and its blend."""
    assert head.generator
    params, labels, memory = weights["params"], episode.query_labels, head.recalling(weights)
    noise_key, blend_key, *dropouts = jax.random.split(key, 5)
    # z* was found without a learner's dropout, so the residual must be too.
    exact = head.bound(params).prototypes(task).vectors
    residual = overfitted - exact
    about_target = {
        "vanilla_accuracy": accuracy(head.logits(params, queries, exact), labels),
        "overfitted_accuracy": accuracy(head.logits(params, queries, overfitted), labels),
        "residual_size": jnp.linalg.norm(residual) / jnp.linalg.norm(exact),
    }

    # A blend's shifts depend on the labels, so an encoder that saw them would learn to leave the
    # classifying to them.
    encoder_loss = jnp.zeros(())
    if params["encoder"] and (head.detach or (memory and memory.blend)):
        encoder_loss, _ = head.bound(params, dropouts[0])(task, queries, labels)
        task, queries = jax.lax.stop_gradient((task, queries))
    if memory and memory.blend:
        classes = episode.support_classes.reshape(task.way, -1)[:, 0]
        shifts = memory.blend_shifts(blend_key, classes)
        task = task._replace(support=task.support + shifts[task.support_labels])
        queries += shifts[labels]
    if memory:
        memory = memory.without(episode.support_classes)

    vanilla, mask = head.bound(params, dropouts[0]).prototypes(task, train=True)
    generator = head.generator.bind({"params": params["generator"]}, rngs={"dropout": dropouts[1]})
    generated, error = generator(noise_key, vanilla, residual, memory)
    learner = head.bound(params, dropouts[2])
    query_loss, metrics = learner.loss(task, Prototypes(generated, mask), queries, labels)
    return query_loss + error + encoder_loss, metrics | about_target | {"generator_loss": error}
