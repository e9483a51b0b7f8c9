"""Sets a process up for the command line. The library never calls this."""

import os
from importlib.util import find_spec

from protodiff_jax.cache import cache_dir
from protodiff_jax.runtime import cores, heap

# One of these exists where there is a GPU: NVIDIA's, AMD's, or either under Windows's Linux.
_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def prepare(on_pod: bool) -> None:
    """Tunes the allocator, makes the CPU's devices and keeps compiled code between runs."""
    if not _expects_accelerator():
        heap.keep_freed_memory()
    if not on_pod:
        cores.make_devices()
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_dir("compiled")))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def _expects_accelerator() -> bool:
    """JAX cannot be asked: it would start its threads, and the allocator must be tuned first."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0] != "cpu"
    gpu = any(map(os.path.exists, _GPU_FILES)) and find_spec("jax_plugins")
    return bool(gpu or find_spec("libtpu"))
