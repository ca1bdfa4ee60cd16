"""Files for caches of code. Loading such a file runs it, so one that another user could have written is never read."""

import contextlib
import errno
import os
import stat
import tempfile
from pathlib import Path
from typing import BinaryIO

_OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH


def is_private(status: os.stat_result) -> bool:
    """Tells whether only this user or root can have written a file or a folder."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & _OTHERS_MAY_WRITE


def make_private_folder(folder: Path) -> None:
    """Creates the folder, or closes it to other users. Raises OSError if it belongs to one of them."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or folder.lstat().st_uid not in (os.geteuid(), 0):
        raise PermissionError(errno.EACCES, "it belongs to another user", str(folder))
    if not is_private(status):
        folder.chmod(0o700)


def open_private(path: Path) -> BinaryIO:
    """Opens a private file, or raises OSError. It checks the open file, since a path can be replaced meanwhile."""
    # Without these flags, a link could lead to another file of ours, and a pipe would block.
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK))  # noqa: SIM115
    status = os.fstat(file.fileno())
    if not (stat.S_ISREG(status.st_mode) and is_private(status)):
        file.close()
        raise PermissionError(errno.EACCES, "another user could have written it", str(path))
    return file


def read_private(path: Path) -> bytes:
    """Returns the file's content, or no bytes if it is missing or is not private."""
    with contextlib.suppress(OSError), open_private(path) as file:
        return file.read()
    return b""


def write_private(path: Path, content: bytes) -> None:
    """Replaces the file in one step, so a reader gets the old one or the new one, whole. Raises OSError."""
    make_private_folder(path.parent)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
