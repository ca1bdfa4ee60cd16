import contextlib
import logging
import re
import subprocess
import sys

import pytest

from spectre_jax import logs
from spectre_jax.transport import client
from spectre_jax.transport.client import GrpcLink
from tests.support.engines import eventually
from tests.support.mock_server import closed_port

SCRIPT = """
import logging, sys
from spectre_jax import logs
logs.set_up(sys.argv[1], "child")
logging.getLogger("spectre_jax.engine").info("ours")
logging.getLogger("jax").info("chatter")
logging.getLogger("huggingface_hub.file_download").warning("theirs")
assert "jax" not in sys.modules
"""


@pytest.mark.parametrize(
    ("level", "expected"), [("debug", ["INFO child: ours", "WARNING child: theirs"]), ("error", [])]
)
def test_each_message_is_logged_once_with_its_time_and_level(level, expected):
    result = subprocess.run([sys.executable, "-c", SCRIPT, level], capture_output=True, text=True, check=True)
    lines = [re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (.*)", line)[1] for line in result.stderr.splitlines()]
    assert lines == expected


def test_progress_without_a_terminal_is_logged_even_while_nothing_advances(monkeypatch, caplog, capsys):
    monkeypatch.setattr(logs, "PROGRESS_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "spectre_jax.progress")
    with logs.progress("compiling", 5, "programs", done=1) as advance:
        advance(2)
        eventually(lambda: caplog.text.count("compiling: 3 of 5 programs, after") >= 2)
    assert capsys.readouterr().err == ""


def test_progress_on_a_terminal_is_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with logs.progress("compiling", 5, "programs"):
        assert re.search(r"\rcompiling: .* 0/5", capsys.readouterr().err)


def test_drafter_that_is_not_up_yet_gets_a_plain_line_and_later_one_warning(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "spectre_jax")
    with closed_port() as address:

        def said():
            return [(record.levelname, record.message) for record in caplog.records if address in record.message]

        with contextlib.closing(GrpcLink(address, "same")):
            monkeypatch.setattr(client, "PATIENCE_SECONDS", 0)
            eventually(lambda: len(said()) > 1)
    assert said() == [
        ("INFO", f"the drafter at {address} is not up yet; it will be used once it is"),
        ("WARNING", f"no drafter at {address} (nothing listens there); decoding without it until there is one"),
    ]
