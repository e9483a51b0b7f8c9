"""Unpacking zip and tar archives into the cache, within limits."""

import contextlib
import logging
import os
import re
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from protodiff_jax.cache import cache_entry, files_key
from protodiff_jax.data.downloads import reading
from protodiff_jax.errors import UserError

logger = logging.getLogger(__name__)

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".txz", ".tar.bz2", ".tbz2")
MAX_BYTES = 200 * 10**9
MAX_MEMBERS = 2_000_000
# Past the allowance, an archive may grow by this factor at most. Photographs hardly grow at all.
MAX_GROWTH = 100
ALLOWANCE_BYTES = 250 * 10**6
_THROUGH_ARCHIVE = re.compile(r"\.(zip|tar|t?gz|t?xz|t?bz2)[/\\]", re.IGNORECASE)
# Bits of a zip member's flags.
_ENCRYPTED, _UTF_8 = 0x1, 0x800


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


def real_path(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Where a file is on disk, if its path leads into an archive, as `a.zip/cat/1.jpg` does."""
    return unpacked(Path(path))[0] if _THROUGH_ARCHIVE.search(os.fspath(path)) else path


def unpacked(path: Path) -> tuple[Path, Callable[[str], str]]:
    """The place on disk for a path that may be an archive or lead into one, and the way back.

    That is a function which makes a file's path, or a message, name the archive and not the cache.
    """
    places = (path, *path.parents)
    archive = next((place for place in places if is_archive(place) and place.is_file()), None)
    if archive is None:
        return path, str
    folder = unpack([archive])
    return folder / path.relative_to(archive), lambda text: text.replace(str(folder), str(archive))


def unpack(archives: list[Path]) -> Path:
    """The folder in the cache that holds these archives' contents."""
    folder = cache_entry("unpacked", f"v1-{files_key(archives)[0]}")
    if folder.exists():
        return folder
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            scratch = folder.with_suffix(".partial")
            scratch.mkdir(exist_ok=True)
            try:
                for archive in archives:
                    logger.info("Unpacking %s into %s.", archive, folder.parent)
                    with reading(archive, "a zip or tar archive"), archive.open("rb") as file:
                        extract = _unzip if file.read(2) == b"PK" else _untar
                        extract(archive, scratch)
                scratch.replace(folder)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return folder


def _unzip(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        total = sum(member.file_size for member in members)
        _check_limits(path, len(members), total)
        for member in members:
            if member.flag_bits & _ENCRYPTED:
                raise UserError(f"{path} needs a password. Unpack it yourself.")
            if not member.flag_bits & _UTF_8:  # macOS writes UTF-8 names without saying so.
                with contextlib.suppress(UnicodeError):
                    member.filename = member.filename.encode("cp437").decode()
            member.filename = member.filename.replace("\\", "/")
            _check_member(path, member.filename, stat.S_ISLNK(member.external_attr >> 16))
        archive.extractall(folder, members)


def _untar(path: Path, folder: Path) -> None:
    count = total = 0

    def checked(member: tarfile.TarInfo, place: str) -> tarfile.TarInfo | None:
        nonlocal count, total
        count, total = count + 1, total + member.size
        _check_limits(path, count, total)
        _check_member(path, member.name, member.issym() or member.isdev())
        return tarfile.data_filter(member, place)

    with tarfile.open(path) as archive:
        archive.extractall(folder, archive, filter=checked)
        # tarfile takes a cut between two members for the end. A true end is followed by zeros.
        archive.fileobj.seek(archive.offset)
        if not archive.fileobj.read(1 << 16).startswith(bytes(tarfile.BLOCKSIZE)):
            raise tarfile.ReadError("no end-of-archive mark")


def _check_limits(path: Path, count: int, size: int) -> None:
    check_unpacked_size(path, size)
    if count > MAX_MEMBERS:
        raise UserError(f"{path} has more than {MAX_MEMBERS:,} files. Unpack it yourself.")


def _check_member(path: Path, name: str, is_special: bool) -> None:
    """The libraries would move such a file into the folder, or make a link in it, in silence."""
    inside = PureWindowsPath(name)  # Both slashes separate, and a drive is an anchor.
    if inside.anchor or ".." in inside.parts:
        raise UserError(f"{path} was refused: {name[:80]!r} would land outside its folder.")
    if is_special:
        raise UserError(
            f"{path} was refused: {name[:80]!r} is a link or a device, not a file. "
            "Pack the files themselves (tar -h)."
        )
