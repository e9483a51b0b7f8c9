"""Converts what earlier releases stored, as it is opened. No other module knows of their forms."""

import importlib
import json
import re
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

# What a workdir that predates a key was trained with, where that is not the key's default.
_BEFORE_THE_KEY = {
    "generator.follow": False,
    "generator.blend_floor": 0.0,
    "generator.blend_partners": 1,
    "generator.must_win": False,
    "sampler.gate": 0.0,
    "sampler.fade": 0.0,
}


def workdir_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """A workdir's config, with those later keys whose defaults would change its meaning."""
    return _BEFORE_THE_KEY | stored


def workdir_description(stored: dict[str, Any]) -> dict[str, Any]:
    """A workdir's `config.json`. Format 1 knew its data only by the classes' names and sizes."""
    if stored["format"] > 1:
        return stored
    config, defaults = stored["config"], stored.get("defaults", {})
    flags = [key for key in config if key in defaults and config[key] != defaults[key]]
    trained_on = [stored["data"]["train"]] if "data" in stored else []
    return stored | {"release": "0.1.0", "flags": flags, "examples": {}, "trained_on": trained_on}


def stage_weights(arrays: dict[str, Any]) -> dict[str, Any]:
    """A stage's arrays by name. Format 1 kept a generator's memory among its parameters."""
    moved = {"params/generator/memory": "memory"}
    return {moved.get(name, name): array for name, array in arrays.items()}


# To a classifier of format 1 or 2 these names meant untrained methods, which now have their own.
_UNTRAINED = {
    "simpleshot": "centred_cosine",
    "nca": "soft_neighbours",
    "soft_kmeans": "cosine_kmeans",
    "imp": "untrained_imp",
    "protodiff": "mixing",
    "protodiff_regressor": "mixing",
    "mixing_regressor": "mixing",
    "mixing_v1": "mixing",
    "mixing_v1_regressor": "mixing",
}


def classifier(
    settings: dict[str, Any],
    arrays: dict[str, Any],
    trained: Mapping[str, Any],
    sketch: Callable[[Any], Any],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A saved classifier's settings and arrays. `trained` are the methods of its workdir.

    Format 1 has only the examples, and format 2 may hold the fit of a network that is gone. Both
    come out with no fit, and so are fitted again. Format 2's thumbnails become their `sketch`.
    """
    if settings["format"] > 2:
        return settings, arrays
    no_fit: dict[str, Any] = {"temperature": 1.0, "review": None, "notices": []}
    settings = {"names": True, "prompt": None, "naming": None} | no_fit | settings
    settings |= settings.get("labeller", {})
    if settings["encoder"]:  # Every PyTorch checkpoint was read in the way that `:plain` names.
        checkpoint = r"\.(pth|pt|tar|ckpt)(@\d+)?(?=\+|$)"
        settings["encoder"] = re.sub(checkpoint, r"\g<0>:plain", str(settings["encoder"]))
    if settings["fitted_method"].startswith("mixing_v1"):
        arrays = {key: array for key, array in arrays.items() if not key.startswith("fitted/")}
    has_pool = len(arrays["unlabelled"]) > 0
    # A trained method hid its namesake, unless there was a pool that only the namesake could read.
    hiding = [name for name, method in trained.items() if method.reads_unlabelled or not has_pool]
    for key in ("method", "fitted_method"):
        if settings[key] not in hiding:
            settings[key] = _UNTRAINED.get(settings[key], settings[key])
    features = arrays["support"]
    count, copies = len(features), arrays.get("copies", np.arange(len(features)))
    # The method was the one source of evidence, and its temperature was among the review's fields.
    settings["sources"] = []
    if any(key.startswith("fitted/") for key in arrays):
        weight = 1 / settings["temperature"]
        name = settings["fitted_method"]
        settings["sources"] = [("the examples", 0, features.shape[1], weight, name)]
        arrays = {key.replace("fitted/", "fitted/0/"): array for key, array in arrays.items()}
    if review := settings["review"]:
        settings["review"] = [*review[:3], review[4]]
    unknown = np.zeros(count, np.uint64)
    marks = {"digests": unknown, "origins": unknown, "roles": np.zeros(count, np.uint8)}
    marks |= {"held_out_labels": np.full(count, -1), "held_out_confidence": np.zeros(count)}
    marks["sketches"] = sketch(arrays.get("thumbnails", features[:, :0]))
    return settings, arrays | marks | {"features": features, "copies": copies, "relatives": copies}


def pickled_classifier(state: dict[str, Any]) -> dict[str, Any]:
    """A `FewShotClassifier`'s state, in which its old objects have become a saved file's bytes."""
    state = {"names": True, "prompt": None} | state
    if "_examples" in state:
        support, labels, pool = state.pop("_examples")
        del state["_labeller"]
        settings = {key: state[key] for key in ("method", "encoder", "workdir")}
        settings |= {"format": 1, "fingerprint": state.pop("_fingerprint")}
        settings["fitted_method"] = state["method_"]
        arrays = {"support": support, "labels": labels, "unlabelled": pool}
    elif "_model" in state:
        settings, arrays = _in_format_2(state.pop("_model"))
    else:
        return state
    classes, columns = state["classes_"], state.get("feature_names_in_")
    settings |= {"classes": classes.tolist(), "classes_dtype": classes.dtype.str}
    settings["feature_names"] = None if columns is None else columns.tolist()
    arrays = {key: np.array(array, order="C") for key, array in arrays.items()}
    metadata = {"protodiff": json.dumps(settings, default=str)}
    return state | {"_saved": safetensors.numpy.save(arrays, metadata)}


def _in_format_2(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    choices = "method", "encoder", "workdir", "names", "prompt"
    settings = dict(zip(choices, model.recipe, strict=True))
    settings |= {"format": 2, "fitted_method": model.method, "fingerprint": model.fingerprint}
    arrays = {"labels": model.labels, "unlabelled": model.unlabelled}
    arrays["support"], arrays["thumbnails"] = model.support
    if model.copies is not None:
        arrays["copies"] = model.copies
    if model.naming:
        start, arrays["name_vectors"], arrays["name_centre"], weight = model.naming
        settings["naming"] = {"start": start, "weight": weight}
    if model.labeller:
        fitted, settings["temperature"], settings["review"], settings["notices"] = model.labeller
        arrays |= {f"fitted/{key}": array for key, array in fitted.items()}
    return settings, arrays


class _Record(tuple):
    """Stands in for any named tuple or data class in an old pickle."""

    def __new__(cls, *fields: object) -> "_Record":
        return super().__new__(cls, fields)


def admit_pickled_names(package: str) -> None:
    """Lets `pickle` find the classes that old pickles name in the labelling package and below."""
    for name in ("Examples", "Labeller", "Review"):
        setattr(sys.modules[package], name, _Record)
    for name in ("classifier", "copies", "fitting", "model", "naming"):
        module = types.ModuleType(f"{package}.{name}")
        vars(module)["__getattr__"] = _pickled_class
        sys.modules[module.__name__] = module


def _pickled_class(name: str) -> type:
    if name == "FewShotClassifier":
        return importlib.import_module("protodiff_jax").FewShotClassifier
    if name in ("Labeller", "Model", "Naming", "Recipe", "Review", "Seen"):
        return _Record
    raise AttributeError(name)
