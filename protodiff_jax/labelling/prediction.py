"""From image files to a labeller, a table of labels, a score and a page."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from protodiff_jax.errors import counted
from protodiff_jax.hub.features import embed_files, stream_files
from protodiff_jax.labelling import related, scoring
from protodiff_jax.labelling.labeller import Labeller, pool_rows
from protodiff_jax.labelling.page import Card
from protodiff_jax.labelling.related import MOST_NAMED, THUMBNAILS, Seen, are_among

UNKNOWN = "unknown"
COLUMNS = ("path", "label", "confidence", "alternative")
# Below this weight, the names change hardly any answer.
_NOTICEABLE_WEIGHT = 0.05


class Answer(NamedTuple):
    """A query's label, the class that came next, and whether the labeller has learnt from it."""

    path: Path
    label: str
    confidence: float
    alternative: str
    in_support: bool


def learn_files(
    labeller: Labeller,
    support: Mapping[Path, str],
    classes: Sequence[str],
    unlabelled: Sequence[Path],
) -> Labeller:
    """The labeller with these added to it. Unlabelled files that cannot be read are skipped."""
    _, embedder = labeller.open(with_pool=bool(unlabelled))
    assert embedder is not None
    seen = related.see(embedder, [*support]) if support else related.NOTHING
    labels = np.array([*support.values()], str)
    if labeller.classes.dtype.kind in "iu" and all(map(str.isdecimal, labels)):
        labels = labels.astype(int)  # It was fitted from Python, with numbers as labels.
    used = [unlabelled[row] for row in pool_rows(len(unlabelled))]
    pool = [rows for _, rows in stream_files(embedder, used, skip_broken=True)]
    return labeller.learn(seen, labels, classes, np.concatenate(pool) if pool else None)


def summary(labeller: Labeller) -> str:
    """What was learnt, from what."""
    method, embedder = labeller.open()
    assert embedder is not None
    classes = len(labeller.classes)
    if not len(labeller.labels):
        return f"Learnt {classes:,} classes from their names alone, with {embedder.name}."
    images = f"{len(labeller.labels):,} labelled"
    if len(labeller.unlabelled):
        images += f" and {len(labeller.unlabelled):,} unlabelled"
    text = (
        f"Learnt {classes:,} classes from {images} images, with {method.name} on {embedder.name}."
    )
    if bare := classes - len(labeller.shown):
        return f"{text} It knows {counted(bare, 'class', ',')} by name alone."
    if not labeller.naming:
        return text
    if labeller.naming.weight < _NOTICEABLE_WEIGHT:
        return f"{text} The classes' names say little about these images."
    return f"{text} The classes' names count as evidence too."


def verdict(labeller: Labeller) -> str:
    """How the support fares when held out."""
    review = labeller.review
    if not review:
        has = "one image a class" if labeller.fitted else "names alone"
        return f"With {has} the support has no accuracy to report, and confidence is rough."
    kind = "Leave-one-out" if review.one_at_a_time else "Cross-validated"
    return f"{kind} accuracy: {review.accuracy:.1f}% on {review.examples:,} support images."


def suspects(labeller: Labeller, files: Sequence[Path]) -> dict[Path, str]:
    """Of the files that are the labeller's last examples, those that look like another class."""
    first, shown = len(labeller.labels) - len(files), labeller.classes[labeller.shown]
    pairs = labeller.review.suspects if labeller.review else []
    return {files[row - first]: str(shown[likelier]) for row, likelier in pairs if row >= first}


def describe_suspects(found: Mapping[Path, str]) -> list[str]:
    """A line for each of the worst."""
    lines = [f"Perhaps mislabelled: {file} looks like {label}." for file, label in found.items()]
    if len(lines) > MOST_NAMED:
        lines[MOST_NAMED:] = [f"And {len(lines) - MOST_NAMED:,} more, which --report shows."]
    return lines


def answers(
    labeller: Labeller, queries: Sequence[Path], false_alarms: float | None, check: bool
) -> Iterator[Answer]:
    """Labels the files that can be read. To `check` is to look for each in the support."""
    embedder, names = labeller.open()[1], [*map(str, labeller.classes)]
    assert embedder is not None
    limit = None if false_alarms is None else labeller.novelty_limit(false_alarms)
    for paths, features in stream_files(embedder, queries, skip_broken=True):
        chances = labeller.probabilities(features)
        ranked = np.argsort(-chances, axis=1, kind="stable")[:, :2]
        strange = known = np.zeros(len(paths), bool)
        if limit is not None:
            strange = labeller.novelty(features) > limit
        if check:
            known = are_among(Seen.of(features, embed_files(THUMBNAILS, paths)), labeller.support)
        for row, (path, (best, second)) in enumerate(zip(paths, ranked, strict=True)):
            if strange[row]:
                yield Answer(path, UNKNOWN, 0.0, names[best], known[row])
            else:
                yield Answer(path, names[best], chances[row, best], names[second], known[row])


def score(
    given: Sequence[Answer], truth: Mapping[Path, str], labeller: Labeller, may_be_unknown: bool
) -> tuple[scoring.Tally, list[str]]:
    """The tally of the answers that can be scored, and sentences on it and on the others."""
    classes = set(map(str, labeller.classes))
    if may_be_unknown:
        classes.add(UNKNOWN)
    judged = [answer for answer in given if answer.path in truth]
    pairs = ((truth[answer.path], answer.label) for answer in judged if not answer.in_support)
    tally = Counter(
        (UNKNOWN if may_be_unknown and true not in classes else true, label)
        for true, label in pairs
    )
    lines = scoring.describe(tally, classes) if tally else ["There is no accuracy to report."]
    for count, reason in (
        (len(judged) - tally.total(), "also in the support"),
        (len(given) - len(judged), "with no true label"),
    ):
        if count:
            lines.append(f"Not scored: {counted(count, 'image', ',')} {reason}.")
    return tally, lines


def cards(
    given: Sequence[Answer],
    support: Mapping[Path, str],
    doubted: Mapping[Path, str],
    truth: Mapping[Path, str],
    classes: Sequence[str],
) -> list[Card]:
    """For the page: the doubted examples, the others, and then the answers, least certain first."""
    examples = [
        Card(file, support[file], guess=doubted.get(file)) for file in {**doubted, **support}
    ]
    return examples + [
        Card(
            path,
            guess=label if label in classes else None,
            confidence=round(float(confidence), 4),
            alternative=alternative,
            group=label,
            truth=truth.get(path),
        )
        for path, label, confidence, alternative, known in sorted(given, key=lambda each: each[2])
        if not known
    ]
