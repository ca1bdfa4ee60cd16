"""The idleness benchmark runs. Its times mean nothing here."""

import re
import subprocess
import sys
from pathlib import Path


def test_device_idle_compares_parallel_rounds_with_overlap_and_without():
    flags = ["--mode=parallel", "--streams=1", "--max-new-tokens=90", "--turns=1"]
    command = [sys.executable, "-m", "benchmarks.device_idle", *flags]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout + result.stderr
    rows = re.findall(r"parallel, (.*): idle [\d.]+% .* ([\d.]+) tokens a pass", result.stdout)
    assert [name for name, tokens in rows if float(tokens) > 1] == ["overlapped", "in series"]
