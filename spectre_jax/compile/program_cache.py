"""Compiled programs on disk. JAX's own cache is keyed by the lowered program, so each start would trace them all.

An entry is named for its lowered program too. A link, named for all that the lowering depends on, leads there without
tracing. So a change of source or of flags costs the tracing, and compiles only the programs that came out differently.

Loading an executable runs its code, so a file that another user could have written is ignored.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import os
import pickle
import re
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache

import kernels_pallas
from kernels_pallas.private_files import make_private_folder, read_private, write_private
from spectre_jax.compile.jax_cache import given_cache_folder
from spectre_jax.core.errors import first_line
from spectre_jax.platform.host import cache_folder, cores

logger = logging.getLogger(__name__)

MOST_BYTES = 10 << 30
# Those of JAX's settings that change what it compiles.
_SETTINGS = re.compile(r"x64|matmul_precision|optimization|fitting|effort|shardy|dtype_promotion")


class ProgramCache:
    """Any number of processes and hosts may share the folder. Whatever goes wrong with it costs only time."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._devices = list(devices)
        self._folder = _folder() if devices[0] in jax.devices() else None  # Preflight's devices aren't there.
        self._has_warned = False

    def name(self, description: object) -> str:
        """For the program that today's source makes of whatever the `repr` of `description` settles."""
        return self._digest(source_digest(), description) + ".link"

    def load(self, name: str) -> Any | None:
        entry = self._read(name).decode(errors="replace")
        return self._load_entry(entry) if re.fullmatch(r"[0-9a-f]{32}", entry) else None

    def compile(self, name: str, lowered: jax.stages.Lowered, options: dict[str, Any]) -> Any:
        """Afterwards `load` finds it by its `name`. `options` are the compiler's, as it was lowered with them."""
        if self._folder is None:
            return lowered.compile()
        entry = self._digest(lowered.as_text(), lowered.in_tree, lowered.in_avals, lowered.out_tree, options)
        found = self._load_entry(entry)
        with _JAX_CACHE_PAUSE:
            program = found or lowered.compile()
        try:
            if not found:
                content = zlib.compress(pickle.dumps(serialize_executable.serialize(program)), level=1)
                write_private(self._folder / entry, content)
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
        return (_versions(self._devices[0]), _flags(), _hardware(self._devices)) if self._folder else None

    def _digest(self, *parts: object) -> str:
        return hashlib.sha256(repr((self._environment, parts)).encode()).hexdigest()[:32]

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


class _JaxCachePause:
    """Turns JAX's own cache off while any thread is inside.

    A program that comes from there can't be kept: on a CPU, it is serialized without its code and fails when it runs.
    """

    _SWITCH = "jax_enable_compilation_cache"

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads = 0

    def is_cache_wanted(self) -> bool:
        with self._lock:
            return bool(self._threads or jax.config.values[self._SWITCH])

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *_: object) -> None:
        self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._threads += change
            jax.config.update(self._SWITCH, not self._threads)
            compilation_cache.reset_cache()  # Otherwise JAX reads the switch only once.


_JAX_CACHE_PAUSE = _JaxCachePause()


@functools.cache
def source_digest() -> str:
    """Returns a digest of the engine's and the kernels' code, which tells apart two commits of one version."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parents[1], Path(kernels_pallas.__file__).parent):
        for source in sorted(path for path in package.rglob("*") if path.suffix in (".py", ".c", ".h")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _folder() -> Path | None:
    """It follows the settings of JAX's cache, unless those name a bucket."""
    if not _JAX_CACHE_PAUSE.is_cache_wanted():
        return None
    if (given := given_cache_folder()) is None:
        return cache_folder() / "programs"
    first = given / "spectre-programs"
    for folder in (first, given / f"spectre-programs-{os.geteuid()}"):  # Users who share `given` each get their own.
        with contextlib.suppress(OSError):
            make_private_folder(folder)
            return folder
    return first  # Root may have left programs there, in a read-only image.


def _versions(device: Any) -> list[str]:
    packages = [importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")]
    return [*packages, device.client.platform_version, _text_of("/proc/driver/nvidia/version")]


def _flags() -> list[Any]:
    settings = sorted((name, str(value)) for name, value in jax.config.values.items() if _SETTINGS.search(name))
    return [settings, os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")]


def _hardware(devices: Sequence[Any]) -> list[Any]:
    """Code for a CPU is for its instruction set, and is split for the cores that the process may use."""
    features = re.search(r"^(flags|Features)\s*:.*", _text_of("/proc/cpuinfo"), re.MULTILINE)
    processor = (os.uname().machine, features and features[0], cores())
    places = [(each.device_kind, each.id, each.process_index, getattr(each, "coords", None)) for each in devices]
    return [places, jax.process_index(), processor if devices[0].platform == "cpu" else None]


def _text_of(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
