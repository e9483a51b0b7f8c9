"""Gathers the sections of the report of an experiment's or a sweep's workdir."""

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from protodiff_jax.buckets import modified
from protodiff_jax.errors import UserError
from protodiff_jax.evaluation import results
from protodiff_jax.files import read_json
from protodiff_jax.models.names import STAGE_ONE_ROWS
from protodiff_jax.models.trained import plugin_warnings
from protodiff_jax.published import published_result
from protodiff_jax.reporting import ablations, plots
from protodiff_jax.reporting.page import Picture, Section, write_page
from protodiff_jax.reporting.report_pictures import Subject, TaskPictures
from protodiff_jax.workdir.folder import FORMAT, STAGE_ONE, Record, Workdir

_COMPARED_CURVES = ("validation", "accuracy", "cross_entropy")


def write_report(
    workdir: Path,
    pictures: TaskPictures | None = None,
    others: Sequence[Path] = (),
    out: Path | None = None,
) -> Path:
    """Writes `report.html`, and returns where. Without `pictures` it runs no model.

    The methods of the `others` workdirs are drawn beside an experiment's own.
    """
    folder = Workdir(workdir)
    workdir = folder.path
    if not folder.exists() and (found := _ablations(workdir)):
        if others:
            raise UserError(f"{workdir} is a sweep, which compares its own rows. Drop --compare.")
        title, sections = "Ablations", _sweep(workdir, found, pictures)
        opening = [ablations.verdict(result) for result in found.values()]
    else:
        title, sections = folder.description()["name"], _experiment(folder, others, pictures)
        opening = _verdict(folder)
    out = out or folder.path / "report.html"
    write_page(out, title, opening, sections)
    return out


def refresh_report(workdir: Path) -> None:
    """Writes a page with no pictures of a task, unless there is one of the present results."""
    folder = Workdir(workdir)
    page = folder.path / "report.html"
    if not page.is_file() or modified(page) < modified(folder.results):
        write_report(workdir)


def _experiment(
    folder: Workdir, others: Sequence[Path], pictures: TaskPictures | None
) -> list[Section]:
    subjects = {method: Subject(folder, method) for method in _methods(folder)}
    for other in map(Workdir, others):
        for method in _methods(other):
            subject, label = Subject(other, method), f"{method}, {_difference(folder, other)}"
            if subject.generator or method not in subjects:
                subjects[f"{method}, {other.path}" if label in subjects else label] = subject
    first = {STAGE_ONE: Subject(folder, STAGE_ONE)}
    training = Section("Training")
    training.pictures += _curves("stage-1", "Stage 1: a classifier of the training classes", first)
    training.pictures += _curves("stage-2", "Stage 2: episodes", subjects)
    if pictures:
        drawn = [*pictures.of_methods(subjects), *pictures.compared("generators", subjects)]
        task = Section("Pictures", pictures.notes, pictures=drawn)
    else:
        task = Section("Pictures", ["The command protodiff report adds the pictures that apply."])
    shown = [section for section in (training, task) if section.pictures or section.notes]
    return [_results(folder), *shown, _settings(folder)]


def _verdict(folder: Workdir) -> list[str]:
    scores = results.scores_path(folder.results)
    if not (folder.results.is_file() and scores.is_file()):
        return []
    rows = read_json(folder.results, results.FORMAT)["results"]
    return [results.verdict(rows, np.load(io.BytesIO(scores.read_bytes())))]


def _methods(folder: Workdir) -> list[str]:
    return folder.settings()["methods"]


def _difference(folder: Workdir, other: Workdir) -> str:
    """The one or two keys that set another workdir apart, or else its name."""
    ours, theirs = folder.settings(), other.settings()
    keys = [key for key in ours if ours[key] != theirs.get(key) and key != "methods"]
    changes = [f"{key.rpartition('.')[2]}={theirs.get(key)}" for key in keys]
    return ", ".join(changes) if 1 <= len(keys) <= 2 else other.path.resolve().name


