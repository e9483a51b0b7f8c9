"""The report: one HTML page that holds its figures, which are also saved beside it."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from protodiff_jax.buckets import as_path
from protodiff_jax.files import printable, write_text
from protodiff_jax.reporting.figures import save_figure


class Picture(NamedTuple):
    """A figure, the stem of its file, and what it shows."""

    name: str
    figure: Figure
    caption: str


@dataclass
class Section:
    """A part of the page. The first line of `table` is its header."""

    title: str
    notes: list[str] = field(default_factory=list)
    table: Sequence[Sequence[str]] = ()
    pictures: list[Picture] = field(default_factory=list)
    folded: bool = False


def write_page(path: Path, title: str, opening: Sequence[str], sections: Sequence[Section]) -> None:
    """Writes the page, and its figures as `figures/<name>.png` in the same folder."""

    def embed(picture: Picture) -> str:
        file = as_path(path).parent / "figures" / f"{picture.name}.png"
        save_figure(picture.figure, file)
        return f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = environment.from_string(source).render(
        title=title, opening=opening, sections=sections, embed=embed
    )
    write_text(path, printable(page))
