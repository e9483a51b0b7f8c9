"""The read-only page of `--report`: one file, made of the same parts as the app's page."""

import base64
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
from PIL import Image

from protodiff_jax.app.images import jpeg
from protodiff_jax.data.folders import order_classes
from protodiff_jax.data.images import read_image
from protodiff_jax.data.labelled import Labelled
from protodiff_jax.errors import UserError
from protodiff_jax.files import printable, write_text
from protodiff_jax.labelling.prediction import Answer

MOST_IN_A_VIEW = 1000
# The pictures share this many pixels, within these sides, so that the page stays small.
_PIXELS = 60e6
_SIDES = (192, 640)


class Card(NamedTuple):
    """One image. `doubt` is the class that a labelled one looks like, and `note` is any text."""

    path: Path | str
    label: str | None = None
    accepted: bool = False
    doubt: str | None = None
    guess: str | None = None
    confidence: float | None = None
    alternative: str | None = None
    truth: str | None = None
    note: str | None = None


class Section(NamedTuple):
    """Cards under a heading. If it is `folded`, a click on that shows them."""

    title: str
    cards: Sequence[Card]
    folded: bool = False


def write_report(
    path: Path,
    title: str,
    notes: Sequence[str],
    views: Mapping[str, Sequence[Section]],
    read: Callable[[str], Image.Image] = read_image,
) -> None:
    """Writes the page. Of a view with many cards it shows the first of each section."""
    shown = {name: _first_of_each(sections) for name, sections in views.items()}
    every = (card for view in shown.values() for _, cards in view for card in cards)
    numbers = {file: n for n, file in enumerate(dict.fromkeys(os.fspath(x.path) for x in every))}
    side = int(min(max(math.sqrt(_PIXELS / max(len(numbers), 1)), _SIDES[0]), _SIDES[1]))
    with ThreadPoolExecutor(2) as pool:
        pictures = [*pool.map(lambda file: _picture(read, file, side), numbers)]

    def as_json(section: Section, cards: Sequence[Card]) -> dict[str, object]:
        files = [os.fspath(card.path) for card in cards]
        items = [
            card._asdict() | {"path": printable(file), "picture": numbers[file]}
            for card, file in zip(cards, files, strict=True)
        ]
        return section._asdict() | {"cards": items, "size": len(section.cards)}

    listed = [[name, [as_json(*pair) for pair in view]] for name, view in shown.items() if view]
    folder = resources.files(__package__) / "page"
    html, *parts = (
        (folder / name).read_text(encoding="utf-8")
        for name in ("report.html", "style.css", "parts.js", "report.js")
    )
    template = jinja2.Template(html, autoescape=True, undefined=jinja2.StrictUndefined)
    data = {"views": listed, "pictures": pictures}
    write_text(path, printable(template.render(title=title, notes=notes, data=data, parts=parts)))


def prediction_views(
    answers: Sequence[Answer],
    truths: Mapping[Path, str],
    support: Labelled,
    doubted: Mapping[Path, str],
) -> dict[str, list[Section]]:
    """What `predict` shows. `truths` are those of the answers that were scored."""
    guesses = [
        Card(path, None, False, None, label, round(float(confidence), 4), other, truths.get(path))
        for path, label, confidence, other, known in sorted(answers, key=lambda x: x.confidence)
        if not known
    ]
    errors = defaultdict(list)
    for card in reversed(guesses):
        if card.truth not in (None, card.guess):
            errors[f"{card.truth} taken for {card.guess}"].append(card)
    commonest = sorted(errors, key=lambda pair: (-len(errors[pair]), pair))
    return {
        "Least certain": [Section("Least certain first", guesses)],
        "By class": _by_class((card.guess or "", card) for card in guesses),
        "Examples": example_sections(support, doubted),
        "Confusions": [Section(pair, errors[pair], folded=True) for pair in commonest],
    }


def example_sections(support: Labelled, doubted: Mapping[Path, str]) -> list[Section]:
    """The examples that look wrong, and then all by class."""
    cards = {
        file: Card(file, label, file in support.guesses, doubted.get(file))
        for file, label in support.labels.items()
    }
    wrong = Section("Labels that look wrong", [cards[file] for file in doubted])
    return [wrong, *_by_class((card.label or "", card) for card in cards.values())]


def _by_class(pairs: Iterable[tuple[str, Card]]) -> list[Section]:
    members = defaultdict(list)
    for name, card in pairs:
        members[name].append(card)
    return [Section(name, members[name]) for name in order_classes(members)]


def _first_of_each(sections: Sequence[Section]) -> list[tuple[Section, Sequence[Card]]]:
    """The sections that have cards, and those that each shows: they take turns until it is full."""
    sizes = [len(section.cards) for section in sections]
    turns = sorted(turn for size in sizes for turn in range(min(size, MOST_IN_A_VIEW + 1)))
    most = max(turns[MOST_IN_A_VIEW], 1) if len(turns) > MOST_IN_A_VIEW else None
    filled = [section for section in sections if section.cards]
    return [
        (section, section.cards[: most if place < MOST_IN_A_VIEW else 0])
        for place, section in enumerate(filled)
    ]


def _picture(read: Callable[[str], Image.Image], path: str, side: int) -> str:
    try:
        picture = jpeg(read(path), side)
    except UserError:  # It has gone since it was encoded.
        return ""
    return f"data:image/jpeg;base64,{base64.b64encode(picture).decode()}"
