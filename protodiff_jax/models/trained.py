"""A finished workdir, as methods and the encoders that they work on."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from flax.errors import ScopeParamShapeError
from ml_collections import ConfigDict

from protodiff_jax import hub, plugins
from protodiff_jax.buckets import as_path
from protodiff_jax.configuration import Flat, whole
from protodiff_jax.data.dataset import Split
from protodiff_jax.errors import UserError, lookup
from protodiff_jax.hub.embedder import Embedder
from protodiff_jax.methods.base import Method
from protodiff_jax.models.build import make_plan
from protodiff_jax.models.examples import Pool, batch_encoder
from protodiff_jax.models.features import describe_inputs, load_examples, pool_features
from protodiff_jax.models.model import Weights
from protodiff_jax.models.names import STAGE_ONE_ROWS
from protodiff_jax.models.plan import Plan
from protodiff_jax.workdir.folder import STAGE_ONE, Record, Workdir

# The keys that a test may change, since no gradient depends on them.
TEST_TIME_KEYS = (
    *(f"sampler.{key}" for key in ("name", "steps", "samples", "latent_scale", "bfloat16")),
    "sampler.gate",
    "sampler.fade",
    "learner.threshold",
    "generator.must_win",
)
logger = logging.getLogger(__name__)
Encode = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """What `load_model` returns.

    Attributes:
      plan: what it was trained with.
      methods: by name. Each takes the features of its own `embedder`.
      default: the name of the config's last method.
      fingerprint: changes with the weights.
      outcomes: for each method, what its rows in `results.json` say of how its training went.
    """

    plan: Plan
    methods: dict[str, Method]
    default: str
    fingerprint: str
    outcomes: dict[str, Record]
    _weights: dict[str, Weights]

    @property
    def config(self) -> ConfigDict:
        """The config that it was trained with."""
        return self.plan.config

    def encoder_stage(self, method: str) -> str:
        """The stage that trained a method's encoder."""
        lookup(self.methods, method, "method for this workdir")
        if method in STAGE_ONE_ROWS:
            return STAGE_ONE
        used = self.outcomes[method]["fallback"] or method
        return self.plan.models[used].source or used

    def owner(self, method: Method) -> str:
        """The trained method whose features a method takes; for an untrained one, the default."""
        return method.name if method.name in self.methods else self.default

    def encoder_name(self, method: str) -> str:
        """The encoder's name, and after a slash the method that trained it further, if one did."""
        name, stage = self.plan.encoder_name, self.encoder_stage(method)
        return name if stage == STAGE_ONE else f"{name}/{stage}"

    def features(self, method: str, split: Split) -> np.ndarray:
        """A method's features of a whole split."""
        return self.encoded(method, Pool(split, load_examples(self.plan, split)))

    def encoded(self, method: str, pool: Pool) -> np.ndarray:
        """A method's features of examples that are loaded already."""
        weights = self._weights[self.encoder_stage(method)]
        encode = self._checked(
            lambda rows: pool_features(self.plan, weights, Pool(pool.split, rows))
        )
        return encode(pool.values)

    def embedder(self, method: str | None = None) -> Embedder:
        """The encoder of a method; of the default one if none is named."""
        plan, stage = self.plan, self.encoder_stage(method or self.default)
        if plan.pretrained:
            return hub.load_pretrained(plan.encoder_name)
        prepare = _refuse_images if plan.takes_vectors else plan.data.pixels.prepare
        encode = self._checked(batch_encoder(plan.encoder, self._weights[stage]))
        return Embedder(plan.encoder_name, f"{self.fingerprint}-{stage}", prepare, encode)

    def _checked(self, encode: Encode) -> Encode:
        """Makes `encode` refuse vectors unlike the examples that the model was trained on."""
        on_images = self.plan.encoder.view is not None
        centre = self._weights.get(STAGE_ONE, {}).get("centring", {}).get("centre")

        def checked(examples: np.ndarray) -> np.ndarray:
            if np.ndim(examples) != 2:
                return encode(examples)
            if on_images:
                raise UserError("This workdir was trained on images, and cannot encode vectors.")
            with contextlib.suppress(ScopeParamShapeError):
                features = encode(examples)
                if centre is None or features.shape[1:] == centre.shape:
                    return features
            raise UserError(
                f"This workdir was not trained on vectors of length {np.shape(examples)[1]}. "
                "Give vectors that were made in the same way as its training data."
            )

        return checked


