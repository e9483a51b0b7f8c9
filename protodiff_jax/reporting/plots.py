"""Charts of results and of training."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from protodiff_jax.reporting.figures import COLOURS, GREY, colour, new_figure

Record = Mapping[str, Any]
_TITLES = {
    "validation": "Validation accuracy (%)",
    "accuracy": "Training accuracy (%)",
    "vanilla_accuracy": "Under vanilla prototypes (%)",
    "overfitted_accuracy": "Under overfitted prototypes (%)",
    "cross_entropy": "Cross-entropy",
    "generator_loss": "Generator's loss",
    "residual_size": "‖z* − v‖ / ‖v‖",
    "sigma_labelled": "σ of labelled clusters",
    "sigma_unlabelled": "σ of unlabelled clusters",
    "threshold": "Threshold λ",
}


def results_chart(rows: Sequence[Record], published: Sequence[float | None]) -> Figure:
    """Each method's accuracy beside the paper's, and its paired gain."""
    figure, ((accuracies, gains),) = new_figure(1, 2, 4.8, 1.2 + 0.34 * len(rows))
    for place, (row, theirs) in enumerate(zip(rows, published, strict=True)):
        accuracies.errorbar(row["accuracy"], place, xerr=row["ci95"], fmt="o", color=COLOURS[0])
        if theirs:
            accuracies.plot(theirs, place, "D", color=GREY, fillstyle="none")
        if row["baseline"]:
            gains.errorbar(row["gain"], place, xerr=row["gain_ci95"], fmt="o", color=COLOURS[0])
    gains.axvline(0, color=GREY, linewidth=1)
    limits = (len(rows) - 0.5, -0.5)
    accuracies.set_yticks(range(len(rows)), [row["method"] for row in rows])
    gains.set_yticks(
        range(len(rows)), [f"over {row['baseline']}" * bool(row["baseline"]) for row in rows]
    )
    accuracies.set(xlabel="Accuracy (%)" + "; ◇ is the paper's" * any(published), ylim=limits)
    gains.set(xlabel="Paired gain (points)", ylim=limits)
    return figure


def curves_chart(records: Mapping[str, Record], only: Sequence[str] = ()) -> Figure:
    """A panel for each logged metric, with a line for each record. A dot is the step kept."""
    lines: dict[str, dict[str, Any]] = {"validation": {}}
    for label, record in records.items():
        lines["validation"][label] = record["validation"]
        for window in record["curves"]:
            for metric in window.keys() - {"step", "loss"}:
                points = lines.setdefault(metric, {}).setdefault(label, [])
                points.append((window["step"], window[metric]))
    order = [*_TITLES, *sorted(lines.keys() - _TITLES.keys())]
    metrics = [metric for metric in only or order if metric in lines]
    columns = min(len(metrics), 3 + (len(metrics) == 4))
    figure, axes = new_figure(-(-len(metrics) // columns), columns, 3.3, 2.7)
    colours = {label: colour(number) for number, label in enumerate(records)}
    for panel in axes.flat[len(metrics) :]:
        panel.set_visible(False)
    for panel, metric in zip(axes.flat, metrics, strict=False):
        for label, points in lines[metric].items():
            marker = "." * (len(points) == 1)
            panel.plot(*zip(*points, strict=True), color=colours[label], marker=marker)
            if metric == "validation":
                kept = records[label]["best_step"]
                panel.plot(kept, dict(points)[kept], "o", color=colours[label])
        panel.set(title=_TITLES.get(metric, metric.replace("_", " ").capitalize()), xlabel="Step")
        if metric == "validation" or metric.endswith("accuracy"):
            panel.set_ylim(top=min(panel.get_ylim()[1], 100.5))
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    handles = [Line2D([], [], color=each) for each in colours.values()]
    figure.legend(handles, list(colours), loc="outside upper center", ncols=3, frameon=False)
    return figure
