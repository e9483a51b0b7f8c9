"""`protodiff predict`: labels for images, from a few examples, from names or from a saved model."""

import argparse
import dataclasses
import logging
import math
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from protodiff_jax.cli.flags import (
    add_encoder_flags,
    add_reader_flags,
    check_apart,
    claim_outputs,
    user_path,
)
from protodiff_jax.errors import UserError, counted

if TYPE_CHECKING:
    from protodiff_jax.data.labelled import Labelled
    from protodiff_jax.labelling.labeller import Labeller
    from protodiff_jax.labelling.prediction import Answer
    from protodiff_jax.labelling.scoring import Truth

_WHAT_BEST_OFFERS = (
    "--encoder=best adds a second encoder and reads the classes' names. It is more accurate, above "
    "all with one or two examples a class, for 0.8 GB of download and four times the time."
)
_TO_ADD_CHECKS = "Add some: choose --support=LABELS --count={0} --checks={0}."

logger = logging.getLogger(__name__)


class _Inputs(NamedTuple):
    support: "Labelled"
    classes: list[str]
    queries: list[Path]
    unlabelled: list[Path]
    truth: "Truth | None"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    add_encoder_flags(parser, required=False)
    add = parser.add_argument
    for flag, metavar, meaning in (
        ("--support", "PATH", "examples: a folder for each class, or a table of path,label"),
        ("--classes", "FILE.txt", "a class's name on each line; needs no example, and uses `best`"),
        ("--model", "FILE", "a classifier that was saved or exported; --support adds to it"),
        ("--query", "PATH", "what to label: an image, a folder, or a table with a path column"),
        ("--unlabelled", "PATH", "more images of these classes; it may be the query folder"),
        ("--truth", "PATH", "the queries' true labels, in the form of --support; prints a score"),
        ("--save", "FILE", "keep the classifier, for --model or FewShotClassifier.load"),
        ("--out", "FILE.csv", "where the labels go (default: standard output)"),
        ("--report", "FILE.html", "also write a page that shows the images with their labels"),
        ("--sort", "DIR", "also copy the queries into a folder for each class"),
    ):
        add(flag, metavar=metavar, help=meaning, type=user_path)
    add_reader_flags(parser)
    add(
        "--accept",
        type=float,
        metavar="PRECISION",
        help="keep the guesses that the support's checks show to be right this often, such as "
        "0.95, and mark the others for review",
    )
    add("--no-names", action="store_true", help="make no use of what the classes are called")
    add("--prompt", metavar="TEXT", help='a sentence for the names (default: "a photo of {}.")')
    add(
        "--method",
        metavar="NAME",
        help="default: the workdir's headline method, else weighed",
    )
    add(
        "--unknown",
        nargs="?",
        const=0.05,
        type=float,
        metavar="SHARE",
        help="answer 'unknown' for an image unlike every class, at the cost of this share of the "
        "others (0.05 if no share is given)",
    )


def run(arguments: argparse.Namespace) -> None:
    """Checks the files, learns, streams the queries' labels, and then scores and shows them."""
    _check_flags(arguments)

    from protodiff_jax.hub.names import DEFAULT_ENCODER
    from protodiff_jax.labelling import prediction

    labeller, inputs = _learn_and_save(arguments) if arguments.save else _learn(arguments)
    support, _, queries, _, truth = inputs
    notes = [prediction.summary(labeller), *prediction.reliance(labeller), *labeller.warnings()]
    for note in notes:
        logger.info("%s", note)
    # Standard output carries the table itself when no file does.
    stream = sys.stdout if arguments.out or not queries else sys.stderr
    own = _own_labels(support, queries)
    waiting = len(queries) - len(own) if own else math.inf
    notes.append(prediction.verdict(labeller, waiting))
    doubted = prediction.suspects(labeller)
    print(notes[-1], *prediction.describe_suspects(doubted), sep="\n", file=stream, flush=True)
    if arguments.save:
        logger.info("Saved the classifier as %s.", arguments.save)
    if not queries:
        return

    least, refusal = prediction.accepted(labeller, arguments.accept, waiting, _TO_ADD_CHECKS)
    answers, kept = _label(labeller, queries, arguments, own, least)
    skipped = len(queries) - len(answers)
    notes.append(
        f"Labelled {len(answers):,} of {counted(len(queries), 'image', ',')}"
        + (f"; {skipped:,} could not be read." if skipped else ".")
    )
    logger.info("%s", notes[-1])
    if finishing := [*refusal, *_finish(labeller, kept, own, arguments)]:
        print(*finishing, sep="\n", file=stream)
        notes += finishing
    truths: dict[Path, str] = {}
    if truth:
        truths, lines = prediction.score(answers, truth, labeller, arguments.unknown is not None)
        print(*lines, sep="\n", file=stream)
        notes += lines
    if arguments.report:
        from protodiff_jax.app import report

        views = report.prediction_views(answers, truths, support, doubted)
        report.write_report(arguments.report, "Predicted labels", notes, views)
    if not arguments.model and labeller.encoder == DEFAULT_ENCODER and not arguments.encoder:
        logger.info("%s", _WHAT_BEST_OFFERS)


