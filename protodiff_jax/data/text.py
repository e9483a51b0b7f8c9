"""Text as people save it, and names as they spell them."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import ftfy

from protodiff_jax.data.downloads import reading
from protodiff_jax.errors import UserError
from protodiff_jax.files import printable

# What another code page gives when it is read as a Western one, and no Western name has.
_GARBLED = re.compile(
    r"""[\x80-\x9fðýþÐÝÞ¤¦¨¬¯¸¶] | [À-ÿ]{3} | [a-z][À-ÖØ-ÞŠŽŒŸƒ†‡ˆ‰˜]
    | [^\W\d][¡¿¢£¥±³¹¼¾] | [³¹¼¾][^\W\d]
    | (?<![^,;\t|\r\n"/_]) [\x80-\uffff]+ (?![^,;\t|\r\n"/_])""",
    re.VERBOSE,
)
# Shorter names, such as `a` and `A`, or `Co` and `CO`, may well differ in case on purpose.
_FEWEST_LETTERS = 3

logger = logging.getLogger(__name__)


def read_text(path: Path) -> str:
    """A text file in Unicode, or in a Western code page, as Excel's plain CSV is.

    A few class names are too little to tell other code pages apart, so those are refused.
    """
    with reading(path, "text"):
        text, encoding = ftfy.guess_bytes(path.read_bytes())
    if not encoding.startswith("utf") and (garbled := _GARBLED.search(text)):
        line = len(text[: garbled.end()].splitlines())
        raise UserError(
            f"{path} is not in UTF-8, so the letters on line {line} cannot be read. Save it in "
            'that encoding; in Excel, choose "CSV UTF-8" or .xlsx.'
        )
    return text.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")


def plain(header: str) -> str:
    """A header without case, spaces or punctuation.

    >>> plain(" Image Index")
    'imageindex'
    """
    return re.sub(r"[\W_]+", "", header.casefold())


def composed(name: str) -> str:
    """One spelling for names that look the same, however accents and spaces are encoded."""
    spaced = re.sub("[\0\N{NO-BREAK SPACE}]", " ", name)  # Fixed-width exports pad with NULs.
    return unicodedata.normalize("NFC", printable(spaced)).strip()


def means_no_label(name: str) -> bool:
    """Whether this is what a labelling tool calls the images that have no class."""
    return plain(name) in ("nolabel", "unlabeled", "unlabelled")


def loosely(name: str) -> str:
    """What is left of a name without the differences that typing and spreadsheets make.

    >>> loosely("Green_glass."), loosely("00001"), loosely("1.0"), loosely("A")
    ('green glass', '1', '1', 'A')
    """
    name = unicodedata.normalize("NFKC", composed(name)).removesuffix(".")
    if number := re.fullmatch(r"0*([0-9]+)(\.0)?", name):
        return number[1]
    name = re.sub(r"[\s_]+", " ", name)
    return name.casefold() if len(name) >= _FEWEST_LETTERS else name


def typed_alike(labels: Iterable[str]) -> dict[str, str]:
    """For each of a table's labels, the commonest that differs only in case or spacing.

    >>> typed_alike(["Glass", "glass", "glass", "7", "007"])
    {'glass': 'glass', 'Glass': 'glass', '7': '7', '007': '007'}
    """
    commonest: dict[str, str] = {}
    return {
        label: label if label.isdecimal() else commonest.setdefault(loosely(label), label)
        for label, _ in Counter(labels).most_common()
    }


def as_known(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """For each name, the one `known` name that it `loosely` is, or else itself."""
    given, alike = set(names), defaultdict(set)
    for name in known:
        alike[loosely(name)].add(name)
    spelling = {}
    for name in given:
        others = alike[loosely(name)]
        is_clear = len(others) == 1 and not others & given
        spelling[name] = min(others) if is_clear else name
    return spelling


def one_spelling(names: Iterable[str], known: Iterable[str] = ()) -> dict[str, str]:
    """For each name, the spelling that stands for all that look the same: a `known` one if any.

    Names that differ only in case stay apart, with a warning.

    >>> set(one_spelling(["ble\\u0301", "blé", "blé "]).values())
    {'blé'}
    """
    distinct, alike = set(names), defaultdict(set)
    for name in distinct:
        alike[composed(name)].add(name)
    chosen = {key: key if len(found) > 1 else min(found) for key, found in alike.items()}
    earlier = {composed(name): name for name in known}
    chosen |= earlier
    by_case: dict[str, str] = {}
    for key in sorted(chosen):
        other = by_case.setdefault(key.casefold(), key)
        if other != key and not {other, key} <= earlier.keys():
            message = "%r and %r differ only in case. They are kept apart; rename one to join them."
            logger.warning(message, other, key)
    return {name: chosen[composed(name)] for name in distinct}
