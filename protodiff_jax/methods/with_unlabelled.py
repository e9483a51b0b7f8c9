"""Methods that also learn from unlabelled examples: a separate pool, or the queries themselves.

The rivals' settings are those that `benchmarks/joint_tune.py` finds best on validation classes,
on average over encoders, shots and kinds of pool.
"""

import functools

from jaxtyping import Array, PRNGKeyArray

from protodiff_jax.episodes import Task
from protodiff_jax.methods import alpha_tim, bd_cspn, imp, joint, pt_map, soft_kmeans
from protodiff_jax.methods.base import Fitted, Method
from protodiff_jax.methods.joint_weights import read_weights
from protodiff_jax.methods.support_only import BASELINE

RIVALS = {
    "soft_kmeans": soft_kmeans,
    "bd_cspn": bd_cspn,
    "alpha_tim": alpha_tim,
    "pt_map": pt_map,
    "imp": imp,
}
# Each method's network in the shipped weights, and its sampler.
NETWORKS = {
    "protodiff": ("denoiser", joint.Settings()),
    "protodiff_regressor": ("regressor", joint.Settings(samples=0)),
}


def _shipped(name: str, network: str, settings: joint.Settings) -> Method:
    """A method whose weights are read when it is first used."""

    def fit(key: PRNGKeyArray, task: Task) -> Fitted:
        return joint.fit(read_weights()[network], settings, key, task)

    def score(fitted: Fitted, queries: Array) -> Array:
        return joint.score(read_weights()[network], fitted, queries)

    return Method(name, fit, score, "optional", baseline="soft_kmeans")


METHODS: tuple[Method, ...] = (
    *(
        Method(
            name, functools.partial(rival.fit, rival.Settings()), rival.score, "required", BASELINE
        )
        for name, rival in RIVALS.items()
    ),
    *(_shipped(name, *network) for name, network in NETWORKS.items()),
)
