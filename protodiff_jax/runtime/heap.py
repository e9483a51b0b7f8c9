"""Tunes glibc's allocator for XLA on a CPU. Under any other C library this does nothing."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_PLUG_BYTES = 4096
# Only a backstop, of 8 GB: compiling a ResNet-12's inner loop leaves 1 GB of holes.
_MOST_PLUGS = 2**21
# So many plugs side by side have come from a large free block, so no small ones are left.
_PLUGS_IN_A_ROW = 256
_tuned = False


def keep_freed_memory() -> None:
    """Stops glibc from unmapping XLA's scratch memory after each step, and faulting it in again.

    With an accelerator that would only keep the host's memory, and make its threads share a lock.
    """
    global _tuned
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_TRIM_THRESHOLD, -1), (_MMAP_MAX, 0), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
        _tuned = True


@contextlib.contextmanager
def holes_plugged() -> Iterator[None]:
    """Occupies the holes that compilation has left in the heap.

    After `keep_freed_memory` all threads share one heap and its lock. XLA allocates thousands of
    times in a step, and each search through the holes would keep the other threads waiting.
    """
    if not _tuned:
        yield
        return
    library = ctypes.CDLL(None)
    library.malloc.restype, library.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    plugs, in_a_row = [0], 0
    try:
        while in_a_row < _PLUGS_IN_A_ROW and len(plugs) < _MOST_PLUGS:
            plugs.append(library.malloc(_PLUG_BYTES) or 0)
            in_a_row = in_a_row + 1 if 0 < plugs[-1] - plugs[-2] < _PLUG_BYTES + 64 else 0
        yield
    finally:
        for plug in plugs:
            library.free(plug)
