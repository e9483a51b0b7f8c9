"""Generators: from vanilla prototypes to better ones."""

from protodiff_jax.generators.base import Generator
from protodiff_jax.generators.diffusion import Diffusion
from protodiff_jax.generators.flow import Flow
from protodiff_jax.generators.regressors import MLPRegressor, Regressor
from protodiff_jax.generators.vae import VAE

GENERATORS: dict[str, type[Generator]] = {
    "protodiff": Diffusion,
    "mlp": MLPRegressor,
    "transformer": Regressor,
    "vae": VAE,
    "flow": Flow,
}
