import contextlib
import json
import shutil
from pathlib import Path

import pytest

from launch.cli import main
from spectre_jax.tools.bench.comparison import last_number
from tests.support.engines import deploy
from tests.support.http import serving
from tests.support.mock_server import closed_port, mock_server

QUICK = ["--num-prompts=3", "--max-new-tokens=20"]
RECORDING = Path(__file__).with_name("format_1") / "recording.json"


def sglang(ids, logprobs, text="So 1,200.", finish="length"):
    """Answers in the form of SGLang 0.5.10's tokenizer_manager.py, with the same `logprobs` at each position."""
    meta = {"finish_reason": {"type": finish}, "completion_tokens": len(ids), "spec_verify_ct": 1}
    if logprobs:
        meta["output_top_logprobs"] = [[[value, token, None] for token, value in logprobs.items()]] * len(ids)
    reply = {"text": text, "output_ids": ids, "meta_info": meta}
    return mock_server(lambda path, _: reply if path == "/generate" else None)


def test_same_model_agrees_now_and_later_and_another_does_not(plain, draft_model, tmp_path, capsys):
    record = tmp_path / "record"
    with serving(plain) as one, contextlib.closing(deploy(draft_model)) as other, serving(other) as two:
        same, different = one.http.base_url, two.http.base_url
        assert main(["compare", f"--url={same}", f"--reference-url={same}", *QUICK]) == 0
        assert "3 of 3 answers match exactly" in capsys.readouterr().out
        assert main(["compare", f"--reference-url={same}", f"--record={record}", *QUICK]) == 0
        assert main(["compare", f"--url={same}", f"--reference-file={record}"]) == 0
        assert main(["compare", f"--url={different}", f"--reference-file={record}", "--tolerance=0.001"]) == 1
        printed = capsys.readouterr().out
        assert "NOT a near-tie" in printed
        assert f"our model: {draft_model}\n" in printed
        assert f"the reference's model: {plain.checkpoint.name}\n" in printed


@pytest.mark.parametrize(
    ("ours", "theirs", "status", "gaps"),
    [
        (([1, 2], {2: -1, 3: -1.125}), ([1, 3], {3: -1, 2: -1}), 0, [0.125, 0]),
        (([1, 2], {2: -1, 3: -1.125}), ([1, 3], {3: -1, 2: -4}), 1, [0.125, 3]),  # A tie for only one of them.
        (([1, 2], {2: -5, 3: -1}), ([1, 3], {3: -1, 2: -1}), 1, [-4, 0]),  # Ours didn't take its own best.
        (([1, 2], {2: -1, 3: -1}), ([1, 3], {3: -1, 9: -2}), 1, [0, None]),
        (([1, 2], {2: -1, 3: -1.125}), ([1, 3], None), 0, [0.125, None]),
        (([1], {1: -1}), ([1, 3], {3: -1}), 1, [None, None]),
    ],
)
def test_gap_tells_rounding_from_a_bug(target_model, tmp_path, ours, theirs, status, gaps):
    (tmp_path / "gsm8k").write_text(json.dumps({"question": "<b>Q", "answer": "#### 1200"}))
    flags = [f"--dataset={tmp_path / 'gsm8k'}", f"--output={tmp_path / 'out'}", f"--html={tmp_path / 'page'}"]
    with sglang(*ours) as url, sglang(*theirs, text="12") as other:
        assert main(["compare", "--url", url, "--reference-url", other, "--tokenizer", target_model, *flags]) == status
    report = json.loads((tmp_path / "out").read_text())
    assert [(each["position"], each["gaps"]) for each in report["divergences"]] == [(1, gaps)]
    assert (report["ours"]["accuracy"], report["reference"]["accuracy"]) == (1, 0)
    assert "--tolerance 0.25" in report["about"]["command"]
    assert report["about"]["date"] in (tmp_path / "page").read_text()
    assert "&lt;b&gt;Q" in (tmp_path / "page").read_text()


def test_recording_of_format_1_opens():
    with sglang([1, 2], None) as url:
        assert main(["compare", f"--url={url}", f"--reference-file={RECORDING}"]) == 0


def test_every_error_exits_with_2(target_model, tmp_path, capsys):
    kept = shutil.copy(RECORDING, tmp_path / "kept")
    (tmp_path / "cut").write_bytes(RECORDING.read_bytes()[:100])
    tokenizer = f"--tokenizer={target_model}"
    with (
        closed_port() as closed,
        sglang([1], None) as one,
        sglang([2], None) as two,
        sglang([1], None, finish="abort") as aborts,
    ):
        for flags, message in [
            (["--url", closed, "--reference-url", one, tokenizer], "no answer from"),
            (["--url", one, "--reference-url", one], "--tokenizer"),
            (["--url", one, "--reference-url", two, tokenizer], "neither server gave logprobs"),
            (["--url", one, "--reference-url", aborts, tokenizer], "aborted"),
            (["--url", one, f"--reference-file={tmp_path / 'cut'}"], "is not a recording"),
            (["--url", one, f"--reference-file={kept}", "--max-new-tokens=9"], "was recorded with"),
            (["--reference-url", one, f"--record={kept}", tokenizer], "exists"),
            (["--reference-url", one], "give --url"),
        ]:
            assert main(["compare", *flags]) == 2
            (line,) = capsys.readouterr().err.splitlines()
            assert message in line
    assert kept.read_bytes() == RECORDING.read_bytes()


@pytest.mark.parametrize(
    ("text", "number"),
    [("3, then $1,250.00.", 1250), ("it is -4", -4), ("9-4", 4), (r"\boxed{7{,}000,\!000}", 7e6), ("no", None)],
)
def test_answer_is_the_last_number(text, number):
    assert last_number(text) == number
