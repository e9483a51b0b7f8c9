"""Generators: from vanilla prototypes to better ones."""

from protodiff_jax.generators.base import Generator
from protodiff_jax.generators.diffusion import Diffusion
from protodiff_jax.generators.regressors import Regressor

GENERATORS: dict[str, type[Generator]] = {"protodiff": Diffusion, "transformer": Regressor}
