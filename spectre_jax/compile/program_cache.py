"""The cache of compiled programs on disk. It takes the place of JAX's own, which is off while an engine compiles.

JAX's cache is keyed by the lowered program, so each start would trace them all. Our entries are keyed that way too, but
a link, named for all that the lowering depends on, leads to each without tracing. So a change of device code or of
flags costs the tracing, and compiles only the programs that came out differently.

Loading an executable runs its code, so a file that another user could have written is ignored.
"""

import contextlib
import functools
import importlib.metadata
import logging
import os
import pickle
import re
import threading
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache

from kernels_pallas.cpu.library import cpu_features
from kernels_pallas.digests import KERNELS, digest_of, digest_sources
from kernels_pallas.private_files import make_private_folder, read_private, write_private
from spectre_jax.core.errors import first_line
from spectre_jax.parallel.mesh import is_absent
from spectre_jax.platform.host import NVIDIA_DRIVER, cache_folder, cores, read_system_file

logger = logging.getLogger(__name__)

MOST_BYTES = 10 << 30
# The parts of spectre_jax that a traced program can depend on, besides the kernels. A test checks what they import.
DEVICE_CODE = (
    *("layers", "models", "parallel", "sampling", "runner", "compile", "config/model.py", "config/scheduler.py"),
    *("core/batch.py", "core/draft_messages.py", "core/logprob_table.py", "core/params.py", "core/tree.py"),
    *("core/grown_tree.py", "core/samplers.py"),
)
_JAX_CACHE_SWITCH = "jax_enable_compilation_cache"
# Matches the JAX settings that change what it compiles.
_SETTINGS = re.compile(r"x64|matmul_precision|optimization|fitting|effort|shardy|dtype_promotion")


class ProgramCache:
    """A folder of executables, which any processes and hosts may share. A fault in it costs only time."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._devices = list(devices)
        self._folder = None if is_absent(devices[0]) else _folder()
        self._has_warned = False

    def name(self, description: object) -> str:
        """Returns the name of a program's link. The `repr` of `description` and the device code must settle it."""
        return self._digest(source_digest(DEVICE_CODE), description) + ".link"

    def load(self, name: str) -> Any | None:
        """Returns the executable that a link leads to, or None if the link or its entry is missing or damaged."""
        entry = self._read(name).decode(errors="replace")
        return self._load_entry(entry) if re.fullmatch(r"[0-9a-f]{32}", entry) else None

    def compile(self, name: str | None, lowered: jax.stages.Lowered, options: dict[str, Any]) -> Any:
        """Returns the executable, compiling it only if it has no entry. Afterwards `load` finds it under `name`.

        `options` are the compiler options that it was lowered with.
        """
        if self._folder is None:
            return lowered.compile()
        entry = self._digest(lowered.as_text(), lowered.in_tree, lowered.in_avals, lowered.out_tree, options)
        found = self._load_entry(entry)
        # On a CPU, a program from JAX's cache would be serialized without its code, and fail once it was loaded.
        with without_jax_cache():
            program = found or lowered.compile()
        try:
            if not found:
                content = zlib.compress(pickle.dumps(serialize_executable.serialize(program)), level=1)
                write_private(self._folder / entry, content)
            if name:
                write_private(self._folder / name, entry.encode())
        except Exception as error:  # A full disk, or a program that calls back into Python.
            if not self._has_warned:
                logger.warning("cannot keep programs in %s (%s): the next start will compile", self._folder, error)
            self._has_warned = True
        return program

    def prune(self, most_bytes: int = MOST_BYTES) -> None:
        """Removes the entries that were used least recently, until the rest fit."""
        if self._folder is None:
            return
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            make_private_folder(self._folder)
            entries = [(path.stat(), path) for path in self._folder.iterdir()]
            total = 0
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                total += status.st_size
                if total > most_bytes:
                    path.unlink()

    @functools.cached_property
    def _environment(self) -> object:
        """Describes the versions, flags and hardware that an executable is made for."""
        if self._folder is None:
            return None
        first = self._devices[0]
        packages = [importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")]
        drivers = (first.client.platform_version, read_system_file(NVIDIA_DRIVER))
        settings = sorted((name, str(value)) for name, value in jax.config.values.items() if _SETTINGS.search(name))
        flags = (os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS"))
        places = [
            (each.device_kind, each.id, each.process_index, getattr(each, "coords", None)) for each in self._devices
        ]
        # Code for a CPU uses its instruction set, and is split for the cores that the process may use.
        processor = (os.uname().machine, cpu_features(), cores()) if first.platform == "cpu" else None
        return packages, drivers, settings, flags, places, jax.process_index(), processor

    def _digest(self, *parts: object) -> str:
        return digest_of(self._environment, parts)

    def _load_entry(self, entry: str) -> Any | None:
        if not (self._folder and (stored := self._read(entry))):
            return None
        try:
            code, takes, returns = pickle.loads(zlib.decompress(stored))  # zlib checks the length, and a checksum.
            client = self._devices[0].client
            return serialize_executable.deserialize_and_load(code, takes, returns, client, self._devices)
        except Exception as error:  # Unpickling and XLA raise all sorts.
            logger.warning("%s is damaged (%s), and will be compiled again", self._folder / entry, first_line(error))
            with contextlib.suppress(OSError):
                (self._folder / entry).unlink()
            return None

    def _read(self, name: str) -> bytes:
        """Returns no bytes if there is no such file of ours."""
        if self._folder is None or not (content := read_private(self._folder / name)):
            return b""
        with contextlib.suppress(OSError):
            os.utime(self._folder / name)  # `prune` goes by the time of the last use.
        return content


class _JaxCacheSwitch:
    """Holds JAX's own cache off while any thread needs that, and then puts the user's setting back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._users_setting = True

    def is_caching_wanted(self) -> bool:
        with self._lock:
            return self._users_setting if self._holders else jax.config.values[_JAX_CACHE_SWITCH]

    @contextlib.contextmanager
    def held_off(self) -> Iterator[None]:
        """Turns JAX's cache off for the block. JAX would run any entry that it found there, whoever wrote it."""
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            if not self._holders:
                self._users_setting = jax.config.values[_JAX_CACHE_SWITCH]
            self._holders += change
            jax.config.update(_JAX_CACHE_SWITCH, self._users_setting and not self._holders)
            compilation_cache.reset_cache()  # Otherwise JAX reads the switch only once.


_JAX_CACHE = _JaxCacheSwitch()
without_jax_cache = _JAX_CACHE.held_off


def source_digest(parts: Sequence[str] = (".",)) -> str:
    """Returns a digest of the kernels' source and of these parts of spectre_jax: by default, of all the code."""
    return digest_sources(KERNELS, *(Path(__file__).parents[1] / part for part in parts))


def _folder() -> Path | None:
    """Returns the cache's folder, or None if caching is off. It follows JAX's settings, unless they name a bucket."""
    if not _JAX_CACHE.is_caching_wanted():
        return None
    given = (jax.config.values["jax_compilation_cache_dir"] or "").removeprefix("file://")
    if not given or "://" in given:
        return cache_folder() / "programs"
    first = Path(given, "spectre-programs")
    for folder in (first, Path(f"{first}-{os.geteuid()}")):  # Users who share `given` each get their own.
        with contextlib.suppress(OSError):
            make_private_folder(folder)
            return folder
    return first  # Root may have left programs there, in a read-only image.
