"""Keeps a kernel that crashes or hangs a start from doing so in every start after it."""

import contextlib
import dataclasses
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from kernels_pallas.private_files import make_private_folder, write_private
from spectre_jax.core.errors import SpectreError

_MOST_CRASHES = 2  # A single one may have been a signal from the user.


@dataclasses.dataclass(frozen=True)
class CrashMarker:
    """A file with a byte for each start that began a kernel's check, since the last that came to its end."""

    path: Path

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Raises SpectreError if too many processes in a row ended inside this block."""
        with contextlib.ExitStack() as held:
            # It runs unguarded without a cache folder, or while another process checks the same kernel.
            with contextlib.suppress(OSError):
                make_private_folder(self.path.parent)
                file = held.enter_context(open(self.path, "ab", buffering=0))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(file.fileno()).st_size >= _MOST_CRASHES:
                    raise SpectreError(f"checking it has ended earlier starts (delete {self.path} to try it again)")
                held.callback(self.path.unlink, missing_ok=True)
                file.write(b".")
            yield

    def condemn(self) -> None:
        """Makes the next start skip the kernel."""
        with contextlib.suppress(OSError):
            write_private(self.path, b"." * _MOST_CRASHES)
