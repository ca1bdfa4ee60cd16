"""The builds of the CPU's kernels that this machine can run."""

import jax
import pytest

from kernels_pallas.cpu import library
from spectre_jax.platform.host import cache_folder

_NATIVE = library.supported()
# Without AVX-512, its tiles still run, each vector as several narrower ones.
_WIDE = [] if _NATIVE[0].name == "avx512" else [library.InstructionSet("avx512_tiles", flags=("-DLANES=16", "-O1"))]

on_each_instruction_set = pytest.mark.parametrize("instructions", _NATIVE + _WIDE, ids=lambda each: each.name)


def load(instructions=None, threads=3):
    if jax.default_backend() != "cpu":
        pytest.skip("a CPU's kernel")
    library.load(cache_folder() / "kernels", threads, instructions)
