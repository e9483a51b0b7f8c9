"""The last steps, each as a job: accept guesses, sort images, and save, tune or export."""

import math
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path

import numpy as np

from protodiff_jax.app.session import Session
from protodiff_jax.app.table import Mark
from protodiff_jax.data.images import digest
from protodiff_jax.errors import UserError, counted, lookup
from protodiff_jax.files import claim
from protodiff_jax.labelling import checks, prediction, queue, saving, sorting, tuning
from protodiff_jax.labelling.labeller import Labeller


def accept(session: Session, text: str) -> str:
    """Labels the images whose guesses the checks show to be right this often."""
    try:
        precision = float(text.replace(",", "."))
        checks.check_precision(precision)
    except ValueError as error:
        raise UserError("Give a share between 0 and 1, as in 0.95.") from error
    labeller, adviser = _fitted(session), session.adviser
    if len(adviser.features) < len(session.images.files):
        raise UserError("Some images are still being encoded. Wait until that is done.")
    numbers, cure = adviser.without_own_label(), "Label {0} more under Check."
    least, refusal = prediction.accepted(labeller, precision, len(numbers), cure)
    if least == math.inf:
        return refusal[0]
    found = queue.guesses(labeller, adviser.features, numbers)
    sure = {
        session.images.files[number]: Mark(str(label), guess=True, confidence=f"{confidence:.4f}")
        for number, label, confidence in zip(
            numbers, labeller.classes[found.best], found.confidence, strict=True
        )
        if confidence >= least
    }
    count = session.sheet.accept(sure)
    left = len(adviser.without(session.sheet.table.marks))
    return f"Accepted {counted(count, 'guess', ',')}, and left {left:,} for review under Label."


def sort(session: Session, text: str) -> str:
    """Copies the images into class folders."""
    folder, marks = _path(text), session.sheet.table.marks
    sorting.check_folder(folder, session.images.path)
    files = sorted(session.images.files[n] for n in session.adviser.without(encoded=False))
    labels = {Path(file): marks[file].label if file in marks else None for file in files}
    outcome = sorting.sort_images(labels, folder, filter(None, session.sheet.classes))
    return " ".join(outcome.sentences(folder))


def save(session: Session, text: str) -> str:
    """Writes the classifier as `predict --save` does."""
    file, labeller = saving.file_of(_path(text)), _fitted(session)
    _write(session, labeller, file, saving.save)
    return f"Saved. Use it with: protodiff predict --model={shlex.quote(str(file))} --query=PATH"


def export(session: Session, text: str) -> str:
    """Writes an ONNX file, or else a folder that holds the encoder too."""
    path, labeller = _path(text), _fitted(session)
    if path.suffix.lower() == ".onnx":
        from protodiff_jax.onnx_export import writing

        claim(path)
        writing.write(labeller, path)
        return f"Wrote {path}. ONNX Runtime gives the classifier's answers with it."
    _check_outside(session, path)
    _write(session, labeller, path / saving.IN_FOLDER, saving.export)
    return f"Wrote {path}. Copy it to any machine, and give it as --model."


def tune(session: Session, text: str) -> str:
    """Tunes the first encoder on the user's own labels but the checks, and uses it if it helps."""
    folder, encoder = _path(text), session.first.encoder
    if encoder is None:
        raise UserError("A workdir's encoder cannot be tuned. Start the app with --encoder.")
    _check_outside(session, folder)
    marks = {n: mark for n, mark in session.adviser.refit().marks.items() if not mark.check}
    labels = np.array([mark.label for mark in marks.values()])
    if len(set(labels)) < 2:
        raise UserError("Label images of two classes or more first. Checks do not count.")
    outcome = tuning.tune(encoder, [Path(session.images.files[n]) for n in marks], labels, folder)
    # The examples were chosen, so these figures compare the encoders and say nothing more.
    if not outcome.tuned:
        return "Tuning did not clearly help, so the encoder stays as it is."
    assert outcome.before is not None and outcome.after is not None
    session.use(Labeller(encoder=folder))
    return (
        f"Tuning gained {outcome.after - outcome.before:.1f} points on held-out examples, and the "
        f"guesses now use it. Next time, start with --encoder={shlex.quote(str(folder))}."
    )


# For each job: what the page says meanwhile, its work, and the end of the path that is offered.
JOBS: dict[str, tuple[str, Callable[[Session, str], str], str]] = {
    "accept": ("Accepting guesses…", accept, ""),
    "sort": ("Copying the images…", sort, "-sorted"),
    "save": ("Saving the classifier…", save, ".safetensors"),
    "tune": (f"Tuning, for {tuning.MINUTES:g} minutes at most. You can go on.", tune, "-encoder"),
    "export": ("Exporting the classifier…", export, "-classifier"),
}


def start(session: Session, name: str, text: str) -> None:
    """Starts a job with what the user typed into its field."""
    doing, work, _ = lookup(JOBS, name, "job")

    def run() -> str:
        try:
            return work(session, text)
        except UserError as error:  # The page has no flags.
            return re.sub(r"[^.]*(--model|--overwrite).*", " Give another name.", str(error))

    session.start(doing, run)


def offers(session: Session) -> dict[str, str]:
    """What each job's field holds at first. The paths are beside the collection."""
    paths = {name: f"{session.images.path}{ending}" for name, (*_, ending) in JOBS.items()}
    return paths | {"accept": "0.95"}


def _write(
    session: Session, labeller: Labeller, file: Path, write: Callable[[Labeller, Path], None]
) -> None:
    """What this session wrote may be replaced, even if a label has been taken away since."""
    with saving.locked(file):
        if not file.is_file() or digest(file) not in session.written:
            saving.check_keeps(labeller, file)
        write(labeller, file)
        session.written.add(digest(file))


def _fitted(session: Session) -> Labeller:
    labeller = session.adviser.refit().labeller
    if not labeller.sources:
        raise UserError("Label images of two classes or more first.")
    return labeller


def _path(text: str) -> Path:
    if not text.strip() or "\0" in text:
        raise UserError("Give a path.")
    return Path(os.path.abspath(os.path.expanduser(text.strip())))


def _check_outside(session: Session, folder: Path) -> None:
    if folder.resolve().is_relative_to(session.images.path):
        raise UserError(f"{folder} is within the collection. Give a folder outside it.")
