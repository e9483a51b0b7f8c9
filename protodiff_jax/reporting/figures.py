"""The look that all figures share. Nothing here needs a display."""

import os
from typing import Any

from matplotlib.figure import Figure
from matplotlib.text import Text

from protodiff_jax.files import atomic_path

# Okabe and Ito's colours, which readers with any colour vision can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
GREY = "#8a8a8a"
DOTS_AN_INCH = 120


def colour(number: int) -> str:
    """The colour of a class or a line."""
    return COLOURS[number % len(COLOURS)]


def new_figure(
    rows: int, columns: int, width: float, height: float, widths: tuple[int, ...] | None = None
) -> tuple[Figure, Any]:
    """A figure and its 2-D array of panels, of that mean size in inches and relative `widths`."""
    figure = Figure((columns * width, rows * height), DOTS_AN_INCH, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, width_ratios=widths)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Writes a PNG atomically."""
    # Labels hold users' names for things, in which a dollar is no formula.
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    with atomic_path(path) as scratch:
        figure.savefig(scratch, format="png")
