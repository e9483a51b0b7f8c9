"""`protodiff cluster`: groups a collection, with no number of groups given."""

import argparse
import logging
import math
import sys
from typing import TYPE_CHECKING

from protodiff_jax.cli.flags import add_encoder_flags, claim_outputs, user_path
from protodiff_jax.errors import UserError, counted

if TYPE_CHECKING:
    import numpy as np

_MOST_NAMED = 20

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    add_encoder_flags(parser, required=False, default="facebook/dinov2-small:layers")
    add = parser.add_argument
    add("--data", required=True, metavar="PATH", help="images, a data set, or .npz features")
    add("--label-column", metavar="NAME", help="a table's column of labels, if two could be it")
    add("--split", metavar="NAME", help="this split of a data set only (default: all)")
    for flag, metavar, meaning in (
        ("--out", "FILE.csv", "gets path,cluster (default: standard output)"),
        ("--typical", "FILE.csv", "gets each cluster's most typical example, and its size"),
        ("--report", "FILE.html", "a page that shows the clusters"),
    ):
        add(flag, type=user_path, metavar=metavar, help=meaning)
    add(
        "--coarseness",
        type=float,
        default=1.0,
        metavar="FACTOR",
        help="above 1 for fewer and larger clusters, below 1 for more; try 1.1 or 0.9 first",
    )


def run(arguments: argparse.Namespace) -> None:
    """Writes each example's cluster, and scores the clusters against any labels."""
    if not 0 < arguments.coarseness < math.inf:
        raise UserError(f"--coarseness is {arguments.coarseness}. Give a number above 0.")
    claim_outputs(arguments, ("out", "typical", "report"), arguments.data)

    from protodiff_jax.cli.collection import check_showable, load
    from protodiff_jax.files import write_csv
    from protodiff_jax.imp import clustering

    collection = load(arguments, labelled=True)
    check_showable(collection, arguments)
    features, paths, labels = collection[:3]
    clusters = clustering.cluster(features, arguments.coarseness).clusters
    write_csv(arguments.out, ("path", "cluster"), zip(paths, clusters.tolist(), strict=True))
    members = _most_typical_first(clustering.standardise(features), clusters)
    typical = [(paths[rows[0]], number, len(rows)) for number, rows in enumerate(members)]
    for path, number, size in typical[:_MOST_NAMED]:
        logger.info("Cluster %d has %s. Most typical: %s", number, counted(size, "example"), path)
    if arguments.typical:
        write_csv(arguments.typical, ("path", "cluster", "size"), typical)
    lines = [f"Examples: {len(paths):,}. Clusters: {len(members):,}."]
    if known := [row for row, label in enumerate(labels) if label]:
        names = [labels[row] for row in known]
        scores = clustering.agreement(names, clusters[known])
        figures = ", ".join(f"{name} {value:.3f}" for name, value in scores.items())
        lines.append(f"Labelled examples: {len(known):,}. Classes: {len(set(names)):,}. {figures}")
    # Standard output carries the table itself when no file does.
    print("\n".join(lines), file=sys.stdout if arguments.out else sys.stderr)
    if arguments.report:
        from protodiff_jax.app.report import Card, Section, write_report

        sections = []
        for number, (first, *others) in enumerate(members):
            cards = [Card(paths[first], note="Most typical"), *(Card(paths[x]) for x in others)]
            sections.append(Section(f"Cluster {number}", cards))
        write_report(arguments.report, "Clusters", lines, {"Clusters": sections}, collection.read)


def _most_typical_first(points: "np.ndarray", clusters: "np.ndarray") -> list["np.ndarray"]:
    """Each cluster's rows, by their distance from its mean."""
    import numpy as np

    members = np.split(np.argsort(clusters, kind="stable"), np.bincount(clusters).cumsum()[:-1])
    offsets = (points[rows] - points[rows].mean(0) for rows in members)
    orders = (np.einsum("ij,ij->i", each, each).argsort(kind="stable") for each in offsets)
    return [rows[order] for rows, order in zip(members, orders, strict=True)]