def _results(folder: Workdir) -> Section:
    if not folder.results.is_file():
        return Section("Results", ["This run has not been tested. Run its train command again."])
    rows, settings = read_json(folder.results, results.FORMAT)["results"], folder.settings()
    theirs = [
        None
        if row["encoder_saw_classes"]
        else published_result(
            row["dataset"],
            row["method"],
            row["way"],
            row["shot"],
            row["unlabelled"],
            settings["episode.grouped"],
        )
        for row in rows
    ]
    figures = [found[0] if found else None for found in theirs]
    columns = results.columns(rows)
    if any(figures):
        columns["paper"] = [f"{figure:.2f}" if figure else "" for figure in figures]
    table = [[*map(str.capitalize, columns)], *map(list, zip(*columns.values(), strict=True))]
    notes = [
        "Accuracy in %, {way}-way {shot}-shot, on {episodes} episodes of the {split} classes of "
        "{dataset}, with the encoder {encoder}. Intervals are 95%. A gain is the mean difference "
        "on the very same episodes, which makes its interval narrower than the "
        "accuracies'.".format(**rows[0])
    ]
    if sources := dict.fromkeys(found[1] for found in theirs if found):
        notes.append(
            f"The Paper column is from {'; and from '.join(sources)}. Compare with it only if this "
            "run has that data, encoder and length of training."
        )
    notes += results.notes(rows)
    if "validation" in rows[0]:
        notes.append("Validation accuracy chose the weights, so it runs a little high.")
    notes += plugin_warnings(settings)
    chart = plots.results_chart(rows, figures)
    return Section("Results", notes, table, [Picture("results", chart, "Accuracies and gains.")])


def _curves(
    name: str, caption: str, subjects: Mapping[str, Subject], only: Sequence[str] = ()
) -> list[Picture]:
    records = {
        label: folder.load_weights(stage)[1]
        for label, (folder, stage) in subjects.items()
        if folder.weights_path(stage).is_file()
    }
    records = {label: record for label, record in records.items() if record.get("curves")}
    caption += ". A dot marks the weights that were kept."
    if any(subjects[label].blends for label in records):
        caption += (
            " A generator trains on tasks whose classes are shifted (generator.blend), so compare "
            "it with other methods on validation only."
        )
    return [Picture(name, plots.curves_chart(records, only), caption)] if records else []


def _settings(folder: Workdir) -> Section:
    table = [
        ["Key", "Value"],
        *([key, str(value)] for key, value in folder.settings().items()),
    ]
    notes = []
    if (file := folder.path / "environment.json").is_file():
        used = read_json(file, FORMAT)
        versions = ", ".join(f"{name} {version}" for name, version in used["versions"].items())
        notes.append(f"Run on {len(used['devices'])} × {used['devices'][0]}, with {versions}.")
    return Section("Settings", notes, table, folded=True)


def _ablations(workdir: Path) -> dict[str, Record]:
    """The results that `protodiff sweep` wrote here. Other JSON files are the user's own."""
    marker = json.dumps({"kind": ablations.KIND})[1:-1].encode()
    files = [file for file in sorted(workdir.glob("*.json")) if marker in file.read_bytes()[:100]]
    return {file.stem: read_json(file, ablations.FORMAT) for file in files}


def _sweep(workdir: Path, found: dict[str, Record], pictures: TaskPictures | None) -> list[Section]:
    sections = []
    references: dict[str, Subject] = {}
    for name, result in found.items():
        first = result["rows"][0]
        subjects: dict[str, Subject] = {}
        for row in result["rows"]:
            subject = Subject(Workdir(workdir / row["runs"][0]), row["method"])
            alike = (row["series"], row["shot"]) == (first["series"], first["shot"])
            if alike and row["method"] not in STAGE_ONE_ROWS and subject.folder.exists():
                if subject not in subjects.values():
                    subjects[f"{result['title']}, {row['setting']}"] = subject
                references.setdefault(row["method"], subject)
        title = f"{result['title']} ({result['split']})"
        drawn = [Picture(name, ablations.plot(result), f"{title}: accuracy, with 95% intervals.")]
        if len(subjects) > 1:
            caption = f"Stage 2 at {first['shot']}-shot, with the first seed"
            drawn += _curves(f"{name}-curves", caption, subjects, _COMPARED_CURVES)
        if pictures and result["pictures"]:
            drawn += pictures.compared(name, subjects)
            references |= {each.method: each for each in reversed(subjects.values())}
        sections.append(Section(title, [ablations.caption(result)], ablations.table(result), drawn))
    if pictures and ((drawn := pictures.of_methods(references)) or pictures.notes):
        sections.append(Section("Pictures", pictures.notes, pictures=drawn))
    return sections
