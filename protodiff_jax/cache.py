"""The cache: a folder of what can be rebuilt."""

import contextlib
import math
import os
from pathlib import Path

from protodiff_jax.errors import UserError


def cache_home() -> Path:
    """The folder for files that can be rebuilt: `$PROTODIFF_CACHE`, or the user's own cache."""
    if chosen := os.environ.get("PROTODIFF_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "protodiff"


def cache_dir(kind: str) -> Path:
    """The cache's folder for one kind of file."""
    folder = cache_home() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"The cache {folder.parent} cannot be used: {error.strerror}. "
            "Set $PROTODIFF_CACHE to a folder that you may write in."
        ) from error
    return folder


def cache_entry(kind: str, name: str) -> Path:
    """The path of one thing in the cache, which is noted as used now and so is deleted last."""
    path = cache_dir(kind) / name
    try:
        use_mark(path).touch()
    except (OSError, UserError) as error:
        if not path.exists():  # A read-only cache can still serve what it has.
            raise UserError(
                f"The cache {path.parents[1]} cannot be written in. "
                "Set $PROTODIFF_CACHE to a folder that can."
            ) from error
    return path


def use_mark(entry: Path) -> Path:
    """The file whose time says when an entry of the cache was last used."""
    return cache_dir("used") / f"{entry.parent.name}-{entry.name.partition('.')[0]}"


def cache_limit() -> float:
    """How many bytes the cache may hold."""
    text = os.environ.get("PROTODIFF_CACHE_GB") or "50"
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text) * 1e9
    raise UserError(f"$PROTODIFF_CACHE_GB is {text!r}. Set it to a number of gigabytes.")
