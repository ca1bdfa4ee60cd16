"""The HTTP benchmark runs. Its times mean nothing here."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_http_streams_compares_two_checkouts():
    flags = [f"--baseline={ROOT}", "--streams=2", "--max-new-tokens=5", "--turns=1"]
    command = [sys.executable, "-m", "benchmarks.http_streams", *flags]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"this checkout: .* tokens/s .*\nbaseline: .* tokens/s .*\nratio: .*\n", result.stdout)
