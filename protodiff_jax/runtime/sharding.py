"""Spreads work that needs no communication over hosts and their devices."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from protodiff_jax.runtime import backend, cores, hosts

DEVICE_AXIS = "device"
_CHUNKS_IN_FLIGHT = 3
# Every shape is compiled, so a batch is not made smaller than this to spare padding.
_SMALLEST_BATCH = 32


def replicated(devices: Sequence[Any]) -> NamedSharding:
    """A whole copy on each device."""
    return NamedSharding(Mesh(devices, DEVICE_AXIS), PartitionSpec())


def by_rows(devices: Sequence[Any]) -> NamedSharding:
    """The first axis divided among the devices."""
    return NamedSharding(Mesh(devices, DEVICE_AXIS), PartitionSpec(DEVICE_AXIS))


def on_cores() -> bool:
    """Whether the devices are one CPU's cores. A run's batch sizes are not fitted to those."""
    return backend.on_cpu() and cores.are_devices()


def workers() -> list[Any]:
    """This host's devices that are worth using at once. Simulated ones are not."""
    simulated = backend.on_cpu() and not on_cores()
    return jax.local_devices()[: 1 if simulated else None]


def on_workers(
    function: Callable[..., Any], *static: Any, float32: bool = False
) -> Callable[[Any, Any], Any]:
    """Compiles `function(*static, shared, rows)`, for each worker to run on its own rows.

    The workers' results are joined along their first axis, and a next such function gives each
    its own again. `float32` says that the work is large products in that type.
    """
    return _on_devices(tuple(workers()), function, static, float32)


@functools.lru_cache(64)
def _on_devices(
    devices: tuple[Any, ...], function: Any, static: tuple[Any, ...], float32: bool
) -> Any:
    mesh, rows = Mesh(devices, DEVICE_AXIS), PartitionSpec(DEVICE_AXIS)
    specs: Any = {"in_specs": (PartitionSpec(), rows), "out_specs": rows}
    mapped = jax.shard_map(
        functools.partial(function, *static), mesh=mesh, check_vma=False, **specs
    )
    return jax.jit(mapped, compiler_options=_float32_options() if float32 else None)


@functools.cache
def _float32_options() -> dict[str, Any] | None:
    """On a CPU, XLA's older float32 routines are faster. Not every release knows the switch."""
    options: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": ""}
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        if backend.on_cpu() and jax.jit(lambda x: x).lower(0).compile(options):
            return options
    return None


def to_workers(tree: Any) -> Any:
    """Copies what every chunk of `map_rows` needs to the devices, once."""
    if on_cores():  # Cores share an array from NumPy, if it is aligned as JAX's own are.
        tree = jax.device_get(jax.device_put(tree))
    return jax.device_put(tree, replicated(workers()))


def map_rows(
    function: Callable[[Any], Any], rows: Any, size: int, label: str = "", alone: bool = False
) -> Any:
    """A row-by-row function from arrays of one length to arrays, in chunks of `size` a device.

    The hosts take the chunks in turn and read only their own, and each gets the whole result,
    unless this one works `alone`. The last chunk is padded, so that `function` is compiled once.
    With a `label` it shows its progress.
    """
    count, devices = len(jax.tree.leaves(rows)[0]), workers()
    host, host_count = (0, 1) if alone else (hosts.index(), hosts.count())
    size *= len(devices)
    starts: Any = range(host * size, count + host * size, host_count * size)
    running: collections.deque[Any] = collections.deque()
    done = []
    for start in tqdm(starts, label, leave=False, delay=5) if label else starts:
        chosen = np.minimum(np.arange(start, start + size), count - 1)
        chunk = jax.tree.map(lambda array, chosen=chosen: array[chosen], rows)
        running.append(function(jax.device_put(chunk, by_rows(devices))))
        if len(running) == _CHUNKS_IN_FLIGHT:
            done.append(jax.device_get(running.popleft()))

    def joined(*own: np.ndarray) -> np.ndarray:
        chunks = np.stack(own)[None] if alone else hosts.gather(np.stack(own))
        return chunks.swapaxes(0, 1).reshape(-1, *chunks.shape[3:])[:count]

    return jax.tree.map(joined, *done, *jax.device_get([*running]))


def encode_rows(
    forward: Callable[[Any, Any], Any],
    weights: Any,
    examples: np.ndarray,
    most: int,
    label: str = "",
    alone: bool = False,
) -> Any:
    """`map_rows` for an encoder, `forward(weights, batch)`, with up to `most` examples a device.

    Features are always computed here, at full precision. By default a GPU or a TPU would multiply
    float32 with fewer digits, and give other features than a CPU.
    """
    share = math.ceil(len(examples) / len(workers()))
    size = max(2 ** math.ceil(math.log2(share)), _SMALLEST_BATCH)
    if len(examples) == 1:  # A server's one image is not padded.
        size = 1
    with jax.default_matmul_precision("highest"):
        return map_rows(
            functools.partial(forward, weights), examples, min(size, most), label, alone
        )
