"""Keeps a kernel that crashed or hung in one start from doing so in every start after it."""

import contextlib
import dataclasses
import fcntl
from collections.abc import Iterator
from pathlib import Path

from kernels_pallas.private_files import make_private_folder, open_private
from spectre_jax.core.errors import SpectreError


@dataclasses.dataclass(frozen=True)
class CrashMarker:
    """A file that exists while a kernel is being checked. Its owner locks it, so one without a lock shows a crash."""

    path: Path

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Raises SpectreError if a process ended inside this block before."""
        if self._is_abandoned():
            raise SpectreError(f"an earlier start ended while checking it (delete {self.path} to try it again)")
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):  # Without a cache folder, the check runs unguarded.
                self.leave()
                fcntl.flock(held.enter_context(open_private(self.path)), fcntl.LOCK_SH)
                held.callback(self.path.unlink, missing_ok=True)
            yield

    def leave(self) -> None:
        with contextlib.suppress(OSError):
            make_private_folder(self.path.parent)
            self.path.touch(0o600)

    def _is_abandoned(self) -> bool:
        with contextlib.suppress(OSError), open_private(self.path) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False
