"""`spectre check` on a tiny workload. Its times are only checked to be there, and to agree with each other."""

import re

import pytest

from launch import check
from launch.cli import main
from spectre_jax.platform.kernel_cases import experts
from spectre_jax.tools.check.device_check import check_device
from spectre_jax.tools.check.workload import FP8_WEIGHTS, Load, Workload, qwen3, with_delta_net
from tests.support.patience import patient_target

TINY = Workload(
    "Qwen3",
    dense=qwen3(1, 32, 32, 2, num_key_value_heads=1, vocab_size=64),
    drafter=qwen3(1, 32, 32, 1, num_key_value_heads=1, vocab_size=64),
    sparse=qwen3(1, 32, 32, 8, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16),
    quantized=qwen3(1, 128, 128, 2, num_key_value_heads=1, quantization_config=FP8_WEIGHTS),
    hybrid=with_delta_net(qwen3(2, 32, 32, 2, num_key_value_heads=1), key_heads=1, value_heads=1),
    decode=Load((2,), 64),
    steps=Load((1,), 20),
    served=Load((1, 4), 20, 12),
    speculated=Load((1,), 4, 56),
    probe_bytes=1 << 20,
    probe_side=64,
)


def with_a_wrong_kernel(run, options):
    multiply = experts.grouped_matmul
    experts.grouped_matmul = lambda *args, **kwargs: 1.01 * multiply(*args, **kwargs)
    with patient_target():
        check_device(run, options, TINY)


def says_hello(run, options):
    run.say(f"hello from {options.tp_size}")


@pytest.mark.slow
def test_report_has_every_section_and_goes_on_past_a_wrong_kernel(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(check, "check_device", with_a_wrong_kernel)
    assert main(["check", f"--output={tmp_path / 'report.txt'}"]) == 1
    report = (tmp_path / "report.txt").read_text()
    assert capsys.readouterr().out.startswith(report)

    assert re.search(r"jax \d.*jaxlib \d.*spectre.jax \d", report)
    assert "the kernels are interpreted and not timed" in report
    agreeing = re.findall(r"(.*), against the reference\n.*\(interpreted\) agrees", report)
    assert agreeing == [
        "Attention",
        "RoPE and KV write",
        "Grouped matmul of FP8 weights",
        "Gated delta rule",
        "Attention with FP8 KV",
        "RoPE and KV write with FP8 KV",
    ]
    assert re.search(r"\nWhat failed\n  grouped matmul, .*\n    it is 0.01 off the reference on .*\n$", report)
    assert re.search(r"ours, xla .* µs .*\d% of the bandwidth\n +jax.nn.dot_product_attention .* µs", report)
    assert re.search(r"batch 1 +plain [\d.]+ ms, \d+% of the \w+ roofline .*\n +8-node verify [\d.]+ ms", report)
    served = re.findall(r"batch (\d) +([\d,.]+) tokens/s, ([\d.]+) ms, .* roofline .*, ([\d.]+)% idle", report)
    assert [batch for batch, *_ in served] == ["1", "4"]
    for batch, rate, milliseconds, idle in served:
        assert 1e3 * int(batch) / float(rate.replace(",", "")) == pytest.approx(float(milliseconds), 0.01, 0.01)
        assert 0 <= float(idle) <= 100
    assert len(re.findall(r"% idle, (no dispatch blocked|dispatch BLOCKED in \w+)", report)) == 4
    speculated = re.findall(
        r"A (\w+) drafter.*\n +batch 1 +([\d,.]+) tokens/s, ([\d.]+) ms, ([\d.]+) tokens a pass", report
    )
    assert [kind for kind, *_ in speculated] == ["local", "remote"]
    for _, rate, milliseconds, tokens in speculated:
        assert float(tokens) > 1
        assert 1e3 * float(tokens) / float(rate.replace(",", "")) == pytest.approx(float(milliseconds), 0.02, 0.01)


@pytest.mark.slow
def test_report_goes_to_a_new_file_in_the_current_folder(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(check, "check_device", says_hello)
    monkeypatch.chdir(tmp_path)
    assert main(["check", "--tp", "2"]) == 0
    (report,) = tmp_path.glob("spectre-check-*.txt")
    assert main(["check", f"--output={report}"]) == 1
    assert "cannot create" in capsys.readouterr().err
    assert report.read_text() == "hello from 2\n\nNothing failed.\n"
