"""The settings that a workdir stores, and whether a command asks for the same experiment."""

import logging
from pathlib import Path
from typing import Any

from protodiff_jax import older_formats, plugins
from protodiff_jax.configuration import Flat, Request, defaults
from protodiff_jax.errors import UserError

# These change how the weights are computed, or where a file lies, and not what the weights are.
MAY_CHANGE = ("quick_compile", "encoder.remat", "overfit.tasks", "encoder.init")
# The digest of the network that `encoder.init` names. It is stored, and cannot be set.
INIT_DIGEST = "encoder.digest"
_MAY_GROW = ("pretrain.steps", "episodic.steps")
# Changes to `:paper` and `:cpu` since the first release, which a user's own file inherits.
_REVISED = [
    ("episodic.freeze_statistics", True, False),
    ("episodic.validate_every", 1000, 200),
    ("episodic.steps", 400, 1200),
]
logger = logging.getLogger(__name__)


def predated(stored: Flat) -> Flat:
    """The keys that a stored config lacks, with the values that keep its meaning."""
    every = defaults() | older_formats.workdir_settings(stored)
    return {key: value for key, value in every.items() if key not in stored}


def completed(stored: Flat, source: Path) -> Flat:
    """A stored config, with every key of this release."""
    unknown = stored.keys() - defaults().keys() - {INIT_DIGEST}
    if plugins.recorded(stored):
        own = (plugins.SECTION, "learner", "generator", "encoder")
        unknown = {key for key in unknown if key.partition(".")[0] not in own}
    if unknown:
        raise UserError(
            f"{source} has keys that this release lacks: {', '.join(sorted(unknown))}. "
            "Upgrade protodiff-jax, or use the copy that trained it."
        )
    return defaults() | predated(stored) | stored


def reconcile(description: dict[str, Any], request: Request, workdir: Path) -> Flat:
    """The settings to run in a started workdir: its own, with any more steps that are asked for."""
    stored, chosen_then = description["config"], description["defaults"]
    merged, differences = completed(stored, workdir), []
    usual, first_release = defaults(), "generator.follow" not in stored
    for key in request.settings | merged:
        here, there = request.settings.get(key), merged.get(key)
        if here == there:
            continue
        if key in stored:
            ours = key in chosen_then and stored[key] == chosen_then[key]
            ours &= key in request.defaults and here == request.defaults[key]
            ours |= first_release and (key, there, here) in _REVISED and bool(request.defaults)
        else:
            ours = key in usual and (bool(request.defaults) or here == usual[key])
        if ours and description["name"] == request.name and key not in request.overrides:
            logger.warning("The default of %s has changed; keeping %r.", key, there)
        elif key in MAY_CHANGE or (key in _MAY_GROW and here > there > 0):  # type: ignore[operator]
            merged[key] = here
        elif key.startswith(f"{plugins.SECTION}.") and here and there:
            differences.append(f"{key} (the plug-in's code has changed)")
        elif key.startswith(f"{plugins.SECTION}.") and there:
            differences.append(f"{key} (it is not in use here; give its file as --plugin)")
        else:
            differences.append(f"{key} (there {there!r}, here {here!r})")
    if differences:
        cure = "Choose another --workdir."
        if all(difference.startswith("sampler.") for difference in differences):
            cure = "To test with another sampler, give those flags to `protodiff eval`."
        raise UserError(
            f"{workdir} holds another experiment. These keys differ: "
            f"{'; '.join(differences)}. {cure}"
        )
    return merged
