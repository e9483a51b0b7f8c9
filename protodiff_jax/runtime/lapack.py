"""Keeps matrix factorisations from being batched on a CPU.

In JAX 0.10 a batched LAPACK call hands its matrices to the thread pool that it runs on, and waits.
If every thread makes such a call at once, as with a device for each core, none is left to work.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from protodiff_jax.runtime import backend


def one_at_a_time(function: Callable[..., Array]) -> Callable[..., Array]:
    """The same function of arrays, which on a CPU `vmap` turns into a loop."""
    looped = jax.custom_jvp(jax.custom_batching.sequential_vmap(function))
    # `sequential_vmap` has no reverse-mode derivative of its own.
    looped.defjvp(functools.partial(jax.jvp, function))

    @functools.wraps(function)
    def dispatch(*arrays: Array) -> Any:
        return (looped if backend.on_cpu() else function)(*arrays)

    return dispatch
