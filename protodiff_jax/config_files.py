"""Finds and runs config files."""

import contextlib
import os
import runpy
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from protodiff_jax.configs import base
from protodiff_jax.errors import UserError, suggestion

SHIPPED = Path(base.__file__).resolve().parent
_PACKAGE = "protodiff_jax.configs"


class ConfigFile(NamedTuple):
    """A config file, the words after its colon, and what its `get_config` returned."""

    path: Path
    variants: str
    value: Any


def run_config_file(spec: str) -> ConfigFile:
    """Runs `FILE_OR_NAME[:VARIANTS]`. A file in a copy of configs/ builds on that copy."""
    location, _, variants = spec.rpartition(":") if ":" in Path(spec).name else (spec, "", "")
    path = Path(os.path.expanduser(location))
    if not path.is_file():
        names = {file.stem for file in SHIPPED.glob("[a-z]*.py")} - {"base"}
        if path.stem not in names or str(path.parent) not in (".", "configs"):
            raise UserError(f"There is no config {location}. {suggestion(path.stem, names)}")
        path = SHIPPED / f"{path.stem}.py"
    path = path.resolve()
    in_copy = all(path.with_name(name).is_file() for name in ("base.py", "mini_1shot.py"))
    folder = path.parent if in_copy else SHIPPED
    try:
        with _importing_from(folder):
            get_config = runpy.run_path(str(path))["get_config"]
            value = get_config(variants) if variants else get_config()
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{path} did not give a config ({type(error).__name__}: {error}). "
            "It must be Python that defines get_config(variants='')."
        ) from error
    return ConfigFile(path, variants, value)


@contextlib.contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Has `protodiff_jax.configs` stand for this folder."""

    def take_modules() -> dict[str, types.ModuleType]:
        names = [name for name in sys.modules if f"{name}.".startswith(f"{_PACKAGE}.")]
        return {name: sys.modules.pop(name) for name in names}

    usual = take_modules()
    sys.modules[_PACKAGE] = types.ModuleType(_PACKAGE)
    sys.modules[_PACKAGE].__path__ = [str(folder), str(SHIPPED)]
    try:
        yield
    finally:
        take_modules()
        sys.modules.update(usual)
