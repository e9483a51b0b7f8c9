"""Encoders' files inside a folder of ours, which then opens on any machine, with no network."""

import filecmp
import itertools
import os
import shutil
from pathlib import Path

from protodiff_jax.buckets import local_copy
from protodiff_jax.files import atomic_path
from protodiff_jax.hub import download, resnet12, tuned
from protodiff_jax.hub.names import ending, parse_name


def beside(folder: Path, bundled: list[str]) -> str:
    """The name of the encoders that `bundle` put in a folder, joined."""
    return "+".join(
        part if parse_name(part)[0] in resnet12.SHIPPED else str(folder / part) for part in bundled
    )


def bundle(part: str, folder: Path) -> str:
    """Copies an encoder's files into the folder, unless they are there. Returns its new name."""
    name = parse_name(part)[0]
    if name in resnet12.SHIPPED:
        return part
    short = Path(name if os.path.exists(name) else name.partition("#")[0]).name
    if resnet12.is_named(name):
        files = {Path(short): Path(name)}
    elif tuned.is_tuned(name):
        own = [Path(name, tuned.FILE), *filter(Path.is_file, Path(name, "encoders").rglob("*"))]
        files = {short / file.relative_to(name): file for file in own}
    else:
        files = {Path(short, file.name): file for file in download.model_files(name)}
    # Other files are never replaced: the classifier that is there needs them until it is, too.
    for number in itertools.count(1):
        place = Path("encoders", str(number))
        present = [each for each in files if (folder / place / each).exists()]
        if all(_equal_files(files[each], folder / place / each) for each in present):
            break
    for each in files.keys() - present:
        with atomic_path(folder / place / each) as scratch:
            shutil.copyfile(files[each], scratch)
    return (place / short).as_posix() + ending(part)


def _equal_files(source: Path, target: Path) -> bool:
    with local_copy(target) as local:
        return filecmp.cmp(source, local)
