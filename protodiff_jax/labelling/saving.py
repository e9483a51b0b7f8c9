"""A labeller as one safetensors file, or as a folder that holds its encoders too.

The file's metadata entry `protodiff` has the settings as JSON. Its arrays are the examples, the
names' vectors, and under `fitted/` the method's own.
"""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from protodiff_jax import older_formats
from protodiff_jax.buckets import absolute, as_path, is_remote
from protodiff_jax.errors import UserError
from protodiff_jax.files import atomic_path, check_format
from protodiff_jax.hub import download, resnet12
from protodiff_jax.hub.names import absolute_name, ending, moved_name, parse_name, split_name
from protodiff_jax.labelling.class_names import Naming
from protodiff_jax.labelling.labeller import Labeller, Name, trained_methods
from protodiff_jax.labelling.related import Seen
from protodiff_jax.methods.calibration import Review

FORMAT = 3
IN_FOLDER = "classifier.safetensors"
_SETTINGS = (
    *("method", "encoder", "workdir", "names", "prompt"),
    *("fitted_method", "fingerprint", "feature_names", "temperature", "notices"),
)
_ARRAYS = ("labels", "copies", "unlabelled")


def to_bytes(labeller: Labeller, **more: Any) -> bytes:
    """What a saved file or a pickle holds."""
    settings = {key: getattr(labeller, key) for key in _SETTINGS} | more
    settings |= {"format": FORMAT, "review": labeller.review, "naming": None}
    settings |= {"classes": labeller.classes.tolist(), "classes_dtype": labeller.classes.dtype.str}
    arrays = {key: getattr(labeller, key) for key in _ARRAYS} | labeller.support._asdict()
    if naming := labeller.naming:
        settings["naming"] = {"start": naming.start, "weight": naming.weight}
        arrays |= {"name_vectors": naming.vectors, "name_centre": naming.centre}
    # A workdir may be trained further, so its method is fitted again as it opens.
    if labeller.fitted and labeller.workdir is None:
        arrays |= {f"fitted/{key}": array for key, array in labeller.fitted.items()}
    arrays = {key: np.array(array, order="C") for key, array in arrays.items()}
    return safetensors.numpy.save(arrays, {"protodiff": json.dumps(settings, default=os.fspath)})


def from_bytes(
    stored: bytes, path: Name, encoder: Name | None = None, workdir: Name | None = None
) -> Labeller:
    """The labeller in the bytes of `path`. `encoder` and `workdir` say where those have moved."""
    try:
        arrays = safetensors.numpy.load(stored)
        # The library gives the metadata of files only. The header's length comes before it.
        header = json.loads(stored[8 : 8 + int.from_bytes(stored[:8], "little")])
        settings = json.loads(header.get("__metadata__", {}).get("protodiff", "{}"))
        check_format(settings.get("format"), FORMAT, path)
        settings["workdir"] = workdir or settings["workdir"]
        if bundled := settings.get("bundled"):
            settings["encoder"] = _beside(as_path(path), bundled)
        if encoder:
            settings["encoder"] = moved_name(settings["encoder"] or str(encoder), encoder)
        trained = trained_methods(settings["encoder"], settings["workdir"])
        labeller = _assembled(*older_formats.classifier(settings, arrays, trained))
    except UserError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError, LookupError) as error:
        raise UserError(
            f"{path} is not a saved classifier, or is damaged ({error}). Fit and save it again."
        ) from error
    return labeller if labeller.fitted else labeller.refitted()


def _assembled(settings: dict[str, Any], arrays: dict[str, Any]) -> Labeller:
    naming = review = None
    if settings["naming"]:
        vectors, centre = arrays["name_vectors"], arrays["name_centre"]
        naming = Naming(vectors=vectors, centre=centre, **settings["naming"])
    if settings["review"]:
        review = Review(*settings["review"])
    fitted = {key: array for key, array in arrays.items() if key.startswith("fitted/")}
    return Labeller(
        **{key: settings[key] for key in _SETTINGS},
        **{key: arrays[key] for key in _ARRAYS},
        classes=np.array(settings["classes"], settings["classes_dtype"]),
        support=Seen(*(arrays[key] for key in Seen._fields)),
        naming=naming,
        fitted={key.removeprefix("fitted/"): array for key, array in fitted.items()},
        review=review,
    )


def _beside(file: Path, bundled: list[str]) -> str:
    """The name of the encoders that were exported with a file."""
    if is_remote(file):
        raise UserError(f"{file.parent} holds an encoder. Copy that folder to a disk first.")
    return "+".join(
        part if parse_name(part)[0] in resnet12.SHIPPED else absolute(file.parent / part)
        for part in bundled
    )


def load(path: Name, encoder: Name | None = None, workdir: Name | None = None) -> Labeller:
    """Reads what `save` or `export` wrote, and checks that its encoder is at hand."""
    file = as_path(path)
    if file.is_dir():
        file = file / IN_FOLDER
    if not file.is_file():
        raise UserError(f"{file} does not exist. Give a classifier that was saved or exported.")
    labeller = from_bytes(file.read_bytes(), file, encoder, workdir)
    labeller.open()
    return labeller


def save(labeller: Labeller, path: Name, **more: Any) -> None:
    """Writes a file that opens from any working directory."""
    if labeller.encoder is not None:
        labeller = replace(labeller, encoder=absolute_name(labeller.encoder))
    if labeller.workdir is not None:
        labeller = replace(labeller, workdir=absolute(labeller.workdir))
    with atomic_path(path) as scratch:
        scratch.write_bytes(to_bytes(labeller, **more))


def export(labeller: Labeller, folder: Name) -> None:
    """Writes a folder with the labeller and its encoders' files, which `load` opens anywhere."""
    if labeller.workdir is not None:
        raise UserError(
            f"This classifier's encoder is in the workdir {labeller.workdir}. Copy that "
            "folder along with the saved classifier, and give its new place as the workdir."
        )
    folder, bundled = as_path(folder), []
    for part in split_name(labeller.encoder) if labeller.encoder else []:
        name = parse_name(part)[0]
        if name in resnet12.SHIPPED:
            bundled.append(part)
            continue
        place = Path("encoders", str(len(bundled) + 1), Path(name).name)
        files = {place: Path(name)}
        if not resnet12.is_named(name):
            files = {place / file.name: file for file in download.model_files(name)}
        for target, file in files.items():
            with atomic_path(folder / target) as scratch:
                shutil.copyfile(file, scratch)
        bundled.append(place.as_posix() + ending(part))
    save(labeller, folder / IN_FOLDER, bundled=bundled)
