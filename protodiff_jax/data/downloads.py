"""Naming what a failed download left under the data's name."""

import contextlib
import errno
import re
from collections.abc import Iterator
from pathlib import Path

from protodiff_jax.errors import UserError

HEAD_BYTES = 512

_SYSTEM_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.EMFILE)
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|!--|html|head|body|\?xml)", re.IGNORECASE)


def diagnose(head: bytes) -> str | None:
    """The rest of a sentence about a file that starts so, if it is a known kind of failure."""
    if not head:
        return "is empty, as after a cut-off download or copy. Fetch it again, or remove it."
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull`."
    if _HTML.match(head):
        return "is an HTML page, probably the error page of a dead link. Download it again."
    return None


def check_download(path: Path) -> None:
    """Refuses an empty file, a Git LFS pointer and a saved web page."""
    with path.open("rb") as file:
        if fault := diagnose(file.read(HEAD_BYTES)):
            raise UserError(f"{path} {fault}")


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turns whatever a parser raises on a damaged `path` into a `UserError` that names it."""
    check_download(path)
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _SYSTEM_FAULTS:
            raise
        detail = " ".join(str(error).split())[:120] or type(error).__name__
        raise UserError(
            f"{path} is cut off or damaged, or is not {kind} ({detail}). Download it again."
        ) from error
