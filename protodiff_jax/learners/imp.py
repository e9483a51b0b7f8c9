"""Infinite Mixture Prototypes (Allen, Shelhamer, Shin and Tenenbaum, 2019).

A cluster can start only at a class mean or at an example. So the table of clusters has one row for
each of those, and a mask says which rows are in use: every shape is static.
"""

from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from protodiff_jax.episodes import Task
from protodiff_jax.learners.base import (
    Labels,
    Learner,
    Logits,
    Metrics,
    Queries,
    classification_loss,
)
from protodiff_jax.learners.means import log_parameter
from protodiff_jax.prototypes import (
    IMPOSSIBLE,
    Prototypes,
    accuracy,
    by_class,
    class_means,
    slot_distances,
    squared_distances,
)

UNLABELLED = -1
LEAST_WEIGHT = 1e-3
Scalar = float | Array


class Clusters(NamedTuple):
    """Rows for the class means, then the support, then the unlabelled examples."""

    means: Float[Array, "cluster dim"]
    labels: Int[Array, " cluster"]
    mask: Bool[Array, " cluster"]

    def of_classes(self, task: Task) -> Prototypes:
        """The labelled clusters, in the slots of their classes."""
        labelled = self.mask & (self.labels != UNLABELLED)
        return by_class(self.means, self.labels, labelled, task.way, task.shot + 1)


def imp_threshold(means: Float[Array, "way dim"], sigma: Scalar, concentration: Scalar) -> Array:
    """λ = −2σ·log α + d·σ·log(1 + ρ/σ), where ρ is the class means' variance in each dimension."""
    spread = means.var(axis=0).mean()
    return sigma * (means.shape[1] * jnp.log1p(spread / sigma) - 2 * jnp.log(concentration))


def log_density(distances: Array, sigma: Scalar, dim: int) -> Array:
    """log N(x; μ, σI), from ‖x − μ‖². σ is a variance, as in the paper."""
    return -distances / (2 * sigma) - dim / 2 * jnp.log(2 * jnp.pi * sigma)


def imp_clusters(
    task: Task,
    threshold: Scalar,
    sigma_labelled: Scalar,
    sigma_unlabelled: Scalar,
    *,
    hard: bool = False,
) -> Clusters:
    """Creates clusters, assigns the examples to them, and recomputes their means.

    An example whose squared distance to every cluster that it may join exceeds `threshold` starts
    one. A labelled example may join only its class's clusters; an unlabelled one, any. Gradients
    reach the examples through the means, and not through the assignment. With `hard`, each example
    goes wholly to its likeliest cluster, which makes this a pass of DP-means.
    """
    examples = jnp.concatenate([task.support, task.unlabelled])
    present = jnp.concatenate([task.support_mask, task.unlabelled_mask])
    examples = jnp.where(present[:, None], examples, 0)
    example_labels = jnp.append(task.support_labels, jnp.full(len(task.unlabelled), UNLABELLED))
    means = class_means(task.support, task.support_labels, task.way, task.support_mask)
    labels = jnp.append(jnp.arange(task.way), example_labels)
    distances = squared_distances(examples, jnp.concatenate([means, examples]))
    allowed = (example_labels[:, None] == UNLABELLED) | (example_labels[:, None] == labels)

    def visit(used: Array, example: tuple[Array, Array, Array]) -> tuple[Array, None]:
        row, is_present, within_reach = example
        return used.at[row].set(is_present & ~(used & within_reach).any()), None

    rows = jnp.arange(len(labels))
    has_support = (present[:, None] & (example_labels[:, None] == rows)).any(0)
    visits = (rows[task.way :], present, allowed & (distances <= threshold))
    used, _ = jax.lax.scan(visit, has_support, visits)

    sigmas = jnp.where(labels == UNLABELLED, sigma_unlabelled, sigma_labelled)
    densities = log_density(distances, sigmas, examples.shape[1])
    scores = jax.lax.stop_gradient(jnp.where(allowed & used, densities, IMPOSSIBLE))
    weights = jax.nn.one_hot(scores.argmax(-1), len(labels)) if hard else jax.nn.softmax(scores)
    weights *= present[:, None]
    totals = weights.sum(0)
    centres = weights.T @ examples / jnp.maximum(totals, LEAST_WEIGHT)[:, None]
    return Clusters(centres, labels, totals >= LEAST_WEIGHT)


class IMP(Learner):
    """IMP with learnt variances, which both start at `sigma`.

    A negative `threshold` derives λ from the variances; `tied` makes them one parameter.
    """

    fixed_slots: ClassVar[bool] = False
    unlabelled: ClassVar[Literal["ignored", "optional"]] = "optional"
    sigma: float
    concentration: float
    tied: bool
    threshold: float

    def setup(self) -> None:
        self.sigma_labelled = log_parameter(self, "sigma_labelled", self.sigma)
        self.sigma_unlabelled = (
            self.sigma_labelled
            if self.tied
            else log_parameter(self, "sigma_unlabelled", self.sigma)
        )

    def task_threshold(self, task: Task) -> Array:
        """λ for this task."""
        if self.threshold >= 0:
            return jnp.asarray(self.threshold)
        both = (self.sigma_labelled + self.sigma_unlabelled) / 2
        sigma = jnp.where(task.unlabelled_mask.any(), both, self.sigma_labelled)
        means = class_means(task.support, task.support_labels, task.way, task.support_mask)
        return imp_threshold(means, sigma, self.concentration)

    def clusters(self, task: Task) -> Clusters:
        """The labelled and the unlabelled clusters."""
        threshold = self.task_threshold(task)
        return imp_clusters(task, threshold, self.sigma_labelled, self.sigma_unlabelled)

    def prototypes(self, task: Task, train: bool = False) -> Prototypes:
        return self.clusters(task).of_classes(task)

    def logits(self, prototypes: Prototypes, queries: Queries) -> Logits:
        nearest = slot_distances(queries, prototypes).min(-1)
        return log_density(nearest, self.sigma_labelled, queries.shape[1])

    def loss(
        self, task: Task, prototypes: Prototypes, queries: Queries, labels: Labels
    ) -> tuple[Array, Metrics]:
        """The best unlabelled cluster is one more wrong answer: σ_u's only gradient."""
        clusters = self.clusters(task)
        unlabelled = clusters.mask & (clusters.labels == UNLABELLED)
        distances = squared_distances(queries, clusters.means)
        densities = log_density(distances, self.sigma_unlabelled, queries.shape[1])
        wrong = jnp.where(unlabelled, densities, IMPOSSIBLE).max(-1, keepdims=True)
        logits = self.logits(prototypes, queries)
        loss, metrics = classification_loss(jnp.concatenate([logits, wrong], axis=1), labels)
        return loss, metrics | {
            "accuracy": accuracy(logits, labels),
            "clusters": clusters.mask.sum().astype(jnp.float32),
            "unlabelled_clusters": unlabelled.sum().astype(jnp.float32),
            "threshold": self.task_threshold(task),
            "sigma_labelled": self.sigma_labelled,
            "sigma_unlabelled": self.sigma_unlabelled,
        }
