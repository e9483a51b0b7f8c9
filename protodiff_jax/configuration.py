"""Settings: a config as dotted keys, which is how it is changed, compared and stored."""

import ast
import difflib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ml_collections import ConfigDict

from protodiff_jax import plugins
from protodiff_jax.config_files import SHIPPED, run_config_file
from protodiff_jax.configs import base
from protodiff_jax.errors import UserError

Flat = dict[str, Any]
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """An experiment as the user asked for it.

    Attributes:
      name: the config's name and variants, such as `mini_1shot-cpu`.
      settings: every key, with the overrides applied.
      overrides: the keys that were given beside the config, as flags.
      shipped: whether the config is one of the package's.
    """

    name: str
    settings: Flat
    overrides: Flat = field(default_factory=dict)
    shipped: bool = False


def load_request(config: str | ConfigDict, overrides: Mapping[str, Any] | None = None) -> Request:
    """Reads `FILE_OR_NAME[:VARIANTS]`, or takes a config as it is, and applies the overrides."""
    name, shipped = "experiment", False
    if isinstance(config, str):
        path, variants, config = run_config_file(config)
        if not isinstance(config, ConfigDict):
            raise UserError(f"{path} is not one experiment. For a sweep, use `protodiff sweep`.")
        name = "-".join(filter(None, [path.stem, *variants.split(",")]))
        shipped = (SHIPPED / path.name).is_file()
    overrides = flatten(overrides or {})
    given = flatten(config) | overrides
    settings = with_plugins(whole(given))
    if idle := sorted(given.keys() - settings.keys()):
        raise UserError(
            f"config.{idle[0]} is a field of a plug-in that this experiment does not use. Name "
            "that plug-in in config.methods or config.encoder.name, or leave the key out."
        )
    return Request(name, settings, overrides, shipped)


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> Flat:
    """Dotted keys to values that JSON can hold unchanged."""
    flat: Flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = list(value) if isinstance(value, tuple) else value
    return flat


def as_config(settings: Flat) -> ConfigDict:
    """The opposite of `flatten`."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        place = nested.setdefault(section, {}) if section else nested
        place[name] = tuple(value) if isinstance(value, list) else value
    return ConfigDict(nested).lock()


def defaults() -> Flat:
    """Every built-in key, with its default."""
    return flatten(base.get_config())


def _known() -> Flat:
    found = [each.settings for each in plugins.REGISTERED.values()]
    return flatten({key: value for own in found for key, value in own.items()}) | defaults()


def whole(changes: Mapping[str, Any]) -> Flat:
    """The defaults with these changes, once their keys and types are checked."""
    known, settings = _known(), defaults()
    for key, value in flatten(changes).items():
        _check_key(key, known)
        is_whole_float = isinstance(known[key], float) and isinstance(value, int)
        if not (is_whole_float or isinstance(value, type(known[key]))):
            raise _wrong_type(key, value, known[key])
        settings[key] = float(value) if is_whole_float else value
    return settings


def with_plugins(settings: Flat) -> Flat:
    """Keeps the keys of those plug-ins that the settings use, and records their digests."""
    used = {settings["encoder.name"], *"+".join(settings["methods"]).split("+")}
    built_in, own = defaults(), Flat()
    for name in sorted(used & plugins.REGISTERED.keys()):
        plugin = plugins.REGISTERED[name]
        own[f"{plugins.SECTION}.{name}"] = plugin.digest
        for key, default in flatten(plugin.settings).items():
            value = settings.get(key, default)
            if key in built_in and value not in (default, []):
                logger.info("%s takes %s = %r from the config.", name, key, value)
            if own.setdefault(key, value) != value:
                raise UserError(f"Two plug-ins have {key}, with unlike defaults. Set that key.")
    return {key: settings[key] for key in built_in} | own


def parse_overrides(words: Sequence[str]) -> Flat:
    """Reads `--config.KEY=VALUE` and `--config.KEY VALUE`. A switch alone means true.

    >>> parse_overrides(["--config.encoder.frozen", "--config.seed", "3"])
    {'encoder.frozen': True, 'seed': 3}
    """
    known, remaining = _known(), list(words)
    changes: Flat = {}
    while remaining:
        word = remaining.pop(0)
        flag, equals, text = word.partition("=")
        key = flag.lstrip("-").removeprefix("config.")
        if not flag.startswith("--config."):
            if key in known or "config." in flag:
                raise UserError(f"Write {word} as --config.{key}={text or 'VALUE'}.")
            raise UserError(f"Unknown argument {word}. See --help.")
        _check_key(key, known)
        if not equals and remaining and not remaining[0].startswith("--"):
            text = remaining.pop(0)
        elif not equals and not isinstance(known[key], bool):
            raise UserError(f"Give {flag} a value, as in {flag}=VALUE.")
        changes[key] = _parse_value(key, text if equals or text else "true", known[key])
    return changes


def keys_ending(name: str) -> list[str]:
    """The config's keys that are `name`, or end in it.

    >>> keys_ending("shot")
    ['episode.shot', 'episodic.shot']
    """
    return [key for key in _known() if f".{key}".endswith(f".{name}")]


def _check_key(key: str, known: Flat) -> None:
    if key in known:
        return
    near = keys_ending(key) or difflib.get_close_matches(key, known, n=1)
    hint = "configs/base.py lists the keys."
    if near:
        hint = f"Did you mean {' or '.join(map(repr, near))}?"
    if key.startswith(("learner.", "generator.", "encoder.")):
        hint += " A plug-in's key needs its --plugin, and a field with a type."
    raise UserError(f"Unknown config key {key!r}. {hint}")


def _parse_value(key: str, text: str, default: Any) -> Any:
    try:
        if isinstance(default, bool):
            return _BOOLEANS[text.lower()]
        if not isinstance(default, list):
            return type(default)(text)
        items = [item.strip(" '\"") for item in text.strip("()[] ").split(",") if item.strip()]
        return items if default and isinstance(default[0], str) else [*map(ast.literal_eval, items)]
    except (KeyError, ValueError, SyntaxError) as error:
        raise _wrong_type(key, text, default) from error


def _wrong_type(key: str, value: Any, default: Any) -> UserError:
    kinds = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    kind = kinds.get(type(default), "a comma-separated list")
    return UserError(f"config.{key} takes {kind}, not {value!r}.")
