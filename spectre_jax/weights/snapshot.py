"""Notices that a checkpoint's files change while they are read, so that two checkpoints are never mixed."""

import contextlib
import dataclasses
import glob
import io
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from spectre_jax.core.errors import InputError

# A writer that replaces shards one by one leaves a mix in between, so several files must stay unchanged for this long.
SETTLE_SECONDS = 1.0


class Stamp(NamedTuple):
    """A file's state, which changes when it is written or replaced. FUSE mounts don't keep inodes, so it has none."""

    size: int
    modified_ns: int
    changed_ns: int


def stamp(file: Path | int) -> Stamp | None:
    """Takes a path or a descriptor, and returns None if there is no such file."""
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def matching(folder: Path, pattern: str) -> list[Path]:
    """Lists the files in order. Unlike `Path.glob`, it does not raise if a folder vanishes meanwhile."""
    return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder))]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The state of a checkpoint's files when it was opened."""

    folder: Path  # with its links resolved, so that moving one changes nothing
    stamps: dict[Path, Stamp | None] | None = dataclasses.field(repr=False)  # None for a hub commit, which is fixed

    def check(self, files: Iterable[Path]) -> None:
        """Raises InputError if one of the files has been written, replaced, created or removed since."""
        for file in files:
            self._compare(file, file)

    def check_settled(self, files: Sequence[Path]) -> None:
        """Checks files that belong together, once the newest of them is old enough for its writer to have finished."""
        if self.stamps is not None and len(files) > 1:
            newest = max((found.changed_ns for file in files if (found := self.stamps.get(file))), default=0)
            age = max(0.0, time.time() - newest / 1e9)  # A file server's clock may be ahead of ours.
            time.sleep(max(0.0, SETTLE_SECONDS - age))
        self.check(files)

    @contextlib.contextmanager
    def reading(self, file: Path) -> Iterator[io.BufferedReader]:
        """Opens a file, and afterwards checks the one that was opened, whatever its path has come to name."""
        try:
            with file.open("rb") as stream:
                try:
                    yield stream
                finally:
                    self._compare(file, stream.fileno())
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from error

    def _compare(self, file: Path, current: Path | int) -> None:
        if self.stamps is not None and stamp(current) != self.stamps.get(file):
            raise InputError(f"{file} changed while the checkpoint was being read: try again once it is written")
