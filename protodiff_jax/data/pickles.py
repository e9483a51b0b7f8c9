"""Reading strangers' pickles: only arrays and plain containers can be built.

NumPy's own constructors are never exposed, since a crafted state can make them treat bytes as
pointers. Checked stand-ins answer to their names.
"""

import math
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from protodiff_jax.data.downloads import reading
from protodiff_jax.errors import UserError


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufSUO]\d{1,6}", code):
            raise pickle.UnpicklingError(f"arrays of type {code!r} are not supported")
        self.dtype = np.dtype("O" if code[0] == "O" else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        shape, kind, fortran, values = state[-4:]
        expected = math.prod(map(int, shape)) * (1 if kind.dtype.hasobject else kind.dtype.itemsize)
        if self.size or len(values) != expected:
            raise pickle.UnpicklingError("an array's shape does not fit its data")
        super().__setstate__((1, shape, kind.dtype, fortran, values))


def _latin1(text: str | bytes = "", encoding: str = "latin1") -> bytes:
    if encoding not in ("latin1", "latin-1") or not isinstance(text, str | bytes):
        raise pickle.UnpicklingError("bytes are not stored as latin1 text")
    return text.encode("latin1") if isinstance(text, str) else text


def _from_buffer(buffer: bytes, kind: _Dtype, shape: Any, order: Any, axes: Any = None) -> Any:
    values = np.frombuffer(bytes(memoryview(buffer)), kind.dtype)
    return values.reshape(shape).transpose(axes) if axes else values.reshape(shape, order=order)


_ADMITTED: dict[str, Callable[..., object]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": lambda: None,  # Named by every array, as an argument that we ignore.
    "numpy.multiarray._reconstruct": lambda *_: _Array(0, np.uint8),
    "numpy.multiarray.scalar": lambda kind, raw: np.frombuffer(_latin1(raw), kind.dtype).item(),
    "numpy.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _latin1,
    "builtins.bytes": _latin1,
    "builtins.list": list,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda *_: {},
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="latin1")
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        modern = re.sub(r"^numpy\._?core", "numpy", module).replace("__builtin__", "builtins")
        build = _ADMITTED.get(f"{modern}.{name}")
        if build is None:
            raise UserError(
                f"{self._path} was refused: it asks for {f'{module}.{name}'[:80]!r}, and a pickle "
                "may hold only arrays and plain containers. Get the data from another source."
            )
        # A fresh wrapper, since a pickle can set attributes on whatever this returns.
        return lambda *arguments: build(*arguments)


def unpickle(file: IO[bytes], path: Path) -> Any:
    """The next object in `file`, which messages call `path`. Python 2's pickles are read too."""
    return _Unpickler(file, path).load()


def load_pickle(path: Path) -> Any:
    """The object in a pickle file."""
    with reading(path, "a pickle"), path.open("rb") as file:
        return unpickle(file, path)


def field(record: object, path: Path, *keys: str) -> Any:
    """The value of the first of `keys` in a pickled dictionary, whose keys may be bytes."""
    for key in keys:
        for spelling in (key, key.encode()):
            if isinstance(record, dict) and spelling in record:
                return record[spelling]
    raise UserError(f"{path} has no {keys[0]!r} entry, though its name says so. Download it again.")
