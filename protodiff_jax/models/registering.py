"""`register`, through which a plug-in adds a name. docs/extending.md shows it in use."""

import hashlib
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from flax import linen as nn

from protodiff_jax import plugins
from protodiff_jax.errors import UserError
from protodiff_jax.generators.base import Generator
from protodiff_jax.learners.base import Learner
from protodiff_jax.models import names

Part = TypeVar("Part", bound=type)


def register(name: str) -> Callable[[Part], Part]:
    """A class decorator that lets configs use a `Learner`, a `Generator` or an encoder by `name`.

    An encoder is any other Flax module. Each field with a default becomes a config key, such as
    `learner.shrinkage`. A field that is named like an existing key takes that key's value.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise UserError(f'Write @register("name"), with letters, digits and _, not {name!r}.')
    if names.is_taken(name):
        raise UserError(f"The name {name!r} is built in. Register your class under another.")

    def decorate(part: Part) -> Part:
        kinds = {"learner": Learner, "generator": Generator, "encoder": nn.Module}
        sections = [section for section, kind in kinds.items() if issubclass(part, kind)]
        if not sections:
            raise UserError(f"Derive {part.__name__} from Learner, Generator or Flax's Module.")
        file = Path(getattr(inspect.getmodule(part), "__file__", None) or "")
        plugins.REGISTERED[name] = plugins.Plugin(part, sections[0], _digest(file))
        return part

    return decorate


def _digest(file: Path) -> str:
    """A digest of a source file, whatever its line ends."""
    if not file.is_file():
        return "unknown"
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
