import functools
import http.server
import json
import os
import re
import subprocess
import sys
import threading
import types
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

from launch.answer_file import AnswerFile
from launch.arguments import build_parser, sampling_params
from launch.cli import main
from spectre_jax.core.batch import Source
from spectre_jax.frontend.meter import Meter
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.proposer import RoundStats
from spectre_jax.transport.ports import listen
from tests.support.checkpoints import edit_tensors, edited_copy, reference_greedy, write_tokenizer
from tests.support.engines import SMALL_FLAGS, eventually
from tests.support.processes import SPECTRE

SUMMARY = (
    r"12 tokens \| [\d.]+ tokens/s \| ([\d.]+) tokens per verify \| rollback ratio [\d.]+ \| r\* [\d.]+ \| "
    r"rounds: \d+ ordinary(, \d+ plain)?"
)


def expected_text(plain, model, text):
    return plain.tokenizer.decode(reference_greedy(model, plain.tokenizer.encode(text), 12))


@pytest.mark.slow
def test_installed_wheel_generates_outside_the_checkout(target_model, draft_model, plain, tmp_path):
    root, site = Path(__file__).parents[2], tmp_path / "site"
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, root], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel], check=True
    )
    assert (site / "spectre_jax/transport/drafter.proto").exists()

    flags = ["--model", target_model, "--draft-model", draft_model, "--max-new-tokens=12", *SMALL_FLAGS]
    flags.append("--mode=ordinary")  # Left to its timings, a pair this tiny may not speculate at all.
    environment = os.environ | {"PYTHONPATH": str(site)}

    def tokens_per_verify():
        command = [site / "bin/spectre", "generate", "Hi", *flags]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        assert result.returncode == 0, result.stderr
        assert result.stdout.decode() == expected_text(plain, target_model, "[user]Hi<eos>[assistant]") + "\n"
        summary = re.fullmatch(SUMMARY, result.stderr.decode().splitlines()[-1])
        assert summary
        return float(summary[1])

    eventually(lambda: tokens_per_verify() > 1)  # Drafts can be late on a busy machine.


def test_file_of_prompts_is_answered_in_order_and_never_overwritten(target_model, plain, tmp_path, capsys):
    texts, source, output = ["a" * 60, "b", "c" * 20], tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    command = ["generate", f"--input={source}", f"--output={output}", f"--model={target_model}", "--raw", *SMALL_FLAGS]
    assert main([*command, "--context-length=50"]) == 1
    assert "line 1: prompt is too long: the input (60 tokens)" in capsys.readouterr().err
    with mock.patch.object(Meter, "summary", autospec=True, side_effect=Meter.summary) as summary:
        assert main([*command, "--max-new-tokens=12"]) == 0
    assert summary.call_args.args[1].rounds.total() < 22  # Rounds are shared by the batch.
    assert re.fullmatch(r"36 tokens \| [\d.]+ tokens/s", capsys.readouterr().err.splitlines()[-1])
    for other in (
        "--max-new-tokens=13",
        '--json-model-override-args={"rope_theta": 900}',
        "--dtype=bfloat16",
        "--kv-cache-dtype=fp8_e4m3",
        "--context-length=70",
    ):
        assert main([*command, "--max-new-tokens=12", other]) == 1
        assert "other settings" in capsys.readouterr().err
    assert main([*command, "--max-new-tokens=12", "--max-running-requests=2"]) == 0
    rows = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert [(row["prompt"], row["text"]) for row in rows] == [(t, expected_text(plain, target_model, t)) for t in texts]


def test_interrupted_run_resumes_with_what_is_missing(target_model, plain, tmp_path, capsys):
    texts, source, output = ["a" * 60, "b", "c" * 20, "d"], tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("\n".join(texts))
    command = ["generate", f"--input={source}", f"--output={output}", f"--model={target_model}", "--raw", *SMALL_FLAGS]
    append = AnswerFile.append

    def interrupt_the_third(file, row):
        if len(file.done) == 2:
            raise KeyboardInterrupt
        append(file, row)

    with mock.patch.object(AnswerFile, "append", interrupt_the_third):
        assert main([*command, "--max-new-tokens=12"]) == 130
    output.write_bytes(output.read_bytes() + b'{"index": 3, "pro')
    assert main([*command, "--max-new-tokens=12"]) == 0
    assert re.search(r"2 of the 4 answers already.*[\r\n]24 tokens", capsys.readouterr().err, re.DOTALL)
    rows = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert [(row["prompt"], row["text"]) for row in rows] == [(t, expected_text(plain, target_model, t)) for t in texts]


def test_resuming_after_retraining_into_the_same_folder_is_refused(target_model, tmp_path, capsys):
    model, source, output = edited_copy(target_model, tmp_path / "model"), tmp_path / "in.txt", tmp_path / "out.jsonl"
    command = ["generate", f"--input={source}", f"--output={output}", f"--model={model}", "--raw", *SMALL_FLAGS]
    source.write_text("a")
    assert main([*command, "--max-new-tokens=2"]) == 0
    before = output.read_bytes()
    edit_tensors(model, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3, 5].add_(0.01))
    for prompts in ("a", "a\nb"):  # A finished file would pass for the new model's.
        source.write_text(prompts)
        assert main([*command, "--max-new-tokens=2"]) == 1
        assert "line 1 is from other weights" in capsys.readouterr().err
        assert output.read_bytes() == before
    edited_copy(target_model, tmp_path / "model")
    assert main([*command, "--max-new-tokens=2"]) == 0
    assert len({json.loads(line)["fingerprint"] for line in output.read_text().splitlines()}) == 1


