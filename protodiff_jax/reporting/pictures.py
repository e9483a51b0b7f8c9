"""Pictures of a task: the prototypes' paths, Grad-CAM and clusters."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps
from scipy.spatial.distance import cdist
from scipy.special import softmax

from protodiff_jax.evaluation.statistics import mean_and_interval
from protodiff_jax.reporting.figures import GREY, colour, new_figure

_SIDE = 96
_MOST_IN_A_ROW = 16
_INK = "#333333"


class Points(NamedTuple):
    """Vectors and their classes; −1 for none."""

    vectors: np.ndarray
    labels: np.ndarray


class Paths(NamedTuple):
    """A task's queries and its sets of prototypes. `steps` has a set for each diffusion time."""

    queries: Points
    vanilla: np.ndarray
    overfitted: np.ndarray
    tested: np.ndarray
    steps: np.ndarray


class Evidence(NamedTuple):
    """A map and the logits of one query of each class, in the order of the classes."""

    maps: np.ndarray
    logits: np.ndarray


def tsne(groups: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Embeds groups of vectors together, and returns each group's points in the plane."""
    from sklearn.manifold import TSNE  # Slow to import, and the page of `train` has no t-SNE.

    vectors = np.concatenate(groups).astype(np.float64)
    # Equal vectors, such as an example and the cluster that it is alone in, get one point.
    distinct, places = np.unique(vectors.round(5), axis=0, return_inverse=True)
    if min(distinct.shape) < 3:
        points = np.pad(distinct, ((0, 0), (0, 2)))[:, :2]
    else:
        perplexity = min(30.0, max((len(distinct) - 1) / 3, 1))
        points = TSNE(perplexity=perplexity, random_state=0, max_iter=500).fit_transform(distinct)
    return np.split(points[places.ravel()], np.cumsum([len(group) for group in groups])[:-1])


def _unit(vectors: np.ndarray) -> np.ndarray:
    rows = vectors.reshape(len(vectors), -1)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def _colours(labels: np.ndarray) -> list[str]:
    return [GREY if label < 0 else colour(label) for label in labels]


def _handle(marker: str, shade: str = _INK, ms: float = 8, **style: Any) -> Line2D:
    return Line2D([], [], marker=marker, color=shade, linestyle="", ms=ms, **style)


def _legend(figure: Figure, handles: Mapping[str, Line2D], columns: int) -> None:
    style: dict[str, Any] = {"frameon": False, "columnspacing": 1.4, "handletextpad": 0.4}
    figure.legend(
        [*handles.values()], [*handles], loc="outside lower center", ncols=columns, **style
    )


def _short(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:10]}…{name[-13:]}"


def class_plane(groups: Sequence[np.ndarray], examples: Points) -> list[np.ndarray]:
    """Projects groups of vectors on the plane through the means of the examples' three classes."""
    labels = np.unique(examples.labels)
    means = np.stack([examples.vectors[examples.labels == each].mean(0) for each in labels])
    # Two classes leave the second axis to the examples' own spread.
    spread = examples.vectors - means[examples.labels]
    spanned = np.concatenate([means - means.mean(0), 1e-6 * spread])
    axes = np.linalg.svd(np.pad(spanned, ((0, 0), (0, 1))), full_matrices=False)[2][:2, :-1]
    return [(group - means.mean(0)) @ axes.T for group in groups]


def _draw_paths(
    figure: Figure,
    plane: Axes,
    task: Paths,
    project: Callable[[list[np.ndarray]], list[np.ndarray]],
    columns: int,
) -> None:
    groups = [task.queries.vectors, task.vanilla, task.overfitted, task.tested, *task.steps]
    dots, vanilla, overfitted, tested, *steps = project([_unit(group) for group in groups])
    classes = _colours(np.arange(len(vanilla)))
    x, y = dots.T
    plane.scatter(x, y, 16, _colours(task.queries.labels), alpha=0.35, linewidths=0)
    for shade, walk in zip(classes, np.stack(steps, axis=1), strict=True):
        plane.plot(*walk.T, ".-", color=shade, linewidth=1.4, markersize=4)
    handles = {"query": _handle(".", alpha=0.4, mew=0, ms=10)}
    for name, points, marker, size in (
        ("noise, t = T", steps[0], "X", 8),
        ("sample, t = 0", steps[-1], "o", 8),
        ("vanilla", vanilla, "^", 9),
        ("as tested", tested, "*", 14),
        ("overfitted (the target)", overfitted, "P", 9),
    ):
        x, y = points.T
        plane.scatter(x, y, size**2, classes, marker=marker, edgecolors="black", zorder=3)
        handles[name] = _handle(marker, ms=size, mfc="white")
    plane.set_aspect("equal", "datalim")
    plane.set_axis_off()
    _legend(figure, handles, columns)


