"""Turns a config's settings into a `Plan`. No other module reads them one by one."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from protodiff_jax import plugins
from protodiff_jax.configuration import Flat
from protodiff_jax.data.augment import View
from protodiff_jax.episodes import EpisodeSpec, Task
from protodiff_jax.errors import UserError, lookup
from protodiff_jax.generators.base import Generator
from protodiff_jax.generators.conditions import CONDITIONS
from protodiff_jax.generators.denoiser import Denoiser
from protodiff_jax.generators.memory import Memory
from protodiff_jax.learners.means import MetaBaseline
from protodiff_jax.methods.base import Fitted, Method
from protodiff_jax.models import names
from protodiff_jax.models.checks import check_settings
from protodiff_jax.models.model import NO_ENCODER, Encoder, Head, Model, Overfitting
from protodiff_jax.models.optimization import Episodic, Pretraining
from protodiff_jax.models.plan import Data, Evaluation, Plan
from protodiff_jax.runtime.sharding import DEVICE_AXIS
from protodiff_jax.workdir.folder import STAGE_ONE
from protodiff_jax.workdir.settings import INIT_DIGEST, MAY_CHANGE

Built = TypeVar("Built")
DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}


class _Reader:
    """Reads settings, and notes the keys that it has read: a stage depends on just those."""

    def __init__(self, settings: Flat) -> None:
        self.settings, self.read = settings, set[str]()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        value = self.settings[key]
        return tuple(value) if isinstance(value, list) else value

    def fork(self) -> "_Reader":
        """A reader for a later stage, which depends on all that this one does."""
        later = _Reader(self.settings)
        later.read |= self.read
        return later

    def note(self, *keys: str) -> None:
        """Counts those of the keys that exist as read."""
        self.read |= self.settings.keys() & keys

    def make(self, kind: type[Built], *sections: str, **makers: Callable[[], Any]) -> Built:
        """Fills each field from its maker, or else from the key of its name in those sections."""
        options, record = {}, kind
        for field in dataclasses.fields(record):  # type: ignore[arg-type]
            keys = [key for part in sections if (key := f"{part}.{field.name}") in self.settings]
            if field.name in makers:
                options[field.name] = makers[field.name]()
            elif keys and not (field.name == "name" and hasattr(kind, "apply")):
                options[field.name] = self[keys[0]]
            elif field.default is field.default_factory is dataclasses.MISSING:
                raise UserError(f"Give the field {field.name} of {kind.__name__} a default.")
        return kind(**options)

    def dtype(self) -> Any:
        return lookup(DTYPES, self["encoder.dtype"], "config.encoder.dtype")


def make_plan(settings: Flat) -> Plan:
    """Checks the settings, and raises a `UserError` that names the key if they cannot run."""
    check_settings(settings)
    missing = plugins.recorded(settings).keys() - plugins.REGISTERED.keys()
    first = _Reader(settings)
    name, data = first["encoder.name"], first.make(Data, "data")
    if name in missing:
        raise UserError(f"The encoder {name} is a plug-in. Give its file as --plugin.")
    pretrained = name not in names.table("encoder")
    encoder = NO_ENCODER if pretrained or name == "identity" else _encoder(first, data)
    if data.rotations and encoder.view is None:
        raise UserError("config.data.rotations needs an image encoder that is trained. Unset it.")
    # Stage 1 leaves out the seed and the episodes that validate it, so that runs over seeds and
    # shots can share one encoder. Weights that come from elsewhere depend on no recipe.
    first.note("episodic.labelled_share", INIT_DIGEST)
    trains = encoder.learns and not settings["encoder.init"]
    pretrain = (first if trains else first.fork()).make(Pretraining, "pretrain")

    second = first.fork()
    second.note("evaluation.validation_episodes", "evaluation.validation_examples")
    frozen = second["encoder.frozen"] or not encoder.learns
    init = os.path.basename(settings["encoder.init"])
    plan = Plan(
        settings,
        second["seed"],
        data,
        init or name,
        encoder,
        pretrained,
        settings["encoder.init"],
        pretrain,
        second.make(Episodic, "episodic"),
        _Reader(settings).make(Evaluation, "evaluation"),
        second.make(EpisodeSpec, "episode"),
        Head(_Reader(settings).make(MetaBaseline, "learner")),
        tuple(each for each in settings["methods"] if not missing & {*each.split("+")}),
        models={},
        keys={STAGE_ONE: frozenset(first.read - {*MAY_CHANGE})},
    )
    if frozen and not plan.has_stage_one:
        raise UserError("config.encoder.frozen needs a stage 1. Raise config.pretrain.steps.")
    for method in plan.methods:
        _add_model(plan, second, method, frozen)
    for stage in (plan.pretrain, plan.episodic):
        stage.transformation()
    return plan


def weightless_method(name: str, settings: Flat, baseline: str | None) -> Method:
    """A learner that has no weights, as a method that needs no training."""
    head = Head(_Reader(settings).make(names.table("learner")[name], "learner", slots=lambda: 1))

    def fit(key: PRNGKeyArray, task: Task) -> Fitted:
        if head.init(key, task)["learner"]:
            raise UserError(f"{name} has weights. Train it in config.methods, and give --workdir.")
        return head.fit({"params": {}}, key, task)

    score = functools.partial(head.score, {"params": {}})
    return Method(name, fit, score, head.learner.unlabelled, baseline)


def _encoder(reader: _Reader, data: Data) -> Encoder:
    name = reader["encoder.name"]
    reader.note(f"{plugins.SECTION}.{name}")
    kind = names.table("encoder")[name]
    makers = {"axis_name": lambda: DEVICE_AXIS, "dtype": reader.dtype}
    makers["widths"] = lambda: reader["encoder.widths"] or getattr(kind, "widths", ())
    view = View(data.image_size, data.min_crop, data.flip, data.mean, data.std)
    on_images = not getattr(kind, "takes_vectors", False)
    network = reader.make(kind, "encoder", **makers)
    return Encoder(network, view if on_images else None, reader["encoder.remat"])


def _add_model(plan: Plan, shared: _Reader, method: str, frozen: bool) -> None:
    """Adds the model of a name such as `protonet+mlti+protodiff`, after any that it needs."""
    reader, parts = shared.fork(), names.parse_method(method)
    reader.note(*(f"{plugins.SECTION}.{part}" for part in method.split("+")))
    head = Head(reader.make(parts.learner, "learner", slots=lambda: plan.encoder.slots))
    source, overfitting = STAGE_ONE if frozen else "", None
    baselines: tuple[str, ...] = ()
    if parts.generator:
        generator, memory = _generator(reader, parts.generator), _memory(reader, plan)
        head = Head(head.learner, generator, memory, reader["generator.detach"])
        if not frozen and reader["generator.follow"]:
            source = parts.baselines[0]
            _add_model(plan, shared, source, frozen)
        if reader["generator.must_win"]:
            baselines = parts.baselines
        for baseline in baselines:
            _add_model(plan, shared, baseline, frozen)
        prefix = "overfit.frozen_" if source else "overfit."
        overfitting = reader.make(
            Overfitting,
            "overfit",
            steps=lambda: reader[f"{prefix}steps"],
            learning_rate=lambda: reader[f"{prefix}learning_rate"],
        )
    encoder = NO_ENCODER if source else plan.encoder
    model = Model(encoder, head, parts.transform, overfitting, source, baselines)
    plan.models[method] = model
    plan.keys[method] = frozenset(reader.read - {*MAY_CHANGE})


def _generator(reader: _Reader, kind: type[Generator]) -> Generator:
    return reader.make(
        kind,
        "generator",
        "sampler",
        network=lambda: reader.make(Denoiser, "generator", "sampler", dtype=reader.dtype),
        condition=lambda: lookup(CONDITIONS, reader["generator.condition"], "generator condition"),
        sampler=lambda: reader["sampler.name"],
        dtype=reader.dtype,
    )


def _memory(reader: _Reader, plan: Plan) -> Memory | None:
    blend = 0.0 if plan.pretrained else reader["generator.blend"]
    memory = Memory(
        blend=blend,
        blend_floor=reader["generator.blend_floor"],
        blend_partners=reader["generator.blend_partners"],
        blend_affinity=reader["generator.blend_affinity"],
        gate=reader["sampler.gate"],
        # The memory explains a blended class wholly, so on those a generator learns to trust it as
        # at one shot, however many examples they have.
        shot=1 if blend else plan.train_spec.shot,
        fade=reader["sampler.fade"],
    )
    return memory if reader["generator.memory"] else None
