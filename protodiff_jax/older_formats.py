"""Converts what earlier releases stored, as it is opened. No other module knows of their forms."""

from typing import Any

# What a workdir that predates a key was trained with, where that is not the key's default.
_BEFORE_THE_KEY = {
    "generator.follow": False,
    "generator.blend_floor": 0.0,
    "generator.blend_partners": 1,
    "sampler.gate": 0.0,
}


def workdir_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """A workdir's config, with those later keys whose defaults would change its meaning."""
    return _BEFORE_THE_KEY | stored


def stage_weights(arrays: dict[str, Any]) -> dict[str, Any]:
    """A stage's arrays by name. Format 1 kept a generator's memory among its parameters."""
    moved = {"params/generator/memory": "memory"}
    return {moved.get(name, name): array for name, array in arrays.items()}
