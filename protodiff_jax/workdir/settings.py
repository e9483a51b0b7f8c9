"""The settings that a workdir stores, and whether a command asks for the same experiment."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from protodiff_jax import __version__, older_formats, plugins
from protodiff_jax.configuration import Flat, Request, defaults
from protodiff_jax.errors import UserError

# These change how the weights are computed, or where a file lies, and not what the weights are.
MAY_CHANGE = ("quick_compile", "encoder.remat", "overfit.tasks", "encoder.init")
# The digest of the network that `encoder.init` names. It is stored, and cannot be set.
INIT_DIGEST = "encoder.digest"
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


def reconcile(
    description: dict[str, Any], request: Request, workdir: Path, taken: Mapping[str, int]
) -> Flat:
    """The settings to run in a started workdir. It goes on with its own.

    What the user asks for differently is refused, unless it leaves the weights as they are, or is
    a number of steps that is no less than those `taken`.
    """
    merged, differences = completed(description["config"], workdir), []
    for key in request.settings | merged:
        here, there = request.settings.get(key), merged.get(key)
        if here == there:
            continue
        if _is_our_change(key, description, request):
            logger.warning("The default of %s has changed; keeping %r.", key, there)
        elif key in MAY_CHANGE or key in taken and here and there and here >= taken[key]:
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


def _is_our_change(key: str, description: dict[str, Any], request: Request) -> bool:
    """Whether a key differs only because our defaults have changed since the workdir began."""
    usual = defaults()
    if key not in usual or key in request.overrides or key in description["flags"]:
        return False
    same_config = request.shipped and request.name == description["name"]
    if same_config and description["release"] != __version__:
        return True
    was_default = description["config"].get(key) == description["defaults"].get(key)
    return was_default and request.settings[key] == usual[key]
