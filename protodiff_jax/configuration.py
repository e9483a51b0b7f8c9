"""Finds config files, applies `--config.KEY=VALUE` overrides, and flattens configs for storage."""

import ast
import os
import runpy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from protodiff_jax.configs import base
from protodiff_jax.errors import UserError, suggestion

Flat = dict[str, Any]
SHIPPED = Path(base.__file__).resolve().parent
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Request:
    """An experiment as the user asked for it.

    Attributes:
      name: the config's name and variants, such as `mini_1shot-cpu`.
      config: with the overrides applied.
      defaults: the values that this release, and not the user, chose.
    """

    name: str
    config: ConfigDict
    defaults: Flat


def run_config_file(spec: str) -> tuple[Path, str, Any]:
    """For `FILE_OR_NAME[:VARIANTS]`: the file, the variants, and what `get_config` returns."""
    location, _, variants = spec.rpartition(":") if ":" in Path(spec).name else (spec, "", "")
    path = Path(os.path.expanduser(location))
    if not path.is_file():
        names = {file.stem for file in SHIPPED.glob("[a-z]*.py")} - {"base"}
        if path.stem not in names or str(path.parent) not in (".", "configs"):
            raise UserError(f"There is no config {location}. {suggestion(path.stem, names)}")
        path = SHIPPED / f"{path.stem}.py"
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        return path.resolve(), variants, get_config(variants) if variants else get_config()
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{path} did not give a config ({type(error).__name__}: {error}). "
            "It must be Python that defines get_config(variants='')."
        ) from error


def load_request(spec: str, overrides: Sequence[str] = ()) -> Request:
    """Reads `FILE_OR_NAME[:VARIANTS]`, and applies command-line overrides."""
    path, variants, given = run_config_file(spec)
    if not isinstance(given, ConfigDict):
        raise UserError(f"{path} is not one experiment. If it is a sweep, use `protodiff sweep`.")
    flat = flatten(given)
    defaults = flat if path.parent == SHIPPED else flatten(base.get_config())
    name = "-".join(filter(None, [path.stem, *variants.split(",")]))
    return Request(name, from_flat(flat | parse_overrides(overrides)), defaults)


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> Flat:
    """Dotted keys to values that JSON can hold unchanged."""
    flat: Flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = list(value) if isinstance(value, tuple) else value
    return flat


def from_flat(flat: Flat) -> ConfigDict:
    """A whole config: the defaults, changed by these keys."""
    config = base.get_config()
    known = flatten(config)
    for key, value in flat.items():
        _check_key(key, known)
        try:
            config.update_from_flattened_dict({key: tuple(value) if type(value) is list else value})
        except TypeError as error:
            raise _wrong_type(key, value, known[key]) from error
    return config.lock()


def parse_overrides(words: Sequence[str]) -> Flat:
    """Reads `--config.KEY=VALUE` and `--config.KEY VALUE`."""
    known = flatten(base.get_config())
    changes: Flat = {}
    remaining = iter(words)
    for word in remaining:
        flag, equals, text = word.partition("=")
        key = flag.lstrip("-").removeprefix("config.")
        if not flag.startswith("--config."):
            if key in known or "config." in flag:
                raise UserError(f"Write {word} as --config.{key}={text or 'VALUE'}.")
            raise UserError(f"Unknown argument {word}. See --help.")
        _check_key(key, known)
        if not equals:
            text = next(remaining, "true" if isinstance(known[key], bool) else "")
        changes[key] = _parse_value(key, text, known[key])
    return changes


def keys_ending(name: str) -> list[str]:
    """The config's keys that are `name`, or end in it.

    >>> keys_ending("shot")
    ['episode.shot', 'episodic.shot']
    """
    return [key for key in flatten(base.get_config()) if f".{key}".endswith(f".{name}")]


def _check_key(key: str, known: Flat) -> None:
    if key not in known:
        same_ending = keys_ending(key)
        hint = f"Did you mean {' or '.join(same_ending)}?" if same_ending else None
        raise UserError(f"Unknown config key {key!r}. {hint or suggestion(key, known)}")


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
