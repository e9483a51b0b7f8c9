"""Labels beside the true ones: accuracy, the worst classes and the confusions."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from protodiff_jax.data.folders import order_classes
from protodiff_jax.errors import counted

_LISTED = 5
# How many classes a confusion matrix shows.
MOST_IN_MATRIX = 40
# How often each (true, given) pair of labels occurs.
Tally = Counter[tuple[str, str]]


def match_truth(queries: Sequence[Path], truth: Mapping[Path, str]) -> dict[Path, str]:
    """The true label of each query that has one: it is the same file, or has the same bytes."""
    labels = {os.path.realpath(file): label for file, label in truth.items()}
    real = {query: os.path.realpath(query) for query in queries}
    found = {query: labels[file] for query, file in real.items() if file in labels}
    others = labels.keys() - real.values()
    if others and len(found) < len(queries):
        by_content = {_digest(file): labels[file] for file in sorted(others)}
        rest = {query: _digest(real[query]) for query in queries if query not in found}
        found |= {query: by_content[key] for query, key in rest.items() if key in by_content}
    return found


def interval(right: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy, in %.

    >>> [round(end, 1) for end in interval(8, 10)]
    [49.0, 94.3]
    """
    from scipy.stats import binomtest  # It is slow to import, and only --truth needs it.

    low, high = binomtest(right, count).proportion_ci(method="wilson")
    return float(100 * low), float(100 * high)


def describe(tally: Tally, classes: Collection[str]) -> list[str]:
    """Sentences on the accuracy, and on where it is lost."""
    count, sizes = tally.total(), Counter(true for true, _ in tally.elements())
    right = sum(tally[name, name] for name in sizes)
    low, high = interval(right, count)
    lines = [
        f"Accuracy: {100 * right / count:.1f}% on {counted(count, 'image', ',')} "
        f"(95% interval {low:.1f} to {high:.1f})."
    ]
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


def matrix(tally: Tally) -> tuple[list[str], list[list[int]]]:
    """Classes, and a row of counts for each as the truth. Of many it takes the most confused."""
    errors = Counter({name: 0 for pair in sorted(tally) for name in pair})
    errors.update(name for pair in tally.elements() if pair[0] != pair[1] for name in pair)
    classes = order_classes(name for name, _ in errors.most_common(MOST_IN_MATRIX))
    return classes, [[tally[true, given] for given in classes] for true in classes]


def _digest(file: str) -> bytes | str:
    try:
        with open(file, "rb") as opened:
            return hashlib.file_digest(opened, "sha256").digest()
    except OSError:
        return file
