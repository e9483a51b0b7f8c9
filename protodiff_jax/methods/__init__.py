"""Methods that need no training, by name."""

from protodiff_jax.methods import support_only, with_unlabelled
from protodiff_jax.methods.base import Fitted, Method

__all__ = ["METHODS", "Fitted", "Method"]

METHODS = {method.name: method for method in (*support_only.METHODS, *with_unlabelled.METHODS)}
