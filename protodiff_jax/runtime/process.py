"""Sets a process up: for the command line, and for a pretrained encoder."""

import os
from importlib.util import find_spec

from protodiff_jax.cache import cache_dir
from protodiff_jax.runtime import cores, heap

# One of these exists where there is a GPU: NVIDIA's, AMD's, or either under Windows's Linux.
_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_WORTH_KEEPING_SECONDS = 0.05


def prepare(on_pod: bool, trains: bool) -> None:
    """Tunes the allocators, makes the CPU's devices and keeps compiled code between runs."""
    if not _expects_accelerator():
        heap.keep_freed_memory()
    if not trains:  # JAX would take three quarters of a GPU's memory at once.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not on_pod:
        cores.make_devices()
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_dir("compiled")))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", str(_WORTH_KEEPING_SECONDS))


def keep_compiled_code() -> None:
    """Has JAX keep compiled code in our cache, unless the program has given it a place."""
    import jax

    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTH_KEEPING_SECONDS)


def _expects_accelerator() -> bool:
    """JAX cannot be asked: it would start its threads, and the allocator must be tuned first."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms.split(",")[0] != "cpu"
    gpu = any(map(os.path.exists, _GPU_FILES)) and find_spec("jax_plugins")
    return bool(gpu or find_spec("libtpu"))
