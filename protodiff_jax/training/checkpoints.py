"""Orbax checkpoints of one stage. Each holds the latest state and the best weights so far."""

import logging
import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as orbax

from protodiff_jax.errors import UserError
from protodiff_jax.files import check_format
from protodiff_jax.training.step import Tree

FORMAT = 1
_KEPT = 2
logger = logging.getLogger(__name__)
Record = dict[str, Any]


def _named(tree: Tree) -> dict[str, np.ndarray]:
    """Leaves by their paths: a form that depends on no class of Optax's or ours."""
    leaves = jax.tree.leaves_with_path(jax.device_get(tree))
    return {jax.tree_util.keystr(path, simple=True, separator=":"): np.asarray(leaf) for path, leaf in leaves}


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(np.asarray(arrays[name]).tobytes(), total)
    return total


def _newest_first(folder: Path) -> list[Path]:
    saved = [path for path in folder.glob("*") if path.name.isdigit()]
    return sorted(saved, key=lambda path: -int(path.name))


def save(folder: Path, step: int, tree: Tree, record: Record) -> None:
    """Saves atomically, and then deletes all but the newest two checkpoints."""
    arrays = _named(tree)
    metadata = {"format": FORMAT, "checksum": _checksum(arrays), "record": record}
    path = folder.resolve() / str(step)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        orbax.save(path, arrays, custom_metadata=metadata, overwrite=True)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot save the checkpoint {path}: {str(error)[:200]}. Earlier ones are intact; "
            "free some disk space and run the same command again."
        ) from error
    for old in _newest_first(folder)[_KEPT:]:
        shutil.rmtree(old)


def restore(folder: Path, like: Tree) -> tuple[Tree, Record] | None:
    """The newest sound checkpoint, in the form of `like`; None if none was ever saved."""
    saved = _newest_first(folder.resolve())
    expected = _named(like)
    for number, path in enumerate(saved):
        try:
            metadata: Any = orbax.metadata(path).custom_metadata
            check_format(metadata["format"], FORMAT, path)
            arrays: Any = orbax.load(path, expected)
            if _checksum(arrays) != metadata["checksum"]:
                raise ValueError("wrong checksum")
        except UserError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds for damaged files.
            logger.warning("Checkpoint %s is damaged (%s); trying the one before.", path, type(error).__name__)
            continue
        for damaged in saved[:number]:
            shutil.rmtree(damaged.with_suffix(".damaged"), ignore_errors=True)
            damaged.rename(damaged.with_suffix(".damaged"))
        leaves = [np.asarray(arrays[name]) for name in expected]
        return jax.tree.unflatten(jax.tree.structure(like), leaves), metadata["record"]
    if saved:
        raise UserError(
            f"Every checkpoint in {folder} is damaged. Restore it from a copy, or delete that "
            "folder to train this stage again."
        )
    return None
