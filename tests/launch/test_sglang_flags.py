"""The flags are those of SGLang's cookbook for Qwen3 and Qwen3-Coder, Qwen's deployment page and its model cards."""

import shlex

import pytest

from launch.arguments import build_parser, engine_options, http_options
from launch.cli import main
from launch.sglang_flags import translate
from tests.released import surface

YARN = '{"rope_scaling": {"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}}'


def parse(flags):
    return build_parser().parse_args(["serve", "--model-path", "Qwen/Qwen3-8B", *shlex.split(flags)])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tensor-parallel-size 4", dict(tp_size=4)),
        ("--tp 8 --ep 2 --context-length 8192 --page-size 32", dict(tp_size=8, ep_size=2, page_size=32)),
        (f"--json-model-override-args '{YARN}' --reasoning-parser deepseek-r1", dict(json_model_override_args=YARN)),
        ("--mem-frac 0.75 --chunked-prefill-size 131072", dict(mem_fraction_static=0.75, chunked_prefill_size=131072)),
        ("--mem-frac=0.75 --dtype=float", dict(mem_fraction_static=0.75, dtype="float32")),
        (
            "--speculative-algo NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1 "
            "--speculative-num-draft-tokens 4",
            dict(speculative_algorithm="NEXTN", speculative_num_steps=3),
        ),
        ("--speculative-algo EAGLE3 --speculative-draft-model-path h", dict(speculative_algorithm="EAGLE3")),
        ("--moe-runner-backend triton --quantization fp8", dict(moe_runner_backend="triton", quantization="fp8")),
        ("--tool-call-parser qwen3 --chat-template t.jinja", dict(tool_call_parser="qwen3_coder")),
        ("--log-level-http info --log-level warn", dict(access_log=True, log_level="warning")),
    ],
)
def test_flags_that_work(flags, expected):
    args = parse(flags)
    assert {name: getattr(args, name) for name in expected} == expected
    assert args.notes == []


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("--trust-remote-code", "no code"),
        ("--dp 1", "default"),
        ("--enable-ep-moe", "--ep-size"),
        ("--enable-dp-attention", "--tp"),
        ("--attention-backend fa3", "chosen at start-up"),
        ("--moe-runner-backend=flashinfer_cutlass", "chosen at start-up"),
        ("--cuda-graph-bs 1 2 4", "--max-running-requests"),
        ("--chunked-prefill-size -1", "always chunked"),
        ("--decode-log-interval 40", "--log-interval"),
        ("--log-level-http warning", "--access-log"),
    ],
)
def test_flags_without_effect_change_nothing_and_say_so(flags, note):
    args, without = parse(f"{flags} --tp 2"), parse("--tp 2")
    assert (engine_options(args), http_options(args)) == (engine_options(without), http_options(without))
    (said,) = args.notes
    assert "has no effect" in said
    assert note in said


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--dp-size 2", "one `spectre serve` for each replica"),
        ("--dp 16", "sglang-router"),
        ("--pp-size 2", "--nnodes"),
        ("--attention-backend dual_chunk_flash_attn", "YaRN"),
        ("--quantization modelopt_fp4", "--quantization int8"),
        ("--kv-cache-dtype fp8_e5m2", "fp8_e4m3"),
        ("--enable-deterministic-inference", "a batch's shape"),
        ("--context-len 9", "did you mean --context-length?"),
        ("--max-swa-cache-size=hush", "leave it out"),
    ],
)
def test_refusals_say_what_to_do_and_come_all_at_once(flags, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(f"--enable-lora {flags}")
    first, second = capsys.readouterr().err.splitlines()
    assert "--enable-lora is not supported" in first
    assert advice in second
    assert "hush" not in second


def test_notes_are_logged(caplog):
    assert main(["serve", "--model=m", "--log-requests", "--tp=0"]) == 1
    assert "--log-requests is taken as --access-log: prompts and answers are never logged" in caplog.text


def test_no_rule_takes_a_flag_or_a_value_of_ours():
    for flag, described in surface.commands()["spectre serve"].items():
        for value in described.get("choices", ["1"]):
            assert translate([flag, value]) == ([flag, value], [], [])
