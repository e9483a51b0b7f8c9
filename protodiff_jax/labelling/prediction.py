"""From image files to a labeller, a table of labels and a score."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from protodiff_jax.data.labelled import Labelled
from protodiff_jax.errors import counted
from protodiff_jax.hub.features import embed_files, stream_files
from protodiff_jax.labelling import checks, scoring
from protodiff_jax.labelling.evidence import NAMES
from protodiff_jax.labelling.labeller import MOST_NAMED, Labeller, pool_rows
from protodiff_jax.labelling.related import have_copies
from protodiff_jax.labelling.seen import CHECK, CHOSEN, GIVEN, GUESSED, LOOKS, NOTHING, Seen, see
from protodiff_jax.mixing.method import SHIFT_NOTICE

UNKNOWN = "unknown"
COLUMNS = ("path", "label", "confidence", "alternative")


class Answer(NamedTuple):
    """A query's label, the class that came next, and whether the labeller has learnt from it."""

    path: Path
    label: str
    confidence: float
    alternative: str
    in_support: bool


def learn_files(
    labeller: Labeller,
    support: Labelled,
    classes: Sequence[str],
    unlabelled: Sequence[Path],
) -> Labeller:
    """The labeller with these added to it. Unlabelled files that cannot be read are skipped."""
    _, embedder = labeller.open(with_pool=bool(unlabelled))
    assert embedder is not None
    files = list(support.labels)
    seen = see(embedder, files) if files else NOTHING
    seen = seen._replace(roles=roles_of(support, files))
    labels = np.array([*support.labels.values()], str)
    has_numbers = len(labeller.classes) and labeller.classes.dtype.kind in "iu"
    if has_numbers and all(map(str.isdecimal, labels)):
        labels = labels.astype(int)  # It was fitted from Python, with numbers as labels.
    used = [unlabelled[row] for row in pool_rows(len(unlabelled), embedder.width)]
    pool = [rows for _, rows in stream_files(embedder, used, skip_broken=True)]
    return labeller.learn(seen, labels, classes, np.concatenate(pool) if pool else None)


def roles_of(support: Labelled, files: Sequence[Path]) -> np.ndarray:
    """How each of these files came by its label, as `Seen` keeps it."""
    roles = dict.fromkeys(support.chosen, CHOSEN) | dict.fromkeys(support.checks, CHECK)
    roles |= dict.fromkeys(support.guesses, GUESSED)
    return np.array([roles.get(file, GIVEN) for file in files], np.uint8)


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
    return text


def reliance(labeller: Labeller) -> list[str]:
    """A line on each source's share of the weights, if there are several."""
    weights: dict[str, float] = defaultdict(float)
    for source in labeller.sources:
        weights[source.name] += source.weight
    if weights and labeller.naming:
        weights[NAMES] = labeller.naming.weight
    if len(weights) < 2:
        return []
    total, ranked = sum(weights.values()), sorted(weights, key=weights.__getitem__, reverse=True)
    return [f"Relied on: {', '.join(f'{name} {weights[name] / total:.0%}' for name in ranked)}."]


def verdict(labeller: Labeller, waiting: float = math.inf) -> str:
    """How the support fares when held out, or its checks do for so many `waiting` images."""
    if found := checks.estimate(labeller, waiting):
        return (
            f"{found.sentence()}\n"
            f"That is a 95% interval, from {counted(found.checks, 'check', ',')}. Four times as "
            "many would about halve it."
        )
    if (labeller.support.roles == CHOSEN).any():
        return (
            "Chosen examples are no fair sample, so they give no accuracy. For one, label images "
            "that are drawn at random: choose --support=LABELS --count=30 --checks=30."
        )
    review, guesses = labeller.review, int(labeller.support.guessed.sum())
    rough = "the support has no accuracy to report, and confidence is rough."
    if guesses:
        return (
            f"With {counted(guesses, 'guess', ',')} among its labels {rough} In the table, delete "
            "the confidence of the rows that you have checked, and the labels of the others."
        )
    if not labeller.sources:
        return f"With names alone {rough}"
    if len(labeller.labels) == len(labeller.shown):
        return f"With one image a class {rough}"
    if SHIFT_NOTICE in labeller.notices:
        return f"Since the unlabelled images are unlike it, {rough}"
    if not review and labeller.tuned_on(labeller.support).any():
        return (
            "The encoder was tuned on these examples, so they give no accuracy. That of tune "
            "holds, or give other images as --truth."
        )
    if not review:
        return f"With so few unrelated images in a class {rough} Add images that are unlike these."
    kind = "Leave-one-out" if review.one_at_a_time else "Cross-validated"
    return f"{kind} accuracy: {review.accuracy:.1f}% on {review.examples:,} support images."


def accepted(
    labeller: Labeller, precision: float | None, waiting: float, cure: str
) -> tuple[float, list[str]]:
    """The confidence from which guesses are accepted, and a sentence if none can be.

    `waiting` images have no label. `cure` tells how to add checks, with {0} for their number.
    """
    if precision is None:
        return -math.inf, []
    least, needed = checks.acceptance(labeller, precision)
    if least < math.inf:
        return least, []
    count, right = len(checks.outcomes(labeller)[0]), f"right {100 * precision:g}% of the time"
    if needed is None or needed - count >= waiting:
        return least, [
            f"The checks show no guesses to be {right}. Label more images, or accept less."
        ]
    return least, [
        f"To show that guesses are {right}, about {needed:,} checks are needed, and there are "
        f"{count:,}. {cure.format(needed - count)}"
    ]


def suspects(labeller: Labeller) -> dict[Path, str]:
    """Of the files that the labeller has just learnt from, those that look like another class."""
    files, shown = labeller.support.names, labeller.classes[labeller.shown]
    pairs = labeller.review.suspects if labeller.review else []
    return {files[row]: str(shown[likelier]) for row, likelier in pairs if files[row]}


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
            seen = Seen.of(features, embed_files(LOOKS, paths), paths)
            known = have_copies(seen, labeller.support) | labeller.tuned_on(seen)
        for row, (path, (best, second)) in enumerate(zip(paths, ranked, strict=True)):
            if strange[row]:
                yield Answer(path, UNKNOWN, 0.0, names[best], known[row])
            else:
                yield Answer(path, names[best], chances[row, best], names[second], known[row])


def score(
    given: Sequence[Answer], truth: scoring.Truth, labeller: Labeller, may_be_unknown: bool
) -> tuple[dict[Path, str], list[str]]:
    """The true labels of the answers that can be scored, and sentences on those and the others."""
    classes = set(map(str, labeller.classes))
    if may_be_unknown:
        classes.add(UNKNOWN)
    judged = [answer for answer in given if answer.path in truth.labels]
    tally: scoring.Tally = Counter()
    truths = {}
    for answer in judged:
        true = truth.labels[answer.path]
        if may_be_unknown and true not in classes:
            true = UNKNOWN
        if not answer.in_support:
            truths[answer.path] = true
            tally[true, answer.label] += 1
    left_out = {
        "that could not be read": len(truth.labels) - len(judged),
        "also in the support": len(judged) - tally.total(),
        "with only a guess as the truth": truth.guesses,
        "not among the queries": truth.not_queries,
    }
    lines = ["There is no accuracy to report."]
    if tally:
        lines = scoring.describe(tally, classes, sum(left_out.values()))
    for reason, count in (left_out | {"with no true label": len(given) - len(judged)}).items():
        if count:
            lines.append(f"Not scored: {counted(count, 'image', ',')} {reason}.")
    return truths, lines
