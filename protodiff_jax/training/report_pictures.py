"""The report's pictures of one test task. Each is drawn only where it applies."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from protodiff_jax import data
from protodiff_jax.episodes import EpisodeSpec
from protodiff_jax.errors import UserError
from protodiff_jax.evaluation.requirements import check_episodes
from protodiff_jax.reporting import pictures
from protodiff_jax.reporting.page import Picture
from protodiff_jax.reporting.pictures import Points
from protodiff_jax.training import build
from protodiff_jax.training.illustration import Illustration, draw_task, picture_spec
from protodiff_jax.training.model import Head
from protodiff_jax.training.workdir import Workdir

logger = logging.getLogger(__name__)
_MOST_CLASSES = 5
_CAM = "Grad-CAM of one query of each class, for its own class, under {}. Bright parts count most."


class Subject(NamedTuple):
    """One stage of a workdir."""

    folder: Workdir
    method: str

    @property
    def head(self) -> Head:
        return build.model(self.folder.config(), self.method).head

    @property
    def finished(self) -> bool:
        stages = build.stage_names(self.folder.config())
        return all(self.folder.weights_path(stage).is_file() for stage in stages)


class TaskPictures:
    """Draws methods on the first task that `seed` gives. `notes` say what was left out, and why."""

    def __init__(
        self, data_path: str | None = None, splits: str | None = None, seed: int = 0
    ) -> None:
        self.data_path, self.splits, self.seed = data_path, splits, seed
        self.notes: list[str] = []
        self._split: data.Split | None = None
        self._searched = False
        self._shared_spec: EpisodeSpec | None = None
        self._illustrations: dict[Subject, Illustration] = {}

    def of_methods(self, subjects: Mapping[str, Subject]) -> list[Picture]:
        """The path of the first method that diffuses, and the clusters of the first with any."""
        drawn = []
        for part, function, draw in (
            ("generator", "path", self._paths),
            ("learner", "clusters", self._clusters),
        ):
            able = [
                each for each in subjects.values() if hasattr(getattr(each.head, part), function)
            ]
            if able and (shown := self._illustrate(able[0])):
                drawn += draw(shown)
        return drawn

    def compared(self, name: str, subjects: Mapping[str, Subject]) -> list[Picture]:
        """Grad-CAM under each subject's generator, after the first one's vanilla and overfitted."""
        maps: dict[str, np.ndarray] = {}
        for label, subject in subjects.items():
            shown = self._illustrate(subject) if subject.head.generator else None
            if shown and self._has_maps(shown):
                queries = _one_of_each(shown)
                sets = {} if maps else {"vanilla": shown.vanilla, "overfitted": shown.overfitted}
                sets[label] = shown.generated()
                found = shown.grad_cam(np.stack([*sets.values()]), queries)
                maps |= dict(zip(sets, found.swapaxes(0, 1), strict=True))
                images = self._images(np.asarray(shown.episode.query)[queries])
        if not maps:
            return []
        caption = _CAM.format("the vanilla, the overfitted and each generated prototype")
        return [Picture(f"grad-cam-{name}", pictures.cam_picture(images, maps), caption)]

    def _paths(self, shown: Illustration) -> list[Picture]:
        episode, (times, path) = shown.episode, shown.path()
        sets = np.concatenate([[shown.vanilla, shown.overfitted], path])
        support = Points(shown.support, np.asarray(episode.support_labels))
        queries = Points(shown.queries, np.asarray(episode.query_labels))
        figure = pictures.paths_picture(
            support, queries, sets[0], sets[1], path, times, shown.accuracies(sets)
        )
        caption = (
            f"{shown.method} on a {shown.way}-way {len(shown.support) // shown.way}-shot task, "
            f"with features of unit length: one {shown.config.sampler.name} sample in "
            f"{len(times) - 1} steps. The overfitted prototypes have read the queries' labels."
        )
        drawn = [Picture("paths", figure, caption)]
        if self._has_maps(shown):
            chosen, steps = _one_of_each(shown), sorted({*range(0, len(times), 2), len(times) - 1})
            titles = ["vanilla", "overfitted", *(f"t = {times[step]}" for step in steps)]
            maps = shown.grad_cam(np.concatenate([sets[:2], path[steps]]), chosen).swapaxes(0, 1)
            images = self._images(np.asarray(episode.query)[chosen])
            figure = pictures.cam_picture(images, dict(zip(titles, maps, strict=True)))
            drawn.append(Picture("grad-cam-steps", figure, _CAM.format("that sample's steps")))
        return drawn

    def _clusters(self, shown: Illustration) -> list[Picture]:
        episode, clusters = shown.episode, Points(*shown.clusters())
        labels = np.append(episode.support_labels, np.full(len(shown.unlabelled), -1))
        examples = Points(np.concatenate([shown.support, shown.unlabelled]), labels)
        caption = (
            f"The clusters of {shown.method} on a {shown.way}-way task. Colours are classes, and "
            "grey clusters have none. A line joins each example to its nearest cluster."
        )
        drawn = [Picture("clusters", pictures.clusters_picture(examples, clusters), caption)]
        if images := self._images(np.append(episode.support, episode.unlabelled)):
            figure = pictures.members_picture(images, examples, clusters)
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
                "There is no Grad-CAM: it needs a convolutional encoder that was trained here."
            )
        return able

    def _images(self, rows: np.ndarray) -> list[Image.Image]:
        read = self._split and self._split.read
        return [read(int(row)) for row in rows] if read else []

    def _test_split(self, folder: Workdir) -> data.Split | None:
        if not self._searched:
            self._searched, dataset = True, self._open(folder)
            if dataset:
                self._split = dataset.splits.get("test") or [*dataset.splits.values()][-1]
        return self._split

    def _open(self, folder: Workdir) -> data.Dataset | None:
        """The data that was given; else where the run found it, or the default place."""
        name, (path, splits) = folder.config().data.name, folder.source()
        if self.data_path:
            return data.open_dataset(self.data_path, self.splits, name=name)
        for location in filter(None, [path, data.default_path(name)]):
            with contextlib.suppress(UserError):
                return data.open_dataset(location, self.splits or splits, name=name)
        self._note("The data was not found. Give --data for t-SNE, Grad-CAM and clusters.")
        return None

    def _illustrate(self, subject: Subject) -> Illustration | None:
        if not subject.finished:
            self._note("Pictures of a task need a run that has finished training.")
            return None
        if subject not in self._illustrations and (split := self._test_split(subject.folder)):
            spec = build.test_spec(subject.folder.config())
            if subject.head.generator:  # Generators are compared on one task.
                spec = self._shared_spec = self._shared_spec or picture_spec(spec, split)
            spec = dataclasses.replace(spec, way=min(spec.way, _MOST_CLASSES))
            check_episodes(split, spec)
            episode = draw_task(split, spec, self.seed)
            self._illustrations[subject] = Illustration(*subject, split, episode, self.seed)
        return self._illustrations.get(subject)


def _one_of_each(shown: Illustration) -> np.ndarray:
    return np.unique(shown.episode.query_labels, return_index=True)[1]
