import re
from pathlib import Path

import pytest

from spectre_jax.tools.preflight.hardware import HARDWARE, isolate_from_hardware

isolate_from_hardware()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """A test here names its hardware in its parameters."""
    tpus = [kind for kind, hardware in HARDWARE.items() if hardware.platform == "tpu"]
    for item in items:
        if item.path.parent != Path(__file__).parent:
            continue
        item.add_marker("optimized")
        if any(kind in item.name for kind in tpus):
            item.add_marker("libtpu")


@pytest.fixture(scope="session", autouse=True)
def _dump_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in dict(TO=str(folder), PTX="1", PTXAS="1").items():
            patch.setenv(f"MOSAIC_GPU_DUMP_{name}", value)
        yield folder


@pytest.fixture(autouse=True)
def kernel_dumps(_dump_folder):
    """Reads the dumps of the kernels that a test compiles. Afterwards, it fails the test if any spills registers."""

    def read(pattern, keep=True):
        paths = list(_dump_folder.glob(pattern))
        text = "".join(path.read_text() for path in paths)
        for path in () if keep else paths:
            path.unlink()
        return text

    yield read
    spills = re.findall(r"properties for (\w+)\s+(.*\b[1-9]\d* bytes spill.*)", read("*.ptxas"))
    for path in _dump_folder.iterdir():
        path.unlink()
    assert not spills
