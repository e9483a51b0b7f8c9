"""Training: pmapped steps, one outer loop, checkpoints, and the workdir that holds them."""

from protodiff_jax.training.step import TrainState, init_state, make_train_step
from protodiff_jax.training.trained import TrainedModel, load_model

__all__ = ["TrainState", "TrainedModel", "init_state", "load_model", "make_train_step"]
