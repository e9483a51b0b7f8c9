"""Spreads work that needs no communication over hosts and their devices."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array
from tqdm import tqdm

from protodiff_jax import hosts

DEVICE_AXIS = "device"
_CHUNKS_IN_FLIGHT = 3


def replicated(devices: Sequence[Any]) -> NamedSharding:
    """A whole copy on each device."""
    return NamedSharding(Mesh(devices, DEVICE_AXIS), PartitionSpec())


def by_rows(devices: Sequence[Any]) -> NamedSharding:
    """The first axis divided among the devices."""
    return NamedSharding(Mesh(devices, DEVICE_AXIS), PartitionSpec(DEVICE_AXIS))


def workers() -> list[Any]:
    """This host's devices that are worth using at once. CPU devices all share the same cores."""
    return jax.local_devices()[: 1 if jax.default_backend() == "cpu" else None]


def to_workers(tree: Any) -> Any:
    """Copies what every chunk of `map_rows` needs to the devices, once."""
    return jax.device_put(tree, replicated(workers()))


def map_rows(function: Callable[[Any], Array], rows: Any, size: int, label: str) -> np.ndarray:
    """A row-by-row function of arrays of one length, in chunks of `size` rows a device.

    The hosts take the chunks in turn and read only their own, and each gets the whole result.
    The last chunk is padded, so that `function` is compiled once.
    """
    count, devices = len(jax.tree.leaves(rows)[0]), workers()
    size *= len(devices)
    starts = range(hosts.index() * size, count + hosts.index() * size, hosts.count() * size)
    running: collections.deque[Array] = collections.deque()
    done = []
    for start in tqdm(starts, label, leave=False, delay=5):
        chosen = np.minimum(np.arange(start, start + size), count - 1)
        chunk = jax.tree.map(lambda array, chosen=chosen: array[chosen], rows)
        running.append(function(jax.device_put(chunk, by_rows(devices))))
        if len(running) == _CHUNKS_IN_FLIGHT:
            done.append(np.asarray(running.popleft()))
    chunks = hosts.gather(np.stack([*done, *map(np.asarray, running)])).swapaxes(0, 1)
    return chunks.reshape(-1, *chunks.shape[3:])[:count]
