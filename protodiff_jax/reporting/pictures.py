"""Pictures of one task: t-SNE maps, Grad-CAM and clusters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image, ImageOps
from scipy.spatial.distance import cdist

from protodiff_jax.reporting.figures import GREY, colour, new_figure

_SIDE = 96
_MOST_IN_A_ROW = 20


class Points(NamedTuple):
    """Vectors and their classes; −1 for none."""

    vectors: np.ndarray
    labels: np.ndarray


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


def _legend(figure: Figure, markers: dict[str, str]) -> None:
    style = {"linestyle": "", "color": "#444", "markersize": 8}
    handles = [Line2D([], [], marker=each, **style) for each in markers.values()]  # type: ignore[arg-type]
    figure.legend(
        handles, [*markers], loc="outside lower center", ncols=len(markers), frameon=False
    )


def paths_picture(
    support: Points,
    queries: Points,
    vanilla: np.ndarray,
    overfitted: np.ndarray,
    path: np.ndarray,
    times: np.ndarray,
    accuracies: np.ndarray,
) -> Figure:
    """A t-SNE of the task with each prototype's way from noise, and the accuracy on the way.

    `accuracies` are under the vanilla prototypes, the overfitted ones, and then each step's.
    """
    way = len(vanilla)
    groups = [support.vectors, queries.vectors, vanilla, overfitted, *path]
    shots, dots, means, targets, *steps = tsne([_unit(group) for group in groups])
    figure, ((plane, chart),) = new_figure(1, 2, 4.8, 4.4, widths=(3, 2))
    classes = _colours(np.arange(way))
    plane.scatter(*dots.T, 14, _colours(queries.labels), alpha=0.4, linewidths=0)
    plane.scatter(*shots.T, 30, _colours(support.labels), marker="s", alpha=0.8, linewidths=0)
    for number, walk in enumerate(np.stack(steps, axis=1)):
        plane.plot(*walk.T, ".-", color=classes[number], linewidth=1.2)
    plane.scatter(*steps[0].T, 70, classes, marker="x")
    for points, marker, size in ((targets, "P", 110), (steps[-1], "*", 240)):
        plane.scatter(*points.T, size, classes, marker=marker, edgecolors="black", zorder=3)
    plane.scatter(*means.T, 260, "none", marker="^", edgecolors="black", zorder=4)
    plane.set_title("Prototypes on their way from noise (t-SNE)")
    plane.set_axis_off()
    chart.plot(times, accuracies[2:], ".-", color="black", label="diffused")
    chart.axhline(accuracies[0], color=GREY, linestyle="--", label="vanilla")
    chart.axhline(accuracies[1], color=GREY, linestyle=":", label="overfitted")
    chart.set(title="Accuracy on this task (%)", xlabel="Diffusion time t")
    chart.set_ylim(top=min(chart.get_ylim()[1], 101))
    chart.invert_xaxis()
    chart.legend(edgecolor="none")
    markers = {"query": ".", "support": "s", "noise": "x", "diffused": "*"}
    _legend(figure, markers | {"vanilla": "^", "overfitted": "P"})
    return figure


def _square(image: Image.Image) -> np.ndarray:
    return np.asarray(ImageOps.fit(image, (_SIDE, _SIDE), Image.Resampling.BICUBIC))


def cam_picture(images: Sequence[Image.Image], maps: dict[str, np.ndarray]) -> Figure:
    """A row for each query, and a column for each entry of `maps`, scaled to its own greatest."""
    figure, axes = new_figure(len(images), 1 + len(maps), 1.2, 1.3)
    for number, (row, image) in enumerate(zip(axes, images, strict=True)):
        square = _square(image)
        row[0].imshow(square)
        for panel, heats in zip(row[1:], maps.values(), strict=True):
            heat = np.float32(heats[number] / max(heats[number].max(), 1e-12))
            smooth = Image.fromarray(heat).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
            panel.imshow(square.mean(-1), cmap="gray", vmin=0, vmax=255)
            panel.imshow(np.asarray(smooth), cmap="inferno", vmin=0, vmax=1, alpha=0.6)
    for panel in axes.flat:
        panel.set_axis_off()
    for panel, title in zip(axes[0], ["query", *maps], strict=True):
        panel.set_title(
            title.replace(", ", "\n").replace("=", "\n= " if len(title) > 16 else "="), size=9
        )
    return figure


def nearest_clusters(examples: Points, clusters: Points) -> np.ndarray:
    """Each example's nearest cluster, of those that it may join: its class's, or any if none.

    >>> examples = Points(np.array([[0.0], [0.0]]), np.array([1, -1]))
    >>> nearest_clusters(examples, Points(np.array([[1.0], [9.0]]), np.array([0, 1]))).tolist()
    [1, 0]
    """
    allowed = (examples.labels[:, None] < 0) | (examples.labels[:, None] == clusters.labels)
    return np.where(allowed, cdist(examples.vectors, clusters.vectors), np.inf).argmin(1)


def clusters_picture(examples: Points, clusters: Points) -> Figure:
    """A t-SNE of the examples, each joined to its nearest cluster."""
    members = nearest_clusters(examples, clusters)
    dots, centres = tsne([examples.vectors, clusters.vectors])
    figure, ((plane,),) = new_figure(1, 1, 6.4, 4.8)
    colours = _colours(clusters.labels)
    for dot, member, label in zip(dots, members, examples.labels, strict=True):
        plane.plot(*np.stack([dot, centres[member]]).T, color=colours[member], linewidth=0.7)
        plane.plot(*dot, "o" if label < 0 else "s", color=colours[member], markersize=5)
    plane.scatter(*centres.T, 260, facecolors="none", edgecolors=colours, linewidths=1.5)
    labelled = int((clusters.labels >= 0).sum())
    plane.set_title(
        f"{labelled} labelled and {len(centres) - labelled} unlabelled clusters (t-SNE)"
    )
    plane.set_axis_off()
    _legend(figure, {"support": "s", "unlabelled": "o", "cluster": r"$\bigcirc$"})
    return figure


def members_picture(images: Sequence[Image.Image], examples: Points, clusters: Points) -> Figure:
    """The images of each class in a row, cluster by cluster. The support is underlined."""
    members = nearest_clusters(examples, clusters)
    rows: list[tuple[int, list[np.ndarray]]] = []
    for cluster in sorted(
        {*members}, key=lambda each: (clusters.labels[each] < 0, clusters.labels[each])
    ):
        label, inside = (
            clusters.labels[cluster],
            np.flatnonzero(members == cluster)[:_MOST_IN_A_ROW],
        )
        if (
            not rows
            or rows[-1][0] != label
            or sum(map(len, rows[-1][1])) + len(inside) > _MOST_IN_A_ROW
        ):
            rows.append((label, []))
        rows[-1][1].append(inside)
    width = max(sum(len(inside) + 0.4 for inside in row) for _, row in rows)
    figure, ((sheet,),) = new_figure(1, 1, 1.2 + 0.45 * width, 0.2 + 0.6 * len(rows))
    for top, (label, row) in enumerate(rows):
        left, shade = 0.0, _colours(np.array([label]))[0]
        for inside in row:
            for place, example in enumerate(inside):
                box = (left + place, left + place + 1, 1.3 * top + 1, 1.3 * top)
                sheet.imshow(_square(images[example]), extent=box)
                if examples.labels[example] >= 0:
                    sheet.plot(
                        box[:2], [box[2] + 0.1] * 2, color=shade, linewidth=3, solid_capstyle="butt"
                    )
            corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * [len(inside), 1]
            sheet.plot(*(corners + [left, 1.3 * top]).T, color=shade)
            left += len(inside) + 0.4
    names = ["no class" if label < 0 else f"class {label + 1}" for label, _ in rows]
    sheet.set_yticks(1.3 * np.arange(len(rows)) + 0.5, names)
    sheet.set(xlim=(-0.1, width), ylim=(1.3 * len(rows), -0.1), xticks=[], frame_on=False)
    sheet.tick_params(length=0)
    return figure
