import os

import pytest

from convert import parts
from launch.cli import main
from spectre_jax.weights import snapshot


@pytest.fixture
def convert(capsys, monkeypatch):
    """Runs `spectre convert` here, with parts small enough that a tiny model has several. Returns what it printed."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(parts, "PART_BYTES", 200_000)
    monkeypatch.setattr(snapshot, "SETTLE_SECONDS", 0)

    def run(*arguments, status=0):
        capsys.readouterr()
        actual = main(["convert", *map(str, arguments)])
        printed = "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    return run
