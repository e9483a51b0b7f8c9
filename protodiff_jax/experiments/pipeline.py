"""Takes an experiment's stages in turn: each is already here, or is copied, or is trained."""

import itertools
import logging
from pathlib import Path

import jax
import numpy as np

from protodiff_jax import data
from protodiff_jax.buckets import as_path
from protodiff_jax.evaluation.statistics import interval_for_new_classes
from protodiff_jax.experiments import capacity
from protodiff_jax.experiments.identity import changed_splits
from protodiff_jax.experiments.initial import initial_weights
from protodiff_jax.models.examples import Pool, with_rotations
from protodiff_jax.models.features import load_examples, pool_features
from protodiff_jax.models.model import Weights
from protodiff_jax.models.plan import Plan
from protodiff_jax.training import stages
from protodiff_jax.training.loop import Stage, run_stage
from protodiff_jax.training.transforms import feature_transforms, means_of
from protodiff_jax.workdir.folder import STAGE_ONE, Record, Workdir

logger = logging.getLogger(__name__)
Finished = tuple[Weights, Record]


class Pipeline:
    """Runs the stages that have no weights yet."""

    def __init__(
        self,
        plan: Plan,
        folder: Workdir,
        description: Record,
        parts: dict[str, data.Split],
        donors: list[Workdir],
        profile: Path | None,
    ) -> None:
        self.plan, self.folder, self.profile = plan, folder, profile
        self.sizes = description["batch_sizes"]
        self.donors = [
            each for each in donors if not changed_splits(each.description(), description)
        ]
        # Decoding every split now finds an unreadable test image before training, not after.
        pools = {name: Pool(split, load_examples(plan, split)) for name, split in parts.items()}
        self.pool = with_rotations(pools["train"]) if plan.data.rotations else pools["train"]
        self.labelled = self.pool.labelled(plan.train_spec.labelled_share)
        held_out = pools["val"].first(plan.evaluation.validation_examples)
        self.validation = stages.Validation(plan, held_out)
        self.weights: dict[str, Weights] = {}

    def train(self) -> None:
        """Leaves every stage's weights in the workdir."""
        pending = [name for name in self.plan.stages if not self._stored(self.folder, name, name)]
        plans = capacity.fitted_plans(self.plan, pending, self.pool, self.sizes)
        for name in self.plan.stages:
            if name in pending:
                weights, record = self._copied(name) or self._trained(plans[name], name)
                self.folder.save_weights(name, weights, record)
            else:
                weights, record = self.folder.load_weights(name)
                logger.info("Resuming after %s, which ended at step %d", name, record["steps"][-1])
            self.weights[name] = weights
            if name == STAGE_ONE and "class_means" not in weights:
                weights |= feature_transforms(self.plan, weights, self.labelled, self.validation)
                self.folder.save_weights(name, weights, record)
            if name != STAGE_ONE and self.plan.models[name].baselines and "contest" not in record:
                self.folder.save_weights(name, weights, record | {"contest": self._contest(name)})

    def _contest(self, method: str) -> Record:
        """A generator's gain over its best baseline, on episodes that chose no weights."""
        baselines, scores = self.plan.models[method].baselines, {}
        for name in (method, *baselines):
            model = self.plan.models[name]
            encoder = self.weights[model.source or name]
            features = pool_features(self.plan, encoder, self.validation.pool)
            trained = model.head.method(name, self.weights[name])
            scores[name] = self.validation.scores(trained, features, fresh=True)
        best = max(baselines, key=lambda name: scores[name].mean())
        gains = scores[method] - scores[best]
        interval = interval_for_new_classes(gains, self.validation.fresh_classes())
        return {"baseline": best, "gain": float(gains.mean()), "gain_ci95": interval}

    def _stored(self, folder: Workdir, name: str, stage: str) -> Finished | None:
        """The weights of this name in a workdir, if they trained for as long as the stage would."""
        if not folder.weights_path(name).is_file():
            return None
        weights, record = folder.load_weights(name)
        return (weights, record) if record["steps"] == self.plan.steps(stage) else None

    def _copied(self, stage: str) -> Finished | None:
        """The stage from another workdir, or the stage of a learner that trains just as it does."""
        model = self.plan.models.get(stage)
        twin = model.head.learner.trained_as if model and "+" not in stage else ""
        donors = [donor for donor in self.donors if self._would_match(donor, stage)]
        for name, source in itertools.product(filter(None, (stage, twin)), [self.folder, *donors]):
            if found := self._stored(source, name, stage):
                logger.info("Taking %s from %s", name, source.path)
                return found
        return None

    def _would_match(self, donor: Workdir, stage: str) -> bool:
        """Whether a workdir has the stage's settings, and started it from the same weights."""
        if not self.plan.agrees(donor.settings(), stage):
            return False
        origin = self._origin(stage)
        if origin not in self.weights:
            return True
        theirs = self._stored(donor, origin, origin)
        pair = [jax.tree.leaves(each) for each in (self.weights[origin], theirs and theirs[0])]
        return len(pair[0]) == len(pair[1]) and all(map(np.array_equal, *pair))

    def _origin(self, stage: str) -> str:
        return "" if stage == STAGE_ONE else self.plan.models[stage].source or STAGE_ONE

    def _trained(self, plan: Plan, name: str) -> Finished:
        steps = plan.steps(name)
        about = {"steps": steps, "seed": plan.seed}
        if name != STAGE_ONE:
            stage = self._stage_two(plan, name)
        elif plan.init or not plan.encoder.learns:
            return initial_weights(plan), about
        else:
            stage = stages.stage_one(
                plan, self.labelled, self.validation, self.sizes["pretrain.batch"]
            )
        # More steps in an earlier stage give a new starting point, and so new checkpoints.
        line = "-after-".join([name, *map(str, steps[:-1])])
        root, trace = self.folder.path, self.profile and as_path(self.profile) / name
        weights, record = run_stage(
            stage, root / "checkpoints" / line, root / "events" / name, trace
        )
        return weights, record | about

    def _stage_two(self, plan: Plan, method: str) -> Stage:
        origin = self.weights.get(self._origin(method), {})
        train, validation = self.pool, self.validation
        if source := plan.models[method].source:
            train, held_out = (
                Pool(pool.split, pool_features(plan, origin, pool))
                for pool in (train.first(plan.episodic.frozen_examples), validation.pool)
            )
            validation = stages.Validation(plan, held_out)
            if source != STAGE_ONE:
                labelled = train.labelled(plan.train_spec.labelled_share)
                origin = origin | {"class_means": means_of(labelled, origin.get("whitening", {}))}
        return stages.stage_two(
            plan, method, origin, train, validation, self.sizes["episodic.tasks"]
        )
