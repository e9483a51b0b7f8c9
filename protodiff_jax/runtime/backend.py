"""What kind of device JAX computes on. The rest of the package asks here, and not JAX."""

from pathlib import Path

import jax


def on_cpu() -> bool:
    """Whether there is no accelerator."""
    return jax.default_backend() == "cpu"


def has_fast_bfloat16() -> bool:
    """Whether this is a CPU with x86's instructions for it. Other CPUs are slower in that type."""
    about = Path("/proc/cpuinfo")
    return on_cpu() and about.is_file() and b"avx512_bf16" in about.read_bytes()


def images_at_once() -> int:
    """How many small images one device encodes in a batch."""
    return 32 if on_cpu() else 512


def free_memory() -> int | None:
    """The bytes that this host's fullest accelerator has free; None where it reports no limit."""
    reports = [] if on_cpu() else [device.memory_stats() or {} for device in jax.local_devices()]
    free = [each["bytes_limit"] - each["bytes_in_use"] for each in reports if "bytes_limit" in each]
    return min(free, default=None)