def _check_flags(arguments: argparse.Namespace) -> None:
    if not (arguments.support or arguments.classes or arguments.model):
        raise UserError("Say what the classes are, with --support, --classes or --model.")
    needs_query = not arguments.save or any(
        vars(arguments)[key] for key in ("truth", "out", "report", "sort", "accept")
    )
    if needs_query and not arguments.query:
        raise UserError("Give the images to label as --query.")
    if arguments.unknown is not None and not 0 < arguments.unknown < 1:
        raise UserError(f"--unknown is {arguments.unknown}. Give a share between 0 and 1.")
    if arguments.accept is not None and not 0 < arguments.accept < 1:
        raise UserError(
            f"--accept is {arguments.accept}. Give a share between 0 and 1, as in 0.95."
        )
    if arguments.prompt is not None and (arguments.no_names or "{}" not in arguments.prompt):
        raise UserError('--prompt needs names on, and {} for a name, as in "a photo of {}".')
    read = [vars(arguments)[key] for key in ("support", "classes", "query", "unlabelled", "truth")]
    check_apart(arguments, ("out", "report", "save"), *read)
    claim_outputs(arguments, ("out", "report"), arguments.model)
    if arguments.sort:
        from protodiff_jax.labelling.sorting import check_folder

        check_folder(arguments.sort, *read)


def _learn_and_save(arguments: argparse.Namespace) -> tuple["Labeller", _Inputs]:
    from protodiff_jax.files import check_writable
    from protodiff_jax.labelling import saving

    file = saving.file_of(arguments.save)
    check_writable(file)
    with saving.locked(file):
        if not arguments.overwrite:
            saving.check_replaceable(file)
        labeller, inputs = _learn(arguments)
        if not arguments.overwrite:
            saving.check_keeps(labeller, file)
        saving.save(labeller, file)
    return labeller, inputs


def _learn(arguments: argparse.Namespace) -> tuple["Labeller", _Inputs]:
    from protodiff_jax.labelling.prediction import learn_files

    labeller = _start(arguments)
    inputs = _read_inputs(arguments, [*map(str, labeller.classes)])
    if inputs.support.labels or inputs.classes or inputs.unlabelled:
        labeller = learn_files(labeller, inputs.support, inputs.classes, inputs.unlabelled)
    if arguments.unknown is not None:
        labeller.novelty_limit(arguments.unknown)  # If it refuses, nothing has been written yet.
    return labeller, inputs


def _start(arguments: argparse.Namespace) -> "Labeller":
    """An empty labeller or the saved one, with the choices that the flags make."""
    from protodiff_jax.hub.names import DEFAULT_ENCODER, PLAIN_ENCODER
    from protodiff_jax.labelling import saving
    from protodiff_jax.labelling.labeller import Labeller
    from protodiff_jax.models.names import WEIGHED

    choices = {"method": arguments.method, "prompt": arguments.prompt}
    choices = {key: value for key, value in choices.items() if value is not None}
    if arguments.no_names:
        choices["names"] = False
    encoder, workdir = arguments.encoder, arguments.workdir
    if not arguments.model:
        if encoder is None and workdir is None:
            encoder = DEFAULT_ENCODER if arguments.method in (None, WEIGHED) else PLAIN_ENCODER
            if arguments.classes:
                encoder = "best"
        return Labeller(encoder=encoder, workdir=workdir, **choices)
    labeller = saving.load(arguments.model, encoder, workdir)
    if labeller.fingerprint is None:
        raise UserError(f"{arguments.model} was fitted on features. Use it from Python.")
    return dataclasses.replace(labeller, **choices).learn() if choices else labeller