def paths_picture(
    task: Paths, times: np.ndarray, accuracies: np.ndarray, sampler: str, tasks: str, title: str
) -> Figure:
    """One task's prototypes on their way from noise, and the gain on that way in many tasks.

    Each row of `accuracies` is a task: under v, as tested (by `sampler`), and at each of `times`.
    """
    figure, ((plane, chart),) = new_figure(1, 2, 5.0, 5.0)
    figure.suptitle(title, weight="bold")
    queries = Points(_unit(task.queries.vectors), task.queries.labels)
    _draw_paths(figure, plane, task, lambda groups: class_plane(groups, queries), 6)
    plane.set_title("Prototypes on their way from noise\nOne task; a colour is a class")
    gains = (accuracies[:, 1:] - accuracies[:, :1]).T
    (tested, *means), (margin, *margins) = np.transpose([mean_and_interval(each) for each in gains])
    low, high = np.subtract(means, margins), np.add(means, margins)
    chart.axhline(0, color=GREY, linestyle="--", label=f"vanilla: {accuracies[:, 0].mean():.1f}%")
    chart.axhspan(tested - margin, tested + margin, color=colour(3), alpha=0.2, linewidth=0)
    label = f"as tested ({sampler}): {tested:+.1f} ± {margin:.1f}"
    chart.axhline(tested, color=colour(3), label=label.replace("-", "−"))
    chart.fill_between(times, low, high, color=_INK, alpha=0.15, linewidth=0)
    label = f"one sample ({len(times) - 1} steps): {means[-1]:+.1f} ± {margins[-1]:.1f}"
    chart.plot(times, means, ".-", color=_INK, label=label.replace("-", "−"))
    chart.set(title=f"Accuracy along the path\n{tasks}, with 95% intervals")
    chart.set(xlabel="Diffusion time t", ylabel="Gain over vanilla (points)")
    bottom, top = chart.get_ylim()
    chart.set_ylim(bottom - 0.3 * (top - bottom), top)  # Room for the legend.
    chart.invert_xaxis()
    chart.legend(loc="lower right", frameon=False)
    return figure


def paths_tsne_picture(task: Paths) -> Figure:
    """The task and its paths as the ProtoDiff paper draws them."""
    figure, ((plane,),) = new_figure(1, 1, 6.4, 4.8)
    _draw_paths(figure, plane, task, tsne, 3)
    plane.set_title("Prototypes on their way from noise (t-SNE)")
    return figure


def _square(image: Image.Image) -> np.ndarray:
    return np.asarray(ImageOps.fit(image, (_SIDE, _SIDE), Image.Resampling.BICUBIC))


def cam_picture(
    images: Sequence[Image.Image], names: Sequence[str], columns: Mapping[str, Evidence]
) -> Figure:
    """A row for each class's query, on a scale of its own, and a column for each `Evidence`."""
    figure, axes = new_figure(len(images), 1 + len(columns), 1.2, 1.55)
    for number, (row, image) in enumerate(zip(axes, images, strict=True)):
        square = _square(image)
        row[0].imshow(square)
        row[0].set_xlabel(textwrap.fill(_short(names[number]), 14), size=9)
        # Feature maps may differ in size, and a finer one has smaller shares.
        heats = [maps[number] * maps[number].size for maps, _ in columns.values()]
        greatest = max(1e-12, *map(np.max, heats))
        for panel, heat, (_, logits) in zip(row[1:], heats, columns.values(), strict=True):
            coarse = Image.fromarray(np.float32(heat / greatest))
            smooth = np.asarray(coarse.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC))
            panel.imshow(square.mean(-1), cmap="gray", vmin=0, vmax=255)
            panel.imshow(smooth, cmap="inferno", vmin=0, vmax=1, alpha=0.55)
            wrong = logits[number].argmax() != number
            panel.set_xlabel(f"{softmax(logits[number])[number]:.0%}" + " ✗" * int(wrong), size=9)
    for panel in axes.flat:
        panel.set(xticks=[], yticks=[], frame_on=False)
    for panel, title in zip(axes[0], ["query", *columns], strict=True):
        parts = title.replace("+", "+ ").split(", ")
        lines = [textwrap.fill(part, 16).replace("+ ", "+") for part in parts]
        panel.set_title("\n".join(lines), size=9)
    return figure


