"""What the page is told: the state of the work, cards of images, and lists of them."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from protodiff_jax.app.adviser import Adviser
from protodiff_jax.app.session import Session
from protodiff_jax.errors import counted
from protodiff_jax.files import printable
from protodiff_jax.labelling import checks, groups, prediction, queue

Json = dict[str, Any]
# The page gets so many of the next images, to have them at hand.
_AHEAD = 6
# Below this % of changed guesses, more labels help little.
_SETTLED = 5.0
# Intervals that the page offers to reach, as ± points.
_NARROWER = (10, 5, 3, 2)


def state(session: Session, shown: Sequence[int]) -> Json:
    """All but the lists, with cards for the images that are `shown` and those that come next."""
    version, adviser, sheet = session.version, session.adviser, session.sheet
    numbers, marks, survey = session.images.numbers, sheet.table.marks, adviser.survey
    present = [mark for file, mark in marks.items() if file in numbers]
    sizes, own = Counter(mark.label for mark in present), sum(mark.own for mark in present)
    waiting, unjudged = adviser.without(marks), adviser.without_own_label(encoded=False)
    upcoming = _upcoming(adviser, waiting)
    drawn = queue.draw_checks(len(session.images.files), unjudged, _AHEAD).tolist()
    notices = [sheet.notice] if sheet.notice else []
    if broken := len(adviser.broken.intersection(numbers.values())):
        notices.append(f"{counted(broken, 'image', ',')} could not be read. The terminal has why.")
    if absent := len(marks) - len(present):
        notices.append(f"The table has {counted(absent, 'label', ',')} of no image that is here.")
    return {
        "version": version,
        "classes": [{"name": name, "size": sizes[name]} for name in sheet.classes],
        "images": len(numbers) - broken,
        "own": own,
        "accepted": len(present) - own,
        "encoded": [len(adviser.features), len(session.images.files)],
        "learnt": len(adviser.fit.marks),
        "queue": upcoming,
        "checks": drawn,
        "cards": _cards(adviser, [*dict.fromkeys([*shown, *upcoming])]),
        "doubted": len(_doubted(adviser)),
        "groups": sum(bool(np.isin(each, waiting).any()) for each in survey.new_groups),
        "accuracy": _accuracy(adviser, len(unjudged)),
        "settled": survey.change is not None and survey.change < _SETTLED,
        "progress": _progress(survey.change),
        "undo": bool(sheet.done),
        "redo": bool(sheet.undone),
        "job": printable(session.job),
        "busy": session.busy.locked(),
        "notices": notices,
        "problems": [*map(printable, session.problems())],
    }


def _upcoming(adviser: Adviser, waiting: np.ndarray) -> list[int]:
    """The queue; then, should it run out, any others; and last those that were put off."""
    is_open = ~np.isin(waiting, [*adviser.skipped])
    queued = np.array(adviser.survey.queue, int)
    if not len(queued) and is_open.any() and not adviser.fit.marks:
        return []  # The first image should be a typical one.
    order = [*queued[np.isin(queued, waiting[is_open])], *waiting[is_open][:_AHEAD]]
    return [*dict.fromkeys(map(int, [*order, *waiting[~is_open][:_AHEAD]]))][:_AHEAD]


def _cards(adviser: Adviser, numbers: list[int]) -> dict[int, Json]:
    images, table, labeller = adviser.images, adviser.sheet.table, adviser.fit.labeller
    cards: dict[int, Json] = {}
    doubted = _doubted(adviser)
    for number in numbers:
        file = images.files[number]
        mark, name = table.mark(file), printable(os.path.relpath(file, images.path))
        cards[number] = {"path": name, "label": mark.label, "accepted": mark.guess}
        cards[number] |= {"check": mark.check, "doubt": doubted.get(number)}
    encoded = len(adviser.features)
    guessed = [n for n in numbers if n < encoded and not table.mark(images.files[n]).own]
    if labeller.sources and guessed:
        features, names = adviser.features[guessed], labeller.classes.tolist()
        found = queue.guesses(labeller, features)
        nearest = queue.nearest_examples(labeller, features, found.best.tolist())
        for row, number in enumerate(guessed):
            examples = map(str, labeller.support.names[nearest[row]])
            cards[number] |= {
                "guess": names[found.best[row]],
                "confidence": float(found.confidence[row]),
                "alternative": names[found.second[row]],
                "reasons": [images.numbers[file] for file in examples if file in images.numbers],
            }
    return cards


def _doubted(adviser: Adviser) -> dict[int, str]:
    """Examples that look like another class. No check is among them: it would bias the estimate."""
    numbers, table, found = adviser.images.numbers, adviser.sheet.table, {}
    for path, likelier in prediction.suspects(adviser.fit.labeller).items():
        mark = table.mark(str(path))
        if str(path) in numbers and mark.own and not mark.check and mark.label != likelier:
            found[numbers[str(path)]] = likelier
    return found


def _accuracy(adviser: Adviser, waiting: int) -> Json | None:
    found = checks.estimate(adviser.fit.labeller, waiting) if waiting else None
    if found is None:
        return None
    basis = counted(found.checks, "check", ",")
    advice = f"That is for the images that you have not labelled, from {basis}."
    for half_width in _NARROWER:
        is_wider = found.high - found.low > 2 * half_width
        if is_wider and (more := found.more_checks(half_width, waiting)):
            advice += f" About {more:,} more would narrow its 95% interval to ± {half_width}."
            break
    return {"figure": found.sentence(), "advice": advice}


def _progress(change: float | None) -> str:
    if change is None:
        return ""
    verdict = "help little" if change < _SETTLED else "may still help"
    return f"The last quarter of your labels changed {change:.0f}% of the guesses: more {verdict}."


def guessed(adviser: Adviser) -> list[Json]:
    """For each class, the images with no label that are taken for it, the least certain first."""
    labeller, waiting = adviser.fit.labeller, adviser.without(adviser.sheet.table.marks)
    if not labeller.sources or not len(waiting):
        return []
    found = queue.guesses(labeller, adviser.features, waiting)
    order = np.argsort(found.confidence, kind="stable")
    pairs = zip(labeller.classes[found.best[order]].tolist(), waiting[order].tolist(), strict=True)
    return [each | {"accept": each["title"]} for each in _by_class(adviser, pairs)]


def labelled(adviser: Adviser) -> list[Json]:
    """The examples that look wrong, and then each class's images, the user's latest first."""
    numbers, marks, doubted = adviser.images.numbers, adviser.sheet.table.marks, _doubted(adviser)
    files = sorted(marks, key=lambda file: marks[file].own)[::-1]
    pairs = [(marks[file].label, numbers[file]) for file in files if file in numbers]
    first = [{"title": "Labels that look wrong", "images": [*doubted]}] if doubted else []
    return first + _by_class(adviser, (pair for pair in pairs if pair[1] not in doubted))


def grouped(adviser: Adviser) -> list[Json]:
    """The images with no label, in groups that look alike. Those like no class come first."""
    waiting, found = adviser.without(adviser.sheet.table.marks), []
    for members in adviser.survey.new_groups:
        if len(members := members[np.isin(members, waiting)]):
            found.append({"title": "Like no class yet", "images": members.tolist()})
            waiting = np.setdiff1d(waiting, members)
    for number, members in enumerate(groups.clusters(adviser.features, waiting), 1):
        found.append({"title": f"Group {number}", "images": members.tolist()})
    return [each | {"group": True} for each in found]


def _by_class(adviser: Adviser, pairs: Iterable[tuple[str, int]]) -> list[Json]:
    members = defaultdict(list)
    for name, number in pairs:
        members[name].append(number)
    return [{"title": x, "images": members[x]} for x in adviser.sheet.classes if x in members]


LISTS = {"guesses": guessed, "labelled": labelled, "groups": grouped}
