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
