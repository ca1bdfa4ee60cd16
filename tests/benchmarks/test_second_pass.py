import re
import sys

from benchmarks import second_pass


def test_second_pass_is_drafted_from_the_first(target_model, monkeypatch, capsys):
    flags = [f"--model={target_model}", "--num-prompts=2", "--max-new-tokens=17", "--temperatures=0"]
    monkeypatch.setattr(sys, "argv", ["second_pass", *flags])
    assert second_pass.main()
    first, second = map(float, re.findall(r"pass: \d+\.\d\dx .* ([\d.]+) tokens per pass", capsys.readouterr().out))
    assert second > max(first, 2)
