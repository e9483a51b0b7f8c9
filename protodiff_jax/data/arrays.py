"""Checks shared by the layouts that store examples and labels as arrays."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from protodiff_jax.data.examples import Example
from protodiff_jax.errors import UserError


def as_text(value: object) -> str:
    """A label or name as text, whether it was stored as text, bytes or a number.

    >>> as_text(b"n01"), as_text(3.0), as_text("007")
    ('n01', '3', '007')
    """
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, str | int | float | np.generic):
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)
    raise TypeError(f"a {type(value).__name__} is no name")


def text_column(values: Any, count: int, path: Path, what: str) -> list[str]:
    """`count` labels or names as text."""
    # NumPy would expand nested lists, and a short pickle can nest billions of items.
    if isinstance(values, np.ndarray) and values.shape in ((count,), (count, 1)):
        values = values.ravel().tolist()
    if not isinstance(values, list | tuple) or len(values) != count:
        raise UserError(f"{path} needs one of `{what}` for each of its examples, {count} in all.")
    if any(value is None or (isinstance(value, float) and np.isnan(value)) for value in values):
        raise UserError(f"{path} has gaps in `{what}`. Fill them in, or drop those examples.")
    return [as_text(value) for value in values]


def image_array(values: Any, path: Path) -> np.ndarray:
    """Checks that `values` is uint8 `[example, height, width, 3]`."""
    if isinstance(values, list) and all(isinstance(value, np.ndarray) for value in values):
        values = np.stack(values)
    is_wide = isinstance(values, np.ndarray) and values.dtype.kind in "if" and values.size
    if is_wide and values.min() >= 0 and 1 < values.max() <= 255:  # Bytes, in a wider type.
        values = np.rint(values).astype(np.uint8)
    is_bytes = isinstance(values, np.ndarray) and values.dtype == np.uint8
    if not (is_bytes and values.ndim == 4 and values.shape[3] == 3 and values.size):
        raise UserError(f"The images in {path} should be uint8 [example, height, width, 3].")
    return np.asarray(values)


def without_pooled_axes(values: np.ndarray) -> np.ndarray:
    """Drops the axes of length 1 that pooling or batching leaves, as in `[example, dim, 1, 1]`."""
    if values.ndim > 2 and sum(side > 1 for side in values.shape[1:]) <= 1:
        return values.reshape(len(values), math.prod(values.shape[1:]))
    return values


def vector_array(values: np.ndarray, path: Path, what: str) -> np.ndarray:
    """Checks that `values` is finite `[example, dim]`, and returns it as float32."""
    values = without_pooled_axes(values)
    if values.ndim != 2 or values.dtype.kind not in "biuf" or not values.size:
        raise UserError(
            f"`{what}` in {path} should be numbers of shape [example, dim], "
            f"not {values.dtype} {list(values.shape)}."
        )
    with np.errstate(over="ignore"):
        vectors = values.astype(np.float32, copy=False)
    if len(bad := np.flatnonzero(~np.isfinite(vectors).all(axis=1))):
        raise UserError(f"Row {bad[0]} of `{what}` in {path} has a NaN or an infinity. Drop it.")
    return vectors


def stored_examples(path: Path, labels: Sequence[str], contents: Any) -> list[Example]:
    """Examples named by their position in a file."""
    file = str(path)
    return [
        Example(label, f"{file}[{row}]", file, content)
        for row, (label, content) in enumerate(zip(labels, contents, strict=True))
    ]