def nearest_clusters(examples: Points, clusters: Points) -> np.ndarray:
    """Each example's nearest cluster, of those that it may join: its class's, or any if none.

    >>> examples = Points(np.array([[0.0], [0.0]]), np.array([1, -1]))
    >>> nearest_clusters(examples, Points(np.array([[1.0], [9.0]]), np.array([0, 1]))).tolist()
    [1, 0]
    """
    allowed = (examples.labels[:, None] < 0) | (examples.labels[:, None] == clusters.labels)
    return np.where(allowed, cdist(examples.vectors, clusters.vectors), np.inf).argmin(1)


def clusters_picture(
    examples: Points, clusters: Points, truth: np.ndarray, names: Sequence[str]
) -> Figure:
    """A t-SNE of the examples, in their true classes' colours, joined to their nearest clusters."""
    members = nearest_clusters(examples, clusters)
    dots, centres = tsne([examples.vectors, clusters.vectors])
    figure, ((plane,),) = new_figure(1, 1, 7.2, 5.4)
    colours = _colours(clusters.labels)
    for dot, member, label, own in zip(
        dots, members, examples.labels, _colours(truth), strict=True
    ):
        plane.plot(*np.stack([dot, centres[member]]).T, color=colours[member], linewidth=0.7)
        plane.plot(*dot, "o" if label < 0 else "s", color=own, markersize=5)
    plane.scatter(*centres.T, 260, facecolors="none", edgecolors=colours, linewidths=1.5)
    labelled = int((clusters.labels >= 0).sum())
    plane.set_title(
        f"{labelled} labelled and {len(centres) - labelled} unlabelled clusters (t-SNE)"
    )
    plane.set_axis_off()
    handles = {"support": _handle("s", ms=5)}
    if (examples.labels < 0).any():
        handles["unlabelled"] = _handle("o", ms=5)
    handles["cluster"] = _handle("o", ms=12, mfc="none")
    handles |= {_short(name): _handle("s", colour(number)) for number, name in enumerate(names)}
    _legend(figure, handles, 3)
    return figure


def members_picture(
    images: Sequence[Image.Image], examples: Points, clusters: Points, names: Sequence[str]
) -> Figure:
    """The images of each class, cluster by cluster. The support is underlined."""
    members = nearest_clusters(examples, clusters)
    rows: list[tuple[int, list[np.ndarray]]] = []
    for label in [*range(len(names)), -1]:
        room = 0
        for cluster in np.intersect1d(members, np.flatnonzero(clusters.labels == label)):
            inside = np.flatnonzero(members == cluster)
            if len(inside) > room:
                rows.append((label, []))
                room = _MOST_IN_A_ROW
            rows[-1][1].append(inside)
            room -= len(inside)
    width = max(sum(len(inside) + 0.4 for inside in row) for _, row in rows)
    width = min(width, 1.4 * _MOST_IN_A_ROW)
    figure, ((sheet,),) = new_figure(1, 1, 2.2 + 0.45 * width, 0.2 + 0.6 * len(rows))
    for number, (label, row) in enumerate(rows):
        left, top, shade = 0.0, 1.3 * number, _colours(np.array([label]))[0]
        for whole in row:
            inside = whole[:_MOST_IN_A_ROW]
            for place, example in enumerate(inside.tolist()):
                sides = (left + place, left + place + 1)
                sheet.imshow(_square(images[example]), extent=(*sides, top + 1, top))
                if examples.labels[example] >= 0:
                    sheet.hlines(top + 1.1, *sides, color=shade, linewidth=3)
            sheet.add_patch(Rectangle((left, top), len(inside), 1, fill=False, color=shade, lw=1.5))
            left += len(inside) + 0.4
            if len(whole) > len(inside):
                sheet.text(left, top + 0.5, f"+{len(whole) - len(inside)} more", va="center")
    titles = ["no class" if label < 0 else _short(names[label]) for label, _ in rows]
    sheet.set_yticks(1.3 * np.arange(len(rows)) + 0.5, titles)
    sheet.set(xlim=(-0.1, width), ylim=(1.3 * len(rows), -0.1), xticks=[], frame_on=False)
    sheet.set_aspect("auto")  # With a fixed aspect, the layout cuts off the titles.
    sheet.tick_params(length=0)
    return figure
