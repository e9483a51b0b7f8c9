"""The error for a user's mistake, and wording that messages share."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TypeVar

Entry = TypeVar("Entry")


class UserError(ValueError):
    """Bad input. The message names the cause and the cure; the command line exits with status 2."""


def counted(number: int, noun: str, spec: str = "") -> str:
    """A number, in the format `spec`, with its noun.

    >>> counted(1, "class"), counted(2, "class"), counted(1200, "image", ",")
    ('1 class', '2 classes', '1,200 images')
    """
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:{spec}} {noun}{ending}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a mistyped one, or else lists them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."


def lookup(table: Mapping[str, Entry], name: str, what: str) -> Entry:
    """`table[name]`, or a `UserError` about an unknown `what`."""
    if name not in table:
        raise UserError(f"Unknown {what} {name!r}. {suggestion(name, table)}")
    return table[name]
