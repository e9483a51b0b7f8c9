"""The report's pictures of one test task. Each is drawn only where it applies."""

import contextlib
import dataclasses
import logging
import posixpath
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from protodiff_jax import data
from protodiff_jax.episodes import EpisodeSpec
from protodiff_jax.errors import UserError, counted
from protodiff_jax.evaluation.requirements import check_episodes
from protodiff_jax.generators.base import Generator
from protodiff_jax.models.build import make_plan
from protodiff_jax.models.datasets import open_data
from protodiff_jax.models.plan import Plan
from protodiff_jax.reporting import pictures
from protodiff_jax.reporting.illustration import Illustration, draw_task, picture_spec
from protodiff_jax.reporting.page import Picture
from protodiff_jax.reporting.pictures import Evidence, Points
from protodiff_jax.workdir.folder import Workdir

logger = logging.getLogger(__name__)
_MOST_CLASSES = 5
_CAM = (
    "Grad-CAM of the first query of each class under {}, from a feature map of {} × {} positions. "
    "Bright parts speak for the query's own class, on one scale along each row. Below each map is "
    "that class's probability, with ✗ where another class wins."
)


class Subject(NamedTuple):
    """One stage of a workdir."""

    folder: Workdir
    method: str

    @property
    def plan(self) -> Plan:
        return make_plan(self.folder.settings())

    @property
    def generator(self) -> Generator | None:
        model = self.plan.models.get(self.method)
        return model.head.generator if model else None

    @property
    def has_path(self) -> bool:
        """Every Flax module has a property `path`, so only a method counts."""
        return callable(getattr(type(self.generator), "path", None))

    @property
    def has_clusters(self) -> bool:
        model = self.plan.models.get(self.method)
        return model is not None and hasattr(type(model.head.learner), "clusters")

    @property
    def blends(self) -> bool:
        """Whether its training classes were shifted, which takes both a blend and a memory."""
        if self.generator is None:
            return False
        weights, _ = self.folder.load_weights(self.method)
        memory = self.plan.models[self.method].head.recalling(weights)
        return memory is not None and memory.blend > 0

    @property
    def finished(self) -> bool:
        return all(self.folder.weights_path(stage).is_file() for stage in self.plan.stages)


