"""Unpacking zip and tar archives into the cache, within limits."""

import contextlib
import logging
import os
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO

from filelock import FileLock

from protodiff_jax.cache import cache_entry
from protodiff_jax.data.downloads import reading
from protodiff_jax.data.examples import files_key
from protodiff_jax.data.folders import is_litter
from protodiff_jax.errors import UserError

logger = logging.getLogger(__name__)

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2")
MAX_BYTES = 200 * 10**9
MAX_MEMBERS = 2_000_000
# Past the allowance, an archive may grow by this factor at most. Photographs hardly grow at all.
MAX_GROWTH = 100
ALLOWANCE_BYTES = 250 * 10**6

# A name, a size, and what opens the file; None for a folder.
Member = tuple[str, int, Callable[[], IO[bytes] | None] | None]


def is_archive(path: Path) -> bool:
    """Whether a file is named as an archive."""
    return path.name.lower().endswith(SUFFIXES)


def check_unpacked_size(path: Path, size: int) -> None:
    """Refuses a compressed file that would unpack to `size` bytes, if that is past the limit."""
    limit = min(MAX_BYTES, max(ALLOWANCE_BYTES, MAX_GROWTH * path.stat().st_size))
    if size > limit:
        raise UserError(
            f"{path} would unpack to more than {limit / 1e6:,.0f} MB, the limit for a file of its "
            "size. If you trust it, unpack it yourself."
        )


def unpack(archives: list[Path]) -> Path:
    """The folder in the cache that holds these archives' contents. Stopped work is resumed."""
    folder = cache_entry("unpacked", f"v1-{files_key(map(str, archives))[0]}")
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            scratch = folder.with_suffix(".partial")
            scratch.mkdir(exist_ok=True)
            try:
                for archive in archives:
                    logger.info("Unpacking %s into %s.", archive, folder.parent)
                    with reading(archive, "a zip or tar archive"):
                        _extract(archive, scratch)
            except UserError:
                shutil.rmtree(scratch)
                raise
            scratch.replace(folder)
    return folder


def _extract(archive: Path, folder: Path) -> None:
    with archive.open("rb") as file:
        members = _zip_members(archive) if file.read(2) == b"PK" else _tar_members(archive)
    total = 0
    for count, (name, size, open_member) in enumerate(members, 1):
        total += size
        check_unpacked_size(archive, total)
        if count > MAX_MEMBERS:
            raise UserError(f"{archive} has more than {MAX_MEMBERS:,} files. Unpack it yourself.")
        # Windows' rules are the stricter: both slashes separate, and a drive is an anchor.
        inside = PureWindowsPath(name)
        if inside.anchor or ".." in inside.parts:
            raise UserError(f"{archive} was refused: {name[:80]!r} would land outside its folder.")
        if any(map(is_litter, inside.parts)):
            continue
        target = folder.joinpath(*inside.parts)
        (target.parent if open_member else target).mkdir(parents=True, exist_ok=True)
        if open_member and not (target.exists() and os.path.getsize(target) == size):
            source = open_member()
            if source is None:
                raise UserError(
                    f"{archive} was refused: {name[:80]!r} is a link or a device, not a file. "
                    "Pack the files themselves (tar -h)."
                )
            with source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy)


def _zip_members(path: Path) -> Iterator[Member]:
    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            name = member.filename
            if member.flag_bits & 0x1:
                raise UserError(f"{path} needs a password. Unpack it yourself.")
            if not member.flag_bits & 0x800:  # macOS writes UTF-8 names without saying so.
                with contextlib.suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if name.endswith(("/", "\\")):
                yield name, 0, None
            elif stat.S_ISLNK(member.external_attr >> 16):
                yield name, 0, lambda: None
            else:
                yield name, member.file_size, partial(archive.open, member)


def _tar_members(path: Path) -> Iterator[Member]:
    with tarfile.open(path) as archive:
        seen: dict[str, tarfile.TarInfo] = {}
        for member in archive:
            # A hard link is how tar stores a second name for a file.
            held = seen[member.name] = seen[member.linkname] if member.islnk() else member
            if member.isdir():
                yield member.name, 0, None
            elif held.isfile():
                yield member.name, held.size, partial(archive.extractfile, held)
            else:
                yield member.name, 0, lambda: None
        # tarfile takes a cut between two members for the end. A true end is followed by zeros.
        archive.fileobj.seek(archive.offset)
        if not archive.fileobj.read(1 << 16).startswith(bytes(tarfile.BLOCKSIZE)):
            raise tarfile.ReadError("no end-of-archive mark")
