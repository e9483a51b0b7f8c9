"""A labeller as one safetensors file, or as a folder that holds its encoders too.

The file's metadata entry `protodiff` has the settings as JSON. Its arrays are the examples, the
names' vectors, and under `fitted/N/` those of each source. No thumbnail or file name is among
them. The entry `checksum` is the SHA-256 of the whole file, with zeros in the place of its value.
"""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors
import safetensors.numpy

from protodiff_jax import older_formats
from protodiff_jax.buckets import absolute, as_path, is_remote
from protodiff_jax.errors import UserError, counted
from protodiff_jax.files import (
    atomic_path,
    check_format,
    check_writable,
    holds_something,
    state_path,
)
from protodiff_jax.hub import bundles, pinned_name
from protodiff_jax.hub.names import absolute_name, moved_name, split_name
from protodiff_jax.labelling.class_names import Naming
from protodiff_jax.labelling.evidence import Review, Source
from protodiff_jax.labelling.labeller import Labeller, Name, trained_methods
from protodiff_jax.labelling.related import have_same
from protodiff_jax.labelling.seen import Seen, sketch

FORMAT = 3
IN_FOLDER = "classifier.safetensors"
_SETTINGS = (
    *("method", "encoder", "workdir", "names", "prompt"),
    *("fitted_method", "fingerprint", "feature_names", "notices"),
)
_ARRAYS = ("labels", "copies", "relatives", "unlabelled", "held_out_labels", "held_out_confidence")
_MARKS = ("digests", "sketches", "origins", "roles")
_BLANK_CHECKSUM = "0" * 64

logger = logging.getLogger(__name__)


def to_bytes(labeller: Labeller, **more: Any) -> bytes:
    """What a saved file or a pickle holds."""
    settings = {key: getattr(labeller, key) for key in _SETTINGS} | more
    settings |= {"format": FORMAT, "review": labeller.review, "naming": None}
    settings |= {"classes": labeller.classes.tolist(), "classes_dtype": labeller.classes.dtype.str}
    arrays = {key: getattr(labeller, key) for key in _ARRAYS}
    arrays |= {key: getattr(labeller.support, key) for key in ("features", *_MARKS)}
    if naming := labeller.naming:
        settings["naming"] = {"start": naming.start, "weight": naming.weight}
        arrays |= {"name_vectors": naming.vectors, "name_centre": naming.centre}
    # A workdir may be trained further, so its method is fitted again as it opens.
    sources = labeller.sources if labeller.workdir is None else ()
    settings["sources"] = [source[:-1] for source in sources]
    for number, source in enumerate(sources):
        arrays |= {f"fitted/{number}/{key}": array for key, array in source.fitted.items()}
    if labeller.encoder is not None and "bundled" not in more:
        with contextlib.suppress(UserError):  # Its folder may have gone since the fit.
            settings["encoder"] = pinned_name(labeller.encoder)
    arrays = {key: np.array(array, order="C") for key, array in arrays.items()}
    metadata = {"protodiff": json.dumps(settings, default=os.fspath), "checksum": _BLANK_CHECKSUM}
    blank = safetensors.numpy.save(arrays, metadata)
    return _with_checksum(blank, _BLANK_CHECKSUM, hashlib.sha256(blank).hexdigest())


def _with_checksum(stored: bytes, old: str, new: str) -> bytes:
    return stored.replace(f'"checksum":"{old}"'.encode(), f'"checksum":"{new}"'.encode(), 1)


def from_bytes(
    stored: bytes, path: Name, encoder: Name | None = None, workdir: Name | None = None
) -> Labeller:
    """The labeller in the bytes of `path`. `encoder` and `workdir` say where those have moved."""
    with _reading(path):
        settings, arrays = _parsed(stored, path)
        settings["workdir"] = workdir or settings["workdir"]
        if bundled := settings.get("bundled"):
            settings["encoder"] = _beside(as_path(path), bundled)
        if encoder:
            settings["encoder"] = moved_name(settings["encoder"] or str(encoder), encoder)
        trained = trained_methods(settings["encoder"], settings["workdir"])
        labeller = _assembled(*older_formats.classifier(settings, arrays, trained, sketch))
    return labeller if labeller.sources else labeller.refitted()


@contextlib.contextmanager
def _reading(path: Name) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError, LookupError) as error:
        raise UserError(
            f"{path} is not a saved classifier, or is damaged ({error}). Restore it from a copy, "
            "or fit it again."
        ) from error


def _parsed(stored: bytes, path: Name) -> tuple[dict[str, Any], dict[str, Any]]:
    arrays = safetensors.numpy.load(stored)
    # The library gives the metadata of files only. The header's length comes before it.
    header = json.loads(stored[8 : 8 + int.from_bytes(stored[:8], "little")])
    metadata = header.get("__metadata__", {})
    settings = json.loads(metadata.get("protodiff", "{}"))
    check_format(settings.get("format"), FORMAT, path)
    if "checksum" in metadata or settings["format"] == FORMAT:
        blank = _with_checksum(stored, metadata["checksum"], _BLANK_CHECKSUM)
        if hashlib.sha256(blank).hexdigest() != metadata["checksum"]:
            raise ValueError("its checksum does not match")
    return settings, arrays


