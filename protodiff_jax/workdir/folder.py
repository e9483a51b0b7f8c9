"""The folder that holds one experiment. docs/training.md lists its files."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from protodiff_jax import older_formats
from protodiff_jax.buckets import as_path
from protodiff_jax.configuration import Flat
from protodiff_jax.errors import UserError
from protodiff_jax.files import atomic_path, check_format, read_json, remove_scratch, write_json
from protodiff_jax.runtime import hosts
from protodiff_jax.workdir import checkpoints
from protodiff_jax.workdir.locks import lock
from protodiff_jax.workdir.settings import completed

FORMAT = 1
STAGE_ONE = "pretrain"
DESCRIPTION_FORMAT = 2
WEIGHTS_FORMAT = 2
Record = dict[str, Any]
Weights = dict[str, Any]


@dataclass(frozen=True)
class Workdir:
    """Reads and writes a workdir. Nothing in it depends on where it lies.

    Every host calls the methods that write, and host 0 does the writing.
    """

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", as_path(self.path))

    @property
    def results(self) -> Path:
        return self.path / "results.json"

    @property
    def _description(self) -> Path:
        return self.path / "config.json"

    def exists(self) -> bool:
        """Whether an experiment was started here."""
        return self._description.is_file()

    def description(self) -> Record:
        """The contents of `config.json`."""
        if not self.exists():
            if any(self.path.glob("runs/*/config.json")):
                raise UserError(f"{self.path} holds a sweep. Give one of the folders in its runs/.")
            lack = "it has no config.json" if self.path.exists() else "there is no such folder"
            raise UserError(
                f"{self.path} is not a workdir: {lack}. "
                "Give the folder that `protodiff train` wrote."
            )
        return older_formats.workdir_description(read_json(self._description, DESCRIPTION_FORMAT))

    def describe(self, description: Record) -> None:
        """Writes `config.json`."""
        versioned = description | {"format": DESCRIPTION_FORMAT}
        hosts.on_first(lambda: write_json(self._description, versioned))

    def settings(self) -> Flat:
        """The stored config, with every key of this release."""
        return completed(self.description()["config"], self._description)

    def note_source(self, data: str, splits: str | None, label_column: str | None) -> None:
        """Remembers where the data was, as a hint for `protodiff report`."""
        given = {"data": data, "splits": splits}
        for key, path in given.items():
            given[key] = os.path.abspath(path) if path and os.path.exists(path) else path
        given["label_column"] = label_column
        hosts.on_first(lambda: write_json(self.path / "source.json", {"format": FORMAT, **given}))

    def source(self) -> tuple[str | None, str | None, str | None]:
        """The `--data`, `--splits` and `--label-column` of the last run here."""
        file = self.path / "source.json"
        stored = read_json(file, FORMAT) if file.is_file() else {}
        return stored.get("data"), stored.get("splits"), stored.get("label_column")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out, and clears what a killed one left half written."""
        with contextlib.ExitStack() as held:

            def enter() -> None:
                if self.path.is_file():
                    raise UserError(f"{self.path} is a file. Give a folder as --workdir.")
                held.enter_context(lock(self.path))
                remove_scratch(self.path)

            hosts.on_first(enter)
            yield

    def steps_taken(self) -> dict[str, int]:
        """For each stage's length, the least that it may become. Only stage 1 can be cut short."""
        settings = self.settings()
        taken = {key: settings[key] for key in ("pretrain.steps", "episodic.steps")}
        saved = checkpoints.steps(self.path / "checkpoints" / STAGE_ONE)
        if saved:
            taken["pretrain.steps"] = max(saved)
        return taken

    def weights_path(self, stage: str) -> Path:
        """Where a finished stage's best weights are."""
        return self.path / "weights" / f"{stage}.safetensors"

    def save_weights(self, stage: str, weights: Weights, record: Record) -> None:
        """Stores a finished stage, in a form that needs no Orbax and runs no code."""
        flat = traverse_util.flatten_dict(weights, sep="/")
        arrays = {name: np.array(array, order="C") for name, array in flat.items()}
        metadata = {"record": json.dumps({**record, "format": WEIGHTS_FORMAT})}

        def write() -> None:
            with atomic_path(self.weights_path(stage)) as scratch:
                scratch.write_bytes(safetensors.numpy.save(arrays, metadata))

        hosts.on_first(write)

    def load_weights(self, stage: str) -> tuple[Weights, Record]:
        """A finished stage's best weights, and its record."""
        path = self.weights_path(stage)
        if not path.is_file():
            raise UserError(f"{self.path} has not finished {stage}. Run its train command again.")
        stored = path.read_bytes()
        try:
            arrays = safetensors.numpy.load(stored)
            # The library reads metadata only from a local file. It is in a JSON header.
            header = json.loads(stored[8 : 8 + int.from_bytes(stored[:8], "little")])
            record = json.loads(header["__metadata__"]["record"])
            check_format(record.get("format"), WEIGHTS_FORMAT, path)
        except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise UserError(
                f"{path} is damaged. Delete it and run the train command again, which rebuilds it "
                "from the checkpoints."
            ) from error
        arrays = older_formats.stage_weights(arrays)
        return traverse_util.unflatten_dict(dict(sorted(arrays.items())), sep="/"), record