def _refuse_images(_: object) -> np.ndarray:
    raise UserError("This workdir was trained on vectors, and cannot encode images.")


def cosine_method(plan: Plan, name: str, whitening: Weights) -> Method:
    """Cosine to the class means, after a transform from `whitening.py`."""
    log_temperature = np.log(np.float32(plan.cosine.learner.temperature))
    weights = {"params": {"learner": {"log_temperature": log_temperature}}, "whitening": whitening}
    return plan.cosine.method(name, weights, "classifier_baseline" if whitening else None)


def plugin_warnings(settings: Flat) -> list[str]:
    """A sentence for each plug-in of a workdir that is missing now, or has changed."""
    now = {name: plugin.digest for name, plugin in plugins.REGISTERED.items()}
    return [
        f"The code of the plug-in {name} has changed since it was trained. These are the old "
        "weights under the new code: train again for figures that you can report."
        if name in now
        else f"The methods that use the plug-in {name} are left out. Give its file as --plugin."
        for name, digest in plugins.recorded(settings).items()
        if now.get(name) != digest
    ]


def load_model(workdir: str | os.PathLike[str], overrides: Flat | None = None) -> TrainedModel:
    """Loads every method of a finished workdir. `overrides` may change the test-time keys."""
    folder, overrides = Workdir(as_path(workdir)), overrides or {}
    for key in overrides:
        if key not in TEST_TIME_KEYS:
            raise UserError(f"{key} is fixed by training. Change only {', '.join(TEST_TIME_KEYS)}.")
    plan = make_plan(folder.settings() | {key: whole(overrides)[key] for key in overrides})
    warnings = plugin_warnings(plan.settings)
    if not plan.stages:
        raise UserError(warnings[0])
    for warning in warnings:
        logger.warning("%s", warning)
    stored = {stage: folder.load_weights(stage) for stage in plan.stages}
    weights = {stage: stored[stage][0] for stage in stored}
    methods, outcomes, baseline = {}, {}, None
    if plan.has_stage_one:
        for name, entry in STAGE_ONE_ROWS.items():
            methods[name] = cosine_method(plan, name, weights[STAGE_ONE].get(entry, {}))
            outcomes[name] = _outcome(stored[STAGE_ONE][1], contested=False)
        baseline = "classifier_baseline"
    for name in plan.methods:
        outcomes[name] = _outcome(stored[name][1], contested=bool(plan.models[name].baselines))
        used = outcomes[name]["fallback"] or name
        methods[name] = plan.models[used].head.method(name, weights[used], baseline)
        baseline = plan.methods[0]
    digest = hashlib.sha256(describe_inputs(plan.data).encode())
    for stage in plan.stages:
        digest.update(folder.weights_path(stage).read_bytes())
    return TrainedModel(plan, methods, [*methods][-1], digest.hexdigest()[:32], outcomes, weights)


def _outcome(record: Record, contested: bool) -> Record:
    """Whether a stage kept its first weights, and whether its generator gave way to a baseline."""
    outcome = {"untrained": record.get("best_step") == 0, "contest": None, "fallback": None}
    if not contested:
        return outcome
    if "contest" not in record:
        raise UserError(
            "This workdir's generator has not been compared with its baseline. Finish its train "
            "command, or give --config.generator.must_win=false."
        )
    contest = record["contest"]
    won = contest["gain"] > contest["gain_ci95"]
    return outcome | {"contest": contest, "fallback": None if won else contest["baseline"]}
