"""The benchmarks run, on tiny models. Their times mean nothing here."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks import fp8_activations, fp8_kv
from benchmarks.contenders import CONTENDERS

needs_two_cores = pytest.mark.skipif(
    len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="pinning needs two cores"
)


def bench(name, target, drafter, *flags):
    command = [sys.executable, "-m", f"benchmarks.{name}", f"--model={target}", f"--draft-model={drafter}"]
    result = subprocess.run([*command, "--max-new-tokens=9", *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@needs_two_cores
def test_speedup_compares_tokens(target_model, draft_model):
    output = bench(
        "speedup", target_model, draft_model, "--pin", "--show", "--batches", "1", "2", "--modes", *CONTENDERS
    )
    assert output.count("The tokens are the same in every mode.") == 2
    assert "its matmuls at best" in output
    assert len(re.findall(r"(With prefill|At equal pass times): default \d+\.\d\dx, paper", output)) == 4
    for mode in ("ordinary", "parallel"):  # The others go by their timings, and on a pair this tiny may not speculate.
        assert max(map(float, re.findall(rf"{mode}: .* ([\d.]+) tokens per verify", output))) > 1


@needs_two_cores
def test_speedup_compares_two_sources(target_model, draft_model):
    flags = [
        f"--remote-model={draft_model}",
        "--pin",
        "--num-prompts=2",
        "--modes",
        "default",
        "local",
        "remote",
        "parallel",
    ]
    output = bench("speedup", target_model, draft_model, *flags)
    assert "The tokens are the same in every mode." in output
    assert re.search(r"Rounds without a draft: .*parallel 0.0%", output)
    assert float(re.search(r"parallel: .* ([\d.]+) tokens per verify", output)[1]) > 1


def test_dead_drafter_compares_tokens(target_model, draft_model):
    output = bench("dead_drafter", target_model, draft_model, "--turns=2")
    assert re.fullmatch(r"frozen: .*\nkilled: .*\nThe tokens are the same.\n", output)


@needs_two_cores
def test_sharing_compares_tokens(target_model, draft_model):
    output = bench("sharing", target_model, draft_model, "--mode=ordinary")
    assert re.search(r"\(K=1\): .*\nThe tokens are the same.\n", output)
    assert [float(tokens) > 1 for tokens in re.findall(r"([\d.]+) tokens per verify", output)] == [True] * 3


def test_compression_finds_a_perfect_drafter_perfect_only_on_whole_prompts(target_model):
    output = bench("compression", target_model, target_model, "--num-prompts=1", "--shares", "1", "0.1")
    whole, cut = map(float, re.findall(r"([\d.]+) tokens per verify", output))
    assert whole == 8 > cut


def test_fp8_activations_add_to_the_error_of_fp8_weights(target_model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", f"--model={target_model}"])
    assert fp8_activations.main()
    weights, both = map(float, re.findall(r"KL divergence is (\S+)\.", capsys.readouterr().out))
    assert 0 < weights < both < 0.5


def test_fp8_kv_adds_to_the_error_of_bfloat16(target_model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", f"--model={target_model}", "--tokens=32"])
    assert fp8_kv.main()
    plain, both, _ = map(float, re.findall(r"KL divergence is (\S+)\.", capsys.readouterr().out))
    assert 0 < plain < both < 0.5
