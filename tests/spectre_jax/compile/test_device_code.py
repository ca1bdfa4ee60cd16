"""A kept program is traced again after a change to the code that made it, and after no other change."""

from pathlib import Path
from unittest import mock

import grimp
import jax
import pytest

import spectre_jax
from kernels_pallas import digests
from spectre_jax.compile import program_cache
from spectre_jax.compile.program_cache import DEVICE_CODE, ProgramCache, source_digest

# What device code may import without being part of the digest, and why no traced program can depend on it.
HOST_ONLY = {
    "spectre_jax.weights": "It reads values into parameters whose shapes the layers have declared.",
    "spectre_jax.platform": "Its choices are in the runtime and scheduler configs, which a link's name holds.",
    "spectre_jax.config.options": "Options reach a program only through those same configs.",
    "spectre_jax.core.request": "Requests are packed into arrays on the host.",
    "spectre_jax.core.errors": "It holds exceptions and checks of input.",
    "spectre_jax.core.addresses": "It reads network addresses.",
    "spectre_jax.core.declarations": "It checks options, and gives them their flags.",
    "spectre_jax.child_process": "It starts processes.",
    "spectre_jax.logs": "It reports progress.",
}
DEVICE_MODULES = ["spectre_jax." + part.removesuffix(".py").replace("/", ".") for part in DEVICE_CODE]


def is_within(module, packages):
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def test_all_that_device_code_imports_is_device_code_or_known_to_run_on_the_host():
    graph = grimp.build_graph("spectre_jax", cache_dir=None)
    device = {module for module in graph.modules if is_within(module, DEVICE_MODULES)}
    assert {module for module in graph.modules if module.startswith("spectre_jax.runner")} < device
    imported = set().union(*map(graph.find_upstream_modules, device)) - device
    assert {module for module in imported if not is_within(module, HOST_ONLY)} == set()
    assert [package for package in HOST_ONLY if not any(is_within(module, [package]) for module in imported)] == []


@pytest.mark.parametrize(
    ("edited", "is_device_code"),
    [
        ("kernels_pallas/packed_matmul/cpu.c", True),
        ("spectre_jax/layers/norm.py", True),
        ("spectre_jax/core/tree.py", True),
        ("spectre_jax/engine/loop.py", False),
    ],
)
def test_any_edit_tells_hosts_apart_but_only_one_of_device_code_renames_a_program(edited, is_device_code):
    cache, path = ProgramCache(jax.devices()[:1]), Path(spectre_jax.__file__).parents[1] / edited
    name, everything, read = cache.name("program"), source_digest(), Path.read_bytes
    with (
        mock.patch.object(program_cache, "digest_sources", digests.digest_sources.__wrapped__),
        mock.patch.object(Path, "read_bytes", lambda file: read(file) + b"\n" * (file == path)),
    ):
        assert source_digest() != everything
        assert (cache.name("program") != name) == is_device_code


def test_device_code_that_has_moved_is_an_error_and_not_left_out():
    with pytest.raises(FileNotFoundError):
        source_digest(["no_such_folder"])
