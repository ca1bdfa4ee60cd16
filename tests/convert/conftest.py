import os

import pytest

from convert import parts
from launch.cli import main
from spectre_jax.weights import snapshot


@pytest.fixture
def small_parts(monkeypatch):
    """Makes parts so small that a tiny model has several. Each costs a save by Orbax."""
    monkeypatch.setattr(parts, "PART_BYTES", 200_000)


@pytest.fixture
def convert(capsys, monkeypatch):
    """Runs `spectre convert` here, and returns what it printed."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(os, "fsync", lambda _: None)  # No test can cut the power, and a busy disk is slow.
    monkeypatch.setattr(snapshot, "SETTLE_SECONDS", 0)

    def run(*arguments, status=0):
        capsys.readouterr()
        actual = main(["convert", *map(str, arguments)])
        printed = "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    return run
