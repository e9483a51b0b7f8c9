"""Centring and whitening of features by the statistics of the training classes."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from protodiff_jax.prototypes import class_means, unit

Whitening = dict[str, Array]


def centring(features: Float[Array, "example dim"]) -> Whitening:
    """SimpleShot's transform (Wang et al., 2019): subtract the mean feature."""
    return {"centre": features.mean(0)}


def fit_whitenings(
    features: Float[Array, "example dim"],
    labels: Int[Array, " example"],
    shrinkages: tuple[float, ...] = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0),
) -> list[Whitening]:
    """Candidates to choose from on validation classes: x ↦ (x/‖x‖ − μ) (Σ + s·σ̄²·I)^(−1/2).

    Σ is the total or the within-class covariance, σ̄² its mean eigenvalue and s a shrinkage.
    """
    features = unit(features)
    mean = features.mean(0)
    candidates = []
    for origin in (mean, class_means(features, labels, int(labels.max()) + 1)[labels]):
        deviations = features - origin
        variances, axes = jnp.linalg.eigh(deviations.T @ deviations / len(features))
        relative = jnp.maximum(variances, 0) / (variances.mean() + 1e-12)
        for shrinkage in shrinkages:
            matrix = axes * jnp.sqrt((1 + shrinkage) / (relative + shrinkage)) @ axes.T
            candidates.append({"centre": mean, "matrix": matrix})
    return candidates


def whiten(whitening: Whitening, features: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    """Applies a transform from this module, and scales to unit length. `{}` changes nothing."""
    if not whitening:
        return features
    if "matrix" not in whitening:
        return unit(features - whitening["centre"])
    return unit((unit(features) - whitening["centre"]) @ whitening["matrix"])
