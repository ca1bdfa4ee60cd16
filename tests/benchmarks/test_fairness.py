import re
import sys
from unittest import mock

from benchmarks import fairness
from tests.support.engines import SMALL_FLAGS


def test_it_reports_both_cases(target_model, capsys):
    flags = [f"--model={target_model}", "--prompt-tokens=200", "--samples=9", "--sample-tokens=5", "--repeats=1"]
    with mock.patch.object(sys, "argv", ["fairness", *flags, *SMALL_FLAGS]):
        fairness.main()
    titles = re.findall(r"(.*): the short one takes .* alone", capsys.readouterr().out)
    assert titles == ["A prompt of 200 tokens", "9 samples of 5 tokens"]
