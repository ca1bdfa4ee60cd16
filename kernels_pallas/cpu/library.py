"""Builds the CPU's kernels with the machine's C compiler, keeps the library, and registers its handlers with XLA.

It is built on first use, and not with the wheel, so that it has the headers of the jaxlib that calls it.
"""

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

_ROOT = Path(__file__).parents[1]
_HANDLERS = ("packed_matmul", "tree_attention", "zeros")
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fPIC", "-shared", "-pthread")
_BUILD_SECONDS = 300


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
def supported() -> list[InstructionSet]:
    """Those that this processor has, the fastest first."""
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"^flags\s*:(.*)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    features = set(found[1].split()) if found else set()
    return [each for each in INSTRUCTION_SETS if features.issuperset(each.features)]


def load(folder: Path, threads: int, instructions: InstructionSet | None = None) -> None:
    """No program that calls a kernel can be compiled, or read from a cache, before this. Raises `Unavailable`.

    The library is kept in `folder`, which must be as trusted as the installation.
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
    sources = [*sorted(_ROOT.rglob("*.[ch]")), Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")]
    digest = hashlib.sha256(repr((platform.machine(), platform.libc_ver(), _FLAGS, instructions)).encode())
    try:
        for source in sources:
            digest.update(source.read_bytes())
    except OSError as error:
        raise Unavailable(str(error)) from error
    name = f"{instructions.name}-{digest.hexdigest()[:32]}.so"
    try:
        return _open_kept(folder / name, instructions)
    except OSError:  # The folder may be read-only, or forbid running code.
        pass
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _open_kept(Path(scratch, name), instructions)
    except OSError as error:
        raise Unavailable(str(error)) from error


def _open_kept(path: Path, instructions: InstructionSet) -> ctypes.CDLL:
    """A checksum lies beside the library, since loading one that is cut short would crash the process."""
    checksum = path.with_suffix(".sha256")
    if not (path.exists() and checksum.exists() and checksum.read_bytes() == _checksum(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            built = Path(scratch, path.name)
            build(sorted(_ROOT.rglob("*.c")), built, instructions)
            checksum.write_bytes(_checksum(built))
            built.replace(path)  # Another process gets the old file or the new one, whole.
    return ctypes.CDLL(str(path))


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


def build(sources: Sequence[Path], output: Path, instructions: InstructionSet) -> None:
    installed = [name for name in ("cc", "gcc", "clang") if shutil.which(name)]
    compiler = shlex.split(os.environ.get("CC", "")) or installed[:1]
    if not compiler:
        raise Unavailable("no C compiler was found")
    flags = [*_FLAGS, *instructions.flags, "-isystem", jax.ffi.include_dir()]
    try:
        command = [*compiler, *flags, *map(str, sources), "-lm", "-o", str(output)]
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_BUILD_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"cannot run {compiler[0]}: {error}") from error
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise Unavailable(f"{compiler[0]} failed: {errors[0] if errors else f'status {done.returncode}'}")