class TaskPictures:
    """Draws methods on the first task that `seed` gives. `notes` say what was left out, and why."""

    def __init__(
        self, data_path: str | None = None, splits: str | None = None, seed: int = 0
    ) -> None:
        self.data_path, self.splits, self.seed = data_path, splits, seed
        self.notes: list[str] = []
        self._split: data.Split | None = None
        self._searched, self._name = False, ""
        self._shared_spec: EpisodeSpec | None = None
        self._illustrations: dict[Subject, Illustration] = {}

    def of_methods(self, subjects: Mapping[str, Subject]) -> list[Picture]:
        """The path of the first method that diffuses, and the clusters of the first with any."""
        diffusing = [each for each in subjects.values() if each.has_path]
        clustering = [each for each in subjects.values() if each.has_clusters]
        drawn = []
        for able, draw in ((diffusing, self._paths), (clustering, self._clusters)):
            if able and (shown := self._illustrate(able[0])):
                drawn += draw(shown)
        return drawn

    def compared(self, name: str, subjects: Mapping[str, Subject]) -> list[Picture]:
        """Grad-CAM under each subject's generator, after the first one's vanilla and overfitted."""
        columns: dict[str, Evidence] = {}
        for label, subject in subjects.items():
            shown = self._illustrate(subject) if subject.generator else None
            if shown and self._has_maps(shown):
                sets = {} if columns else {"vanilla": shown.vanilla, "overfitted": shown.overfitted}
                columns |= _evidence(shown, sets | {label: shown.generated()})
                last = shown
        under = "the vanilla, the overfitted and each generated prototype (by its run's sampler)"
        return [_cam_picture(f"grad-cam-{name}", last, columns, under)] if columns else []

    def _paths(self, shown: Illustration) -> list[Picture]:
        episode, times, path = shown.episode, shown.times, shown.path()
        sampler, (spec, accuracies) = shown.plan.config.sampler, shown.many_tasks()
        task = pictures.Paths(
            Points(shown.queries, np.asarray(episode.query_labels)),
            shown.vanilla,
            shown.overfitted,
            shown.generated(),
            path,
        )
        tested = counted(sampler.steps, "step")
        if sampler.samples > 1:
            tested += f", {sampler.samples} samples"
        tasks = f"{len(accuracies)} tasks, {spec.way}-way {spec.shot}-shot"
        one = f"one {shown.way}-way {len(shown.support) // shown.way}-shot task"
        title = f"{shown.method} on {self._name}, encoder {shown.plan.encoder_name}"
        drawn = [
            Picture(
                "paths",
                pictures.paths_picture(task, times, accuracies, tested, tasks, title),
                f"Left: {one}, with features of unit length, projected on the plane through the "
                f"means of its classes' queries. A line is one {sampler.name} sample's path. The "
                "overfitted prototypes have read the queries' labels. Right: the paired gain at "
                "each step of such a path, on tasks from a sample of the test examples.",
            ),
            Picture(
                "paths-t-sne",
                pictures.paths_tsne_picture(task),
                "The same task as a t-SNE. A path's steps are each other's nearest neighbours, so "
                "it may draw them as an island, which says nothing about their distance.",
            ),
        ]
        if self._has_maps(shown):
            sets = {"vanilla": shown.vanilla, "overfitted": shown.overfitted}
            steps = sorted({*range(0, len(times), 2), len(times) - 1})
            sets |= {f"t = {times[step]}": path[step] for step in steps}
            under = "the vanilla prototype, the overfitted one and that sample's steps"
            drawn.append(_cam_picture("grad-cam-steps", shown, _evidence(shown, sets), under))
        return drawn

    def _clusters(self, shown: Illustration) -> list[Picture]:
        episode, clusters = shown.episode, Points(*shown.clusters())
        labels = np.append(episode.support_labels, np.full(len(shown.unlabelled), -1))
        examples = Points(np.concatenate([shown.support, shown.unlabelled]), labels)
        names = _class_names(shown)
        own = dict(zip(shown.split.labels[episode.support], episode.support_labels, strict=True))
        rows = np.append(episode.support, episode.unlabelled)
        truth = np.array([own.get(each, -1) for each in shown.split.labels[rows]])
        caption = (
            f"The clusters of {shown.method} on a {shown.way}-way task. A dot has the colour of "
            "its true class, and is grey if that is not in the task. A ring has its cluster's "
            "class, and is grey with none. A line joins each example to its nearest cluster. "
            "Assignment is soft, so a ring may be no example's nearest."
        )
        figure = pictures.clusters_picture(examples, clusters, truth, names)
        drawn = [Picture("clusters", figure, caption)]
        if images := _images(shown, rows):
            figure = pictures.members_picture(images, examples, clusters, names)
            caption = "The same task's images, a frame for each cluster. The support is underlined."
            drawn.append(Picture("cluster-members", figure, caption))
        return drawn

    def _note(self, text: str) -> None:
        if text not in self.notes:
            logger.warning("%s", text)
            self.notes.append(text)

    def _has_maps(self, shown: Illustration) -> bool:
        if not (able := hasattr(shown.encoder.network, "read_out")):
            self._note(
                "There is no Grad-CAM: it needs a convolutional encoder that was trained here, "
                "and that has a read_out method."
            )
        return able

    def _test_split(self, folder: Workdir) -> data.Split | None:
        if not self._searched:
            self._searched, dataset = True, self._open(folder)
            if dataset:
                self._name = dataset.name
                self._split = dataset.splits.get("test") or [*dataset.splits.values()][-1]
        return self._split

    def _open(self, folder: Workdir) -> data.Dataset | None:
        """The data that was given; else where the run found it, or the default place."""
        name, (path, splits, column) = folder.settings()["data.name"], folder.source()
        if self.data_path:
            return open_data(name, self.data_path, self.splits)
        for location in filter(None, [path, data.default_path(name)]):
            with contextlib.suppress(UserError):
                return open_data(name, location, self.splits or splits, column)
        self._note("The data was not found. Give --data for t-SNE, Grad-CAM and clusters.")
        return None

    def _illustrate(self, subject: Subject) -> Illustration | None:
        if not subject.finished:
            self._note("Pictures of a task need a run that has finished training.")
            return None
        if subject not in self._illustrations and (split := self._test_split(subject.folder)):
            spec = subject.plan.test_spec
            if subject.generator:  # Generators are compared on one task.
                spec = self._shared_spec = self._shared_spec or picture_spec(spec, split)
            spec = dataclasses.replace(spec, way=min(spec.way, _MOST_CLASSES))
            check_episodes(split, spec)
            episode = draw_task(split, spec, self.seed)
            self._illustrations[subject] = Illustration(*subject, split, episode, self.seed)
        return self._illustrations.get(subject)


def _images(shown: Illustration, rows: np.ndarray) -> list[Image.Image]:
    read = shown.split.read
    return [read(int(row)) for row in rows] if read else []


def _class_names(shown: Illustration) -> list[str]:
    """The name of each label. That of a group is the folder that its classes share."""
    classes = shown.split.labels[shown.episode.support].reshape(shown.way, -1)
    names = [[shown.split.classes[each] for each in row] for row in classes]
    return [
        row[0] if len({*row}) == 1 else posixpath.dirname(row[0]) or f"group {number}"
        for number, row in enumerate(names, 1)
    ]


def _one_of_each(shown: Illustration) -> np.ndarray:
    return np.unique(shown.episode.query_labels, return_index=True)[1]


def _evidence(shown: Illustration, sets: Mapping[str, np.ndarray]) -> dict[str, Evidence]:
    stacked, queries = np.stack([*sets.values()]), _one_of_each(shown)
    maps, logits = shown.grad_cam(stacked, queries), shown.logits(stacked)[:, queries]
    return dict(zip(sets, map(Evidence, maps, logits), strict=True))


def _cam_picture(
    name: str, shown: Illustration, columns: Mapping[str, Evidence], under: str
) -> Picture:
    images = _images(shown, np.asarray(shown.episode.query)[_one_of_each(shown)])
    figure = pictures.cam_picture(images, _class_names(shown), columns)
    caption = _CAM.format(under, *columns["vanilla"].maps.shape[1:])
    if shown.cam_zoom > 1:
        caption += " For the maps alone, the queries were encoded at twice their tested size."
    return Picture(name, figure, caption)
