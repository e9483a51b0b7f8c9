"""An experiment as typed objects. `build.make_plan` makes one; configs/base.py has the meanings."""

import dataclasses
from dataclasses import dataclass

from ml_collections import ConfigDict

from protodiff_jax.configuration import Flat, as_config
from protodiff_jax.data.pixels import Pixels
from protodiff_jax.episodes import EpisodeSpec
from protodiff_jax.models.model import Encoder, Head, Model
from protodiff_jax.models.optimization import Episodic, Pretraining
from protodiff_jax.workdir.folder import STAGE_ONE


@dataclass(frozen=True)
class Data:
    """Which examples are read, and how."""

    name: str
    store_size: int
    resize: int
    stretch: bool
    image_size: int
    channels: int
    invert: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rotations: bool
    min_crop: float
    flip: bool
    examples_per_class: int
    validate_on_train: bool

    @property
    def pixels(self) -> Pixels:
        """How images are stored."""
        return Pixels.stored(self.store_size, self.channels, self.invert, self.resize, self.stretch)


@dataclass(frozen=True)
class Evaluation:
    """How much is validated and tested."""

    dataset: str
    episodes: int
    validation_episodes: int
    validation_examples: int


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything that a run needs from its config.

    Attributes:
      settings: the config that it was made from.
      encoder_name: as tables show it.
      encoder: the one that stage 1 trains; the identity where there is nothing to train.
      pretrained: whether the features come from a model hub, a folder or a checkpoint, unchanged.
      init: the trained network that takes the place of stage 1, if there is one.
      cosine: the head of stage 1's rows.
      methods: those that are tested, less any whose plug-in is missing.
      models: one for each of those, and for each method that one follows, in training order.
      keys: for each stage, the keys that its weights depend on.
    """

    settings: Flat
    seed: int
    data: Data
    encoder_name: str
    encoder: Encoder
    pretrained: bool
    init: str
    pretrain: Pretraining
    episodic: Episodic
    evaluation: Evaluation
    test_spec: EpisodeSpec
    cosine: Head
    methods: tuple[str, ...]
    models: dict[str, Model]
    keys: dict[str, frozenset[str]]

    @property
    def config(self) -> ConfigDict:
        """The settings in the form that a config file gives them."""
        return as_config(self.settings)

    @property
    def has_stage_one(self) -> bool:
        """Whether there are useful features before stage 2."""
        return self.pretrain.steps > 0 or bool(self.init) or not self.encoder.learns

    @property
    def takes_vectors(self) -> bool:
        """Whether the examples are vectors, and not images."""
        return self.encoder.view is None and not self.pretrained

    @property
    def stages(self) -> list[str]:
        """In the order in which they are trained."""
        return [STAGE_ONE] * self.has_stage_one + list(self.models)

    @property
    def train_spec(self) -> EpisodeSpec:
        """The episodes of stage 2."""
        keys = ("way", "shot", "query", "labelled_share")
        changes = {key: value for key in keys if (value := getattr(self.episodic, key))}
        return dataclasses.replace(self.test_spec, **changes)

    def episodic_for(self, method: str) -> Episodic:
        """Stage 2 of one method. One with no generator may have a length and a rate of its own."""
        shared = self.episodic
        if self.models[method].head.generator:
            return shared
        steps = min(shared.steps, shared.baseline_steps or shared.steps)
        rate = shared.baseline_learning_rate or shared.learning_rate
        return dataclasses.replace(shared, steps=steps, learning_rate=rate)

    def steps(self, stage: str) -> list[int]:
        """How long stage 1, any method that this stage follows, and the stage itself train."""
        if stage == STAGE_ONE:
            return [self.pretrain.steps]
        return [*self.steps(self.models[stage].source or STAGE_ONE), self.episodic_for(stage).steps]

    def agrees(self, settings: Flat, stage: str) -> bool:
        """Whether these other settings would give a stage the same weights."""
        return all(settings.get(key) == self.settings[key] for key in self.keys[stage])
