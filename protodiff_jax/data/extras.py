"""Importing the libraries that only some layouts need."""

import importlib
from types import ModuleType

from protodiff_jax.errors import UserError


def import_extra(module: str, purpose: str) -> ModuleType:
    """Imports a library of the optional extra `data`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs {module.partition('.')[0]}, which is in the extra `data`. "
            "Run `pip install 'protodiff-jax[data]'`, or `pip install '.[data]'` in a checkout."
        ) from error