def test_file_from_the_first_release_resumes(target_model, tmp_path, request, caplog):
    stored = Path(__file__).with_name("answers_of_release_1.jsonl").read_text().strip()
    request.addfinalizer(functools.partial(os.chdir, Path.cwd()))  # With `monkeypatch`, programs would be traced again.
    os.chdir(tmp_path)  # The hash covers the model's name as it was typed.
    Path("model").symlink_to(target_model)
    Path("in.txt").write_text("a\nb\n")
    Path("out.jsonl").write_text(stored + "\n")
    command = ["generate", "--input=in.txt", "--output=out.jsonl", "--model=model", "--raw", *SMALL_FLAGS]
    assert main([*command, "--max-new-tokens=4"]) == 1
    assert main([*command, "--max-new-tokens=3"]) == 0
    assert "earlier release" in caplog.text
    kept, added = Path("out.jsonl").read_text().splitlines()
    assert (kept, json.loads(added)["output_ids"]) == (stored, reference_greedy(target_model, [65], 3))
    assert main([*command, "--max-new-tokens=3", "--dtype=bfloat16"]) == 1


def test_each_mistake_gets_one_line(target_model, tmp_path, capfd):
    alien = edited_copy(target_model, tmp_path / "alien", architectures=["MambaForCausalLM"])
    swapped = edited_copy(target_model, tmp_path / "swapped")
    write_tokenizer(swapped, swap=True)
    model = f"--model={target_model}"
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        for command, message in [
            (["generate", "a", "--model=./nowhere"], "is not a folder"),
            (["generate", "a", "--model=not a name"], "unknown model"),
            (["generate", "a", f"--model={tmp_path}"], "config.json"),
            (["generate", "a", f"--model={alien}"], "unsupported architecture MambaForCausalLM"),
            (["generate", "a", model, f"--draft-model={swapped}"], "tokenizers differ"),
            (["generate", "a" * 300, model], "maximum context length is 256 tokens"),
            (["generate", "a", model, "--context-length=999"], "more than the model's 256"),
            (["generate", "a", model, "--drafter=nowhere"], "HOST:PORT"),
            (["generate", "a", model, "--tp=16"], "JAX sees 8"),
            (["generate", "a", model, "--max-total-tokens=1000000000000"], "don't fit in"),
            (["generate", "a", model, "--top-p=2"], "top_p"),
            (["generate", "--input=missing.jsonl", model], "cannot read missing.jsonl"),
            (["serve", model, f"--port={port}"], f"{port}: address already in use"),
            (["serve", model, "--port=0", f"--draft-port={port}"], f"{port}: address already in use"),
        ]:
            assert main(command) == 1
            (line,) = capfd.readouterr().err.splitlines()
            assert line.startswith("spectre: error: ")
            assert message in line


@pytest.mark.parametrize("status", [403, 404])
@pytest.mark.slow
def test_model_that_the_hub_refuses_gets_one_line(status, tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        result = subprocess.run(
            [*SPECTRE, "generate", "a", "--model=no/such"], env=environment, capture_output=True, text=True
        )
        hub.shutdown()
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "cannot get model 'no/such'" in line


@pytest.mark.parametrize(("flags", "expected"), [([], 0), (["--top-k=5"], 1), (["--seed=0", "--temperature=0"], 0)])
def test_decoding_is_greedy_unless_a_flag_asks_to_sample(flags, expected):
    assert sampling_params(build_parser().parse_args(["generate", "a", "--model=m", *flags])).temperature == expected


@pytest.mark.parametrize(
    ("stats", "figures"),
    [
        (RoundStats(rounds=Counter({Mode.PLAIN: 4})), ""),
        (RoundStats(rounds=Counter({Mode.PLAIN: 4}), threshold=0.5), ""),
        (
            RoundStats(rounds=Counter({Mode.PLAIN: 4}), accepted_by=Counter({Source.LOOKUP: 4})),
            " | 2.00 tokens per verify",
        ),
        (RoundStats(rounds=Counter({Mode.ORDINARY: 4})), " | 2.00 tokens per verify | rounds: 4 ordinary"),
        (
            RoundStats(
                rounds=Counter({Mode.PARALLEL: 3, Mode.PLAIN: 1}), wanted_drafts=4, rolled_back=1, threshold=0.5
            ),
            " | 2.00 tokens per verify | rollback ratio 0.25 | r* 0.50 | rounds: 3 parallel, 1 plain",
        ),
    ],
    ids=["plain", "drafter never used", "lookup", "local drafter", "remote drafter"],
)
def test_last_line_has_only_the_figures_that_apply(stats, figures):
    assert summary_of([1, 9], stats) == "9 tokens | 4.00 tokens/s" + figures


def test_answer_of_one_token_has_no_speed():
    assert summary_of([1], RoundStats()) == "1 tokens"


def summary_of(lengths, stats):
    """Returns the last line for one answer that reaches these lengths two seconds apart, in four passes."""
    generations = [
        types.SimpleNamespace(index=0, output_ids=[0] * length, passes=4, finish_reason=length == lengths[-1])
        for length in lengths
    ]
    meter = Meter()
    with mock.patch("spectre_jax.frontend.meter.time") as clock:
        clock.monotonic.side_effect = [0.0, 2.0]
        list(meter.watch(generations))
    return meter.summary(stats)
