"""The benchmark of many clients runs. Its times mean nothing here."""

import re
import subprocess
import sys
from pathlib import Path


def test_many_clients_reports_both_counts():
    flags = ["--few=2", "--many=8", "--requests=16", "--turns=1"]
    command = [sys.executable, "-m", "benchmarks.many_clients", *flags]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"Clients .*\n2 \| .* ms .*\n8 \| .* ms .*\nThe goal .*\n", result.stdout)