def _read_inputs(arguments: argparse.Namespace, known: list[str]) -> _Inputs:
    from protodiff_jax.data.labelled import Labelled, read_class_names, read_images

    queries = read_images(arguments.query) if arguments.query else []
    classes = read_class_names(arguments.classes, known) if arguments.classes else []
    support = Labelled({}, frozenset())
    if arguments.support:
        support = _read_labelled(arguments, arguments.support, [*known, *classes])
        # Checks vouch for a classifier of the user's labels, and not for one that knows a guess.
        if support.guesses and (support.chosen or support.checks):
            logger.info("Leaving out %s.", counted(len(support.guesses), "accepted guess", ","))
            support = support.without_guesses()
        if not support.labels:
            raise UserError(f"No row of {arguments.support} has a label. Fill some in.")
    names = {*known, *classes, *support.labels.values()}
    if len(names) < 2:
        found = f"only one class, {min(names)!r}" if names else "no class"
        raise UserError(
            f"{arguments.support or arguments.classes} holds {found}. Give two or more."
        )
    if arguments.unknown is not None and "unknown" in names:
        raise UserError("A class is named 'unknown'. Rename it, or leave out --unknown.")
    truth = _read_truth(arguments, queries, names) if arguments.truth else None
    unlabelled = read_images(arguments.unlabelled) if arguments.unlabelled else []
    return _Inputs(support, classes, queries, unlabelled, truth)


def _read_labelled(
    arguments: argparse.Namespace, path: Path, known: Iterable[str], all_splits: bool = False
) -> "Labelled":
    from protodiff_jax.data.labelled import read_labelled

    near = [arguments.query] if arguments.query else []
    column = arguments.label_column
    return read_labelled(
        path, arguments.nested, known, near, label_column=column, all_splits=all_splits
    )


def _read_truth(arguments: argparse.Namespace, queries: list[Path], classes: set[str]) -> "Truth":
    from protodiff_jax.labelling.scoring import match_truth

    path = arguments.truth
    listed = _read_labelled(arguments, path, classes, all_splits=True)
    truth = match_truth(queries, listed.labels, listed.guesses)
    if truth.guesses and not truth.labels:
        raise UserError(
            f"{path} holds guesses, and no accuracy can come from those. Give true labels, or "
            "delete the confidence of the rows that you have checked."
        )
    if not truth.labels:
        raise UserError(f"{path} labels no image of {arguments.query}. Give their own labels.")
    if arguments.unknown is None and classes.isdisjoint(truth.labels.values()):
        raise UserError(
            f"{path} has labels such as {min(truth.labels.values())!r}, and none is a class such "
            f"as {min(classes)!r}. Call them as the classes are called."
        )
    return truth


def _own_labels(support: "Labelled", queries: list[Path]) -> dict[Path, str]:
    """The queries that the user has labelled, as examples."""
    labels = {os.path.realpath(x): label for x, label in support.without_guesses().labels.items()}
    files = {query: os.path.realpath(query) for query in queries if labels}
    return {query: labels[file] for query, file in files.items() if file in labels}


def _label(
    labeller: "Labeller",
    queries: list[Path],
    arguments: argparse.Namespace,
    own: dict[Path, str],
    least: float,
) -> tuple[list["Answer"], dict[Path, str | None]]:
    """Writes the table as the answers come. Also returns the labels, with None for review."""
    from protodiff_jax.files import write_csv
    from protodiff_jax.labelling import prediction

    answers: list[Answer] = []
    kept: dict[Path, str | None] = {}
    columns = (*prediction.COLUMNS, "review") if arguments.accept else prediction.COLUMNS

    def rows() -> Iterator[tuple[object, ...]]:
        check = bool(arguments.truth or arguments.report)
        for answer in prediction.answers(labeller, queries, arguments.unknown, check):
            answers.append(answer)
            path, label, confidence, alternative, _ = answer
            if path in own and (arguments.accept or arguments.sort):  # These are final labels.
                label, confidence, alternative = own[path], 1.0, ""
            kept[path] = label if path in own or confidence >= least else None
            row = path, label, f"{confidence:.4f}", alternative, "" if kept[path] else "yes"
            yield row[: len(columns)]
        if not answers:
            raise UserError("No query could be read, so nothing was labelled.")

    write_csv(arguments.out, columns, rows())
    return answers, kept


def _finish(
    labeller: "Labeller",
    kept: dict[Path, str | None],
    own: dict[Path, str],
    arguments: argparse.Namespace,
) -> Iterator[str]:
    """Sorts the images if that was asked for, and says what was accepted and copied."""
    if arguments.accept:
        guesses = [label for path, label in kept.items() if path not in own]
        left = guesses.count(None)
        yield (
            f"Accepted {len(guesses) - left:,} of {counted(len(guesses), 'guess', ',')}, and "
            f"marked {left:,} for review."
        )
    if arguments.sort:
        from protodiff_jax.labelling.sorting import sort_images

        outcome = sort_images(kept, arguments.sort, map(str, labeller.classes))
        yield from outcome.sentences(arguments.sort)
