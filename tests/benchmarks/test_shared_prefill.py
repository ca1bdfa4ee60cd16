import re
import sys
from unittest import mock

from benchmarks import shared_prefill


def test_it_reports_a_ratio(target_model, capsys):
    flags = [f"--model={target_model}", "--samples=4", "--prompt-tokens=40", "--chunked-prefill-size=16", "--repeats=1"]
    with mock.patch.object(sys, "argv", ["shared_prefill", *flags]):
        shared_prefill.main()
    assert re.match(r"4 samples of 40 tokens: \d+\.\d\dx .* pages of 16, chunks of 16", capsys.readouterr().out)
