"""Orbax checkpoints of one stage. Each holds the latest state and the best weights so far.

Host 0 writes them, as NumPy arrays, so any number of hosts and devices can read them. In a bucket
a checkpoint is one zip file, which appears whole or not at all.
"""

import contextlib
import functools
import io
import logging
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from protodiff_jax.buckets import is_remote
from protodiff_jax.errors import UserError
from protodiff_jax.files import atomic_path, check_format
from protodiff_jax.runtime import hosts

FORMAT = 2
_KEPT = 2
logger = logging.getLogger(__name__)
Record = dict[str, Any]
Tree = Any


def _alone() -> dict[str, Any]:
    """Orbax's options for working without the other hosts."""
    own = jax.process_index()
    return {"primary_host": own, "active_processes": {own}, "barrier_sync_key_prefix": f"host{own}"}


@functools.cache
def _hush_orbax() -> None:
    """Its threads print tracebacks, some of them late, for failures that we report in a line."""
    logging.getLogger("absl").addFilter(
        lambda record: "_SignalingThread" not in record.getMessage()
    )
    logging.getLogger("asyncio").addFilter(lambda record: "OCDBT" not in record.getMessage())
    usual = sys.unraisablehook

    def hook(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            usual(event)

    sys.unraisablehook = hook


def _named(tree: Tree) -> dict[str, np.ndarray]:
    """Leaves by their paths: a form that depends on no class of Optax's or ours."""
    leaves = jax.tree.leaves_with_path(jax.device_get(tree))
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): np.asarray(leaf)
        for path, leaf in leaves
    }


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(np.asarray(arrays[name]).tobytes(), total)
    return total


def _newest_first(folder: Path) -> list[Path]:
    saved = [path for path in folder.glob("*") if path.name.removesuffix(".zip").isdecimal()]
    return sorted(saved, key=lambda path: -int(path.stem))


def steps(folder: Path) -> list[int]:
    """The steps that a stage has checkpoints of."""
    return [int(path.stem) for path in _newest_first(folder)]


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _write(folder: Path, step: int, arrays: dict[str, np.ndarray], metadata: Record) -> None:
    # Orbax is slow to import. Its `v1.save` waits for every host, whatever the options say.
    import orbax.checkpoint as orbax

    _hush_orbax()

    def write_to(path: Path) -> None:
        options = {"multiprocessing_options": orbax.options.MultiprocessingOptions(**_alone())}
        handler = orbax.PyTreeCheckpointHandler(**options)
        path.parent.mkdir(parents=True, exist_ok=True)
        with orbax.Checkpointer(handler, **options) as writer:
            writer.save(path.resolve(), arrays, force=True, custom_metadata=metadata)

    if not is_remote(folder):
        write_to(folder / str(step))
        return
    with tempfile.TemporaryDirectory() as staging, atomic_path(folder / f"{step}.zip") as scratch:
        write_to(Path(staging, "saved"))
        shutil.make_archive(str(scratch.with_suffix("")), "zip", Path(staging, "saved"))


def _read(path: Path, expected: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], Record]:
    from orbax.checkpoint import v1 as orbax

    _hush_orbax()
    context = orbax.Context()
    for option, value in _alone().items():
        setattr(context.multiprocessing, option, value)
    with context, contextlib.ExitStack() as stack:
        if path.suffix != ".zip":
            local = path.resolve()
        else:
            local = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            zipfile.ZipFile(io.BytesIO(path.read_bytes())).extractall(local)
        metadata: Any = orbax.metadata(local).custom_metadata
        check_format(metadata["format"], FORMAT, path)
        arrays: Any = orbax.load(local, orbax.metadata(local).metadata)
    if _checksum(arrays) != metadata["checksum"]:
        raise ValueError("wrong checksum")
    if any(np.shape(arrays[name]) != array.shape for name, array in expected.items()):
        raise ValueError("wrong shapes")
    return arrays, metadata["record"]


def _cause(error: Exception) -> str:
    """The system's own words, where they are buried in TensorStore's."""
    found = re.search(r"OS error \d+: \w+ ([^]]+)", str(error))
    return found[1] if found else str(error)[:200]


def save(folder: Path, step: int, tree: Tree, record: Record) -> None:
    """Saves atomically, and then deletes all but the newest two. Only host 0 calls this."""
    arrays = _named(tree)
    try:
        _write(
            folder,
            step,
            arrays,
            {"format": FORMAT, "checksum": _checksum(arrays), "record": record},
        )
    except UserError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds for a full disk.
        raise UserError(
            f"Cannot save a checkpoint in {folder}: {_cause(error)}. Earlier ones are intact; "
            "free some disk space and run the same command again."
        ) from error
    finally:
        for unfinished in folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(unfinished, ignore_errors=True)
    for old in _newest_first(folder)[_KEPT:]:
        _remove(old)


def restore(folder: Path, like: Tree) -> tuple[Tree, Record] | None:
    """The newest sound checkpoint, in the form of `like`; None if the stage must start afresh.

    Arrays that `like` lacks are passed over. Damaged checkpoints are renamed, and not deleted.
    """
    saved, expected = _newest_first(folder), _named(like)
    damaged, restored = [], None
    for path in saved:
        try:
            arrays, record = _read(path, expected)
        except UserError:
            raise
        except Exception as error:  # They raise as many kinds for damaged files.
            then = "the one before" if len(saved) > 1 else "the start of the stage"
            logger.warning(
                "Checkpoint %s is damaged (%s); falling back to %s.",
                path,
                type(error).__name__,
                then,
            )
            damaged.append(path)
            continue
        leaves = [np.asarray(arrays[name]) for name in expected]
        restored = jax.tree.unflatten(jax.tree.structure(like), leaves), record
        break
    if len(set(hosts.exchange(f"{len(saved)} {len(damaged)}"))) > 1:
        raise UserError(f"The hosts read different checkpoints in {folder}. Run the command again.")
    if restored is None and len(saved) > 1:
        raise UserError(
            f"Every checkpoint in {folder} is damaged. Restore it from a copy, or delete that "
            "folder to train this stage again."
        )
    hosts.on_first(lambda: _set_aside(damaged))
    return restored


def _set_aside(paths: list[Path]) -> None:
    for path in paths:
        _remove(path.with_suffix(".damaged"))
        path.rename(path.with_suffix(".damaged"))