def _assembled(settings: dict[str, Any], arrays: dict[str, Any]) -> Labeller:
    naming = review = None
    if settings["naming"]:
        vectors, centre = arrays["name_vectors"], arrays["name_centre"]
        naming = Naming(vectors=vectors, centre=centre, **settings["naming"])
    if settings["review"]:
        review = Review(*settings["review"])
    sources = [Source._make([*fields, {}]) for fields in settings["sources"]]
    for key, array in arrays.items():
        if key.startswith("fitted/"):
            _, number, name = key.split("/", 2)
            sources[int(number)].fitted[name] = array
    return Labeller(
        **{key: settings[key] for key in _SETTINGS},
        **{key: arrays[key] for key in _ARRAYS},
        classes=np.array(settings["classes"], settings["classes_dtype"]),
        support=Seen.of(arrays["features"])._replace(**{key: arrays[key] for key in _MARKS}),
        naming=naming,
        sources=sources,
        review=review,
    )


def _beside(file: Path, bundled: list[str]) -> str:
    """The name of the encoders that were exported with a file."""
    if is_remote(file):
        raise UserError(f"{file.parent} holds an encoder. Copy that folder to a disk first.")
    return bundles.beside(file.resolve().parent, bundled)


def file_of(path: Name) -> Path:
    """The file that a path means: itself, or the classifier in a folder that `export` wrote."""
    exported = as_path(path) / IN_FOLDER
    return exported if exported.is_file() else as_path(path)


def load(path: Name, encoder: Name | None = None, workdir: Name | None = None) -> Labeller:
    """Reads what `save` or `export` wrote, and checks that its encoder is at hand."""
    file = file_of(path)
    if not file.is_file():
        absent = file / IN_FOLDER if file.is_dir() else file
        raise UserError(f"{absent} does not exist. Give a classifier that was saved or exported.")
    labeller = from_bytes(file.read_bytes(), file, encoder, workdir)
    labeller.open()
    return labeller


@contextlib.contextmanager
def locked(file: Path) -> Iterator[None]:
    """Makes this user's other runs wait, from reading a classifier to replacing it.

    A run on another machine does not wait, but `check_keeps` refuses the later of the two.
    """
    name = hashlib.sha256(os.fsencode(os.path.realpath(file))).hexdigest()
    lock = filelock.FileLock(state_path("locks", name))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        logger.info("Waiting for another run that is saving %s.", file)
        lock.acquire()
    except OSError:  # There is nowhere to keep a lock.
        pass
    try:
        yield
    finally:
        lock.release()


def check_replaceable(file: Path) -> Labeller | None:
    """Refuses a file that is no saved classifier. Returns the one that is there, not fitted."""
    check_writable(file)
    if not holds_something(file):
        return None
    try:
        with _reading(file):
            settings, arrays = _parsed(file.read_bytes(), file)
            return _assembled(*older_formats.classifier(settings, arrays, {}, sketch))
    except UserError as error:
        raise UserError(
            f"{file} is not a classifier that this release can read, and would be lost. Give "
            "another name, or add --overwrite (in Python, overwrite=True) to replace it."
        ) from error


def check_keeps(labeller: Labeller, file: Path) -> None:
    """Refuses to replace a classifier that has examples or classes which this labeller lacks."""
    earlier = check_replaceable(file)
    if earlier is None:
        return
    examples = int((~have_same(earlier.support, labeller.support)).sum())
    classes = set(np.delete(earlier.classes, earlier.shown)) - set(labeller.classes)
    if examples or classes:
        lost = counted(examples, "example", ",") if examples else counted(len(classes), "class")
        raise UserError(
            f"{file} has {lost} that would be lost. To add to it, run predict with it as --model. "
            "Or give another name, or add --overwrite to replace it."
        )


def save(labeller: Labeller, file: Path) -> None:
    """Writes a file that opens from any working directory. In an export, that stays whole."""
    folder = file.parent if is_remote(file) else Path(os.path.realpath(file)).parent
    is_export = (folder / IN_FOLDER).is_file() and (folder / "encoders").is_dir()
    if is_export and labeller.workdir is None:
        export(labeller, folder / Path(os.path.realpath(file)).name)
    else:
        _write(labeller, file)


def export(labeller: Labeller, file: Path) -> None:
    """Writes a file, and beside it its encoders' files, so that their folder opens anywhere."""
    if labeller.workdir is not None:
        raise UserError(
            f"This classifier's encoder is in the workdir {labeller.workdir}. Copy that "
            "folder along with the saved classifier, and give its new place as the workdir."
        )
    parts = split_name(labeller.encoder) if labeller.encoder else []
    _write(labeller, file, bundled=[bundles.bundle(part, file.parent) for part in parts])


def _write(labeller: Labeller, file: Path, **more: Any) -> None:
    if labeller.encoder is not None:
        labeller = replace(labeller, encoder=absolute_name(labeller.encoder))
    if labeller.workdir is not None:
        labeller = replace(labeller, workdir=absolute(labeller.workdir))
    with atomic_path(file) as scratch:
        scratch.write_bytes(to_bytes(labeller, **more))
