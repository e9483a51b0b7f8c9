"""What an unfinished `tune` keeps in its folder, so that the same command resumes it."""

import logging
import time
from pathlib import Path
from typing import Any

from protodiff_jax.buckets import is_remote
from protodiff_jax.data.folders import entries
from protodiff_jax.errors import UserError
from protodiff_jax.files import check_writable, read_json, remove_scratch, write_json
from protodiff_jax.hub import tuned

FORMAT = 1

logger = logging.getLogger(__name__)


def check_folder(folder: Path, overwrite: bool) -> tuned.Record | None:
    """Refuses a folder of the user's own files. Returns a finished record that must stay."""
    if is_remote(folder):
        raise UserError(f"{folder} is not a local path. Tune into a folder on a disk, and copy it.")
    check_writable(folder / tuned.FILE)
    if overwrite or (folder / tuned.UNFINISHED).is_file():
        return None
    if tuned.is_tuned(folder):
        return tuned.read(folder)[0]
    if folder.is_dir() and entries(folder):
        raise UserError(
            f"{folder} holds other files than those of tune. Give a new folder, or add --overwrite "
            "to write beside them."
        )
    return None


class Progress:
    """The finished trials, each with its logits and its seconds, and the time that is left.

    Args:
      key: a digest of what `tune` was given. The trials of another are dropped.
      seconds: that all of the work may take, over however many runs.
      started: when this run did, by `time.monotonic`.
    """

    def __init__(self, folder: Path, key: str, seconds: float, started: float) -> None:
        self._file, self._key, self._deadline = folder / tuned.UNFINISHED, key, started + seconds
        self.trials: dict[str, tuple[Any, float]] = {}
        remove_scratch(folder)
        stored = read_json(self._file, FORMAT) if self._file.is_file() else {}
        if stored.get("key") == key:
            self.trials = stored["trials"]
            self._deadline -= sum(took for _, took in self.trials.values())
            logger.info("Resuming the tuning in %s at trial %d", folder, len(self.trials) + 1)
        self._save()

    def left(self) -> float:
        """Seconds. It may be less than none."""
        return self._deadline - time.monotonic()

    def keep(self, name: str, logits: Any, seconds: float) -> None:
        """Stores a finished trial."""
        self.trials[name] = logits, seconds
        self._save()

    def finish(self) -> None:
        """Marks the folder as finished."""
        self._file.unlink()

    def _save(self) -> None:
        write_json(self._file, {"format": FORMAT, "key": self._key, "trials": self.trials})
