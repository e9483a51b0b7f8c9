"""The learners, generators and encoders that a user's own files have registered."""

import dataclasses
import os
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from protodiff_jax.errors import UserError

# A stored config has the key `plugins.NAME`, with the digest, for each plug-in that it uses.
SECTION = "plugins"


class Plugin(NamedTuple):
    """A registered class, its section of the config, and a digest of the file that defines it."""

    part: Any
    section: str
    digest: str

    @property
    def settings(self) -> dict[str, Any]:
        """The config keys that its fields make, with their defaults."""
        fields: Any = dataclasses.fields(self.part)
        usable = [each for each in fields if type(each.default) in (bool, int, float, str, tuple)]
        return {
            f"{self.section}.{each.name}": (
                float(each.default) if each.type in (float, "float") else each.default
            )
            for each in usable
        }


REGISTERED: dict[str, Plugin] = {}


def load(files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> None:
    """Runs one Python file or several, which register their parts."""
    for file in [files] if isinstance(files, str | os.PathLike) else files:
        path = Path(file).expanduser()
        if not path.is_file():
            raise UserError(f"There is no plug-in {file}. Give --plugin the path of a Python file.")
        try:
            runpy.run_path(str(path))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UserError(f"The plug-in {file} failed ({cause}).") from error


def parts(section: str) -> dict[str, Any]:
    """The registered classes of one kind, by name."""
    return {name: each.part for name, each in REGISTERED.items() if each.section == section}


def recorded(settings: dict[str, Any]) -> dict[str, str]:
    """The plug-ins that a stored config was trained with, and their digests."""
    keys = (key.partition(".") for key in settings)
    return {name: settings[f"{SECTION}.{name}"] for part, _, name in keys if part == SECTION}
