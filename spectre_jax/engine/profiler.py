"""The JAX profiler, which has to run in the process that holds the devices."""

import os
import tempfile
from pathlib import Path

import jax

from spectre_jax.core.errors import InputError, SpectreError, first_line


class Profiler:
    """Starts and stops JAX's profiler, of which a process has only one."""

    def __init__(self) -> None:
        self._folder: Path | None = None

    def start(self, output_dir: str, *, with_stack: bool) -> Path:
        if self._folder:
            raise InputError("a profile is being taken already: call /stop_profile first")
        folder = _make_folder(output_dir)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = int(with_stack)  # It slows the very host work that it shows.
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            raise SpectreError(f"the profiler did not start: {first_line(error)}") from error
        self._folder = folder
        return folder

    def stop(self) -> Path:
        folder, self._folder = self._folder, None
        if not folder:
            raise InputError("no profile is being taken: call /start_profile first")
        try:
            jax.profiler.stop_trace()
        except RuntimeError as error:
            raise SpectreError(f"the profile could not be written to {folder}: {first_line(error)}") from error
        return folder


def _make_folder(name: str) -> Path:
    if "://" in name:
        raise InputError("output_dir must be a folder on the server, not a URL")
    try:
        folder = Path(name or tempfile.mkdtemp(prefix="spectre-profile-")).resolve()
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise InputError(f"output_dir can't be made: {first_line(error)}") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"output_dir can't be written to: {folder}")
    return folder
