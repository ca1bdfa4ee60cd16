"""Builds the CPU's kernels with the machine's C compiler, keeps the library, and registers its handlers with XLA.

It is built on first use, and not with the wheel, so that it has the headers of the jaxlib that calls it.
"""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from kernels_pallas.digests import KERNELS, digest_of, digest_sources
from kernels_pallas.private_files import open_private, read_private, write_private

_HANDLERS = ("packed_matmul", "tree_attention", "zeros")
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fPIC", "-shared", "-pthread")
_BUILD_SECONDS = 300
_ADVICE = "install gcc or clang, or set CC"


class Unavailable(RuntimeError):
    """The kernels can't be built or loaded here."""


@dataclasses.dataclass(frozen=True)
class InstructionSet:
    name: str
    features: tuple[str, ...] = ()  # as /proc/cpuinfo names them
    flags: tuple[str, ...] = ()


INSTRUCTION_SETS = (
    InstructionSet("avx512", ("avx512f", "avx2", "fma"), ("-mavx512f", "-mfma")),
    InstructionSet("avx2", ("avx2", "fma"), ("-mavx2", "-mfma")),
    InstructionSet("portable"),  # NEON on Arm
)

_loaded: dict[InstructionSet, ctypes.CDLL] = {}


@functools.cache
def cpu_features() -> list[str]:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"^(?:flags|Features)\s*:(.*)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    return found[1].split() if found else []


@functools.cache
def supported() -> list[InstructionSet]:
    """Returns the instruction sets that this processor has, the fastest first."""
    return [each for each in INSTRUCTION_SETS if set(each.features).issubset(cpu_features())]


def load(folder: Path, threads: int, instructions: InstructionSet | None = None) -> None:
    """Registers the kernels with XLA, or raises `Unavailable`. The library is kept in `folder`, if that is writable.

    It must come before a program that calls a kernel is compiled, or is read from a cache.
    """
    instructions = instructions or supported()[0]
    if instructions not in _loaded:
        library = _open(folder, instructions)
        for handler in _HANDLERS:
            capsule = jax.ffi.pycapsule(getattr(library, f"spectre_{handler}"))
            jax.ffi.register_ffi_target(_target(handler, instructions), capsule, platform="cpu")
        _loaded[instructions] = library
    _loaded[instructions].spectre_set_threads(threads)


def kernel(handler: str, result: jax.ShapeDtypeStruct, instructions: InstructionSet | None) -> Callable[..., Any]:
    return jax.ffi.ffi_call(_target(handler, instructions or supported()[0]), result)


def _target(handler: str, instructions: InstructionSet) -> str:
    return f"spectre_{handler}_{instructions.name}"


def _open(folder: Path, instructions: InstructionSet) -> ctypes.CDLL:
    try:
        sources = digest_sources(*sorted(KERNELS.rglob("*.[ch]")), Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h"))
        digest = digest_of(sources, platform.machine(), platform.libc_ver(), _FLAGS, instructions)
        kept = folder / f"{instructions.name}-{digest}.so"
        with contextlib.suppress(OSError):
            return _open_kept(kept)
        with tempfile.TemporaryDirectory() as scratch:
            built = Path(scratch, kept.name)
            build(sorted(KERNELS.rglob("*.c")), built, instructions)
            with contextlib.suppress(OSError):  # The folder may be full or read-only, or forbid running code.
                write_private(kept, built.read_bytes())
                write_private(kept.with_suffix(".sha256"), _checksum(built.read_bytes()))
                return _open_kept(kept)
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise Unavailable(str(error)) from error


def _open_kept(path: Path) -> ctypes.CDLL:
    """Loads a kept library if it matches the checksum beside it. One that is cut short would crash the process."""
    with open_private(path) as file:
        if _checksum(file.read()) != read_private(path.with_suffix(".sha256")):
            raise OSError(f"{path} is damaged")
        # This loads the very file that was checked. The descriptor stays open, since the loader remembers its name.
        return ctypes.CDLL(f"/dev/fd/{os.dup(file.fileno())}")


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def build(sources: Sequence[Path], output: Path, instructions: InstructionSet) -> None:
    installed = [name for name in ("cc", "gcc", "clang") if shutil.which(name)]
    compiler = shlex.split(os.environ.get("CC", "")) or installed[:1]
    if not compiler:
        raise Unavailable(f"no C compiler was found: {_ADVICE}")
    flags = [*_FLAGS, *instructions.flags, "-isystem", jax.ffi.include_dir()]
    try:
        command = [*compiler, *flags, *map(str, sources), "-lm", "-o", str(output)]
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_BUILD_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"cannot run {compiler[0]}: {error}; {_ADVICE}") from error
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise Unavailable(f"{compiler[0]} failed: {errors[0] if errors else f'status {done.returncode}'}")
