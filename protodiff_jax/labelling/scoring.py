"""Labels beside the true ones: accuracy, the worst classes and the confusions."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from protodiff_jax.data.images import digest
from protodiff_jax.errors import counted
from protodiff_jax.labelling.checks import interval

_LISTED = 5
# How often each (true, given) pair of labels occurs.
Tally = Counter[tuple[str, str]]


class Truth(NamedTuple):
    """The queries' true labels, and how many images the truth lists that cannot be scored."""

    labels: dict[Path, str]
    guesses: int
    not_queries: int


def match_truth(
    queries: Sequence[Path], listed: Mapping[Path, str], guesses: Collection[Path]
) -> Truth:
    """A query has the label of the same file, or of one with the same bytes. A guess is none."""
    labels = {
        os.path.realpath(file): label for file, label in listed.items() if file not in guesses
    }
    files = {query: os.path.realpath(query) for query in queries}
    others = labels.keys() - files.values()
    unlisted = [query for query, file in files.items() if file not in labels]
    if others and unlisted:
        by_content = {_content(file): file for file in sorted(others)}
        files |= {query: by_content.get(_content(query), "") for query in unlisted}
    found = {query: labels[file] for query, file in files.items() if file in labels}
    return Truth(found, len(guesses), len(labels.keys() - files.values()))


def describe(tally: Tally, classes: Collection[str], left_out: int) -> list[str]:
    """Sentences on the accuracy, and on where it is lost. It leaves out so many of the truth's."""
    count, sizes = tally.total(), Counter(true for true, _ in tally.elements())
    right = sum(tally[name, name] for name in sizes)
    low, high = interval(right / count, count)
    headline = (
        f"Accuracy: {100 * right / count:.1f}% on {counted(count, 'image', ',')} "
        f"(95% interval {low:.1f} to {high:.1f})"
    )
    if left_out:
        headline += f", leaving out {left_out:,} that the truth lists"
    lines = [f"{headline}."]
    shares = {name: tally[name, name] / size for name, size in sorted(sizes.items())}
    if worst := [name for name in sorted(shares, key=shares.__getitem__) if shares[name] < 1]:
        listed = (
            f"{name} ({tally[name, name]} of {sizes[name]} right)" for name in worst[:_LISTED]
        )
        lines.append(f"Worst classes: {', '.join(listed)}.")
        errors = [(pair, times) for pair, times in tally.most_common() if pair[0] != pair[1]]
        listed = (f"{true} taken for {given} ({n})" for (true, given), n in errors[:_LISTED])
        lines.append(f"Commonest confusions: {', '.join(listed)}.")
    if strangers := sorted(sizes.keys() - classes):
        lines.append(
            f"The truth has {counted(len(strangers), 'class')} that the classifier lacks, such as "
            f"{strangers[0]!r}. Their images count as wrong."
        )
    return lines


def _content(file: str | Path) -> object:
    try:
        return digest(Path(file))
    except OSError:  # It then equals no other file.
        return file
