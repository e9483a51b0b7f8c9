"""One self-contained page in which to look through images and label them."""

import base64
import hashlib
import io
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
from PIL import Image

from protodiff_jax.data.folders import order_classes
from protodiff_jax.data.images import read_image
from protodiff_jax.errors import UserError
from protodiff_jax.files import printable, write_text

MOST_PICTURES = 2000
MOST_EXAMPLES = 1000
# The pictures share this many pixels, within these sides, so that the page stays small.
_PIXELS = 60e6
_SIDES = (192, 640)


class Card(NamedTuple):
    """One image of the page.

    Attributes:
      path: as the saved table should give it.
      label: the one that it has already.
      guess: the class that the page offers for it.
      confidence: in that guess.
      alternative: the class that came next.
      group: the heading that it stands under, if it has no label.
      truth: its true label, if that is known.
      typical: it is its group's most typical image.
      check: whether it was drawn at random, and not chosen. None if it was neither.
    """

    path: Path | str
    label: str | None = None
    guess: str | None = None
    confidence: float | None = None
    alternative: str | None = None
    group: str | None = None
    truth: str | None = None
    typical: bool = False
    check: bool | None = None


def write_page(
    path: Path,
    title: str,
    notes: Sequence[str],
    cards: Sequence[Card],
    classes: Sequence[str] = (),
    *,
    queue: str | None = None,
    matrix: tuple[list[str], list[list[int]]] | None = None,
    read: Callable[[str], Image.Image] = read_image,
) -> None:
    """Writes the page. Of many cards it shows the first of each group, and says so.

    Args:
      queue: the name of a view that lists the cards in their order, across all groups.
      matrix: classes, and the counts of their confusions.
      read: from a card's path to its image.
    """
    labelled = [card for card in cards if card.label is not None]
    waiting = [card for card in cards if card.label is None]
    shown = _first_of_each(waiting, MOST_PICTURES // 2 if queue else 0, MOST_PICTURES)
    doubted = sum(card.guess is not None for card in labelled)
    pictured = _first_of_each(labelled, min(doubted, MOST_EXAMPLES // 2), MOST_EXAMPLES) + shown
    side = int(min(max(math.sqrt(_PIXELS / max(len(pictured), 1)), _SIDES[0]), _SIDES[1]))
    with ThreadPoolExecutor(2) as pool:
        encoded = pool.map(lambda card: _picture(read, os.fspath(card.path), side), pictured)
        pictures = dict(zip(pictured, encoded, strict=True))
    if len(shown) < len(waiting):
        notes = [*notes, f"This page shows {len(shown):,} of the {len(waiting):,} images."]
    items = [
        card._asdict() | {"path": _spelt(card.path), "picture": pictures.get(card)}
        for card in labelled + shown
    ]
    sizes = Counter(card.group for card in waiting if card.group is not None)
    # The browser keeps the user's work under this key, so another page starts afresh.
    key = hashlib.sha256(ascii([(item["path"], item["label"]) for item in items]).encode())
    data = {
        "key": f"protodiff 1 {key.hexdigest()[:32]}",
        "items": items,
        "classes": order_classes([*classes, *(card.label or "" for card in labelled)]),
        "groups": [[group, sizes[group]] for group in order_classes(sizes)],
        "queue": queue,
        "matrix": matrix,
    }
    files = {
        kind: resources.files(__package__).joinpath(f"page.{kind}").read_text(encoding="utf-8")
        for kind in ("html", "css", "js")
    }
    template = jinja2.Template(files["html"], autoescape=True, undefined=jinja2.StrictUndefined)
    write_text(path, printable(template.render(title=title, notes=notes, data=data, **files)))


def _first_of_each(cards: list[Card], head: int, total: int) -> list[Card]:
    """`total` cards in their order: the first `head`, and then the groups take turns."""
    seen: Counter[str | None] = Counter()
    turns = []
    for index, card in enumerate(cards):
        seen[card.group or card.label] += 1
        turns.append((0 if index < head else seen[card.group or card.label], index))
    return [cards[index] for index in sorted(index for _, index in sorted(turns)[:total])]


def _spelt(path: Path | str) -> str:
    """A table's reader strips the spaces around a cell, so those are written as their bytes."""

    def as_bytes(found: re.Match[str]) -> str:
        return "".join(f"\\x{byte:02x}" for byte in found[0].encode())

    return re.sub(r"^\s|\s\Z", as_bytes, printable(os.fspath(path)))


def _picture(read: Callable[[str], Image.Image], path: str, side: int) -> str | None:
    try:
        image = read(path)
    except UserError:  # It has gone since it was encoded.
        return None
    image.thumbnail((side, side))
    image.info.clear()
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=78)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
