"""8-bit weights stay 8-bit in the compiled programs. Two layers show it as well as all would."""

import pytest

from spectre_jax.config.options import EngineOptions
from spectre_jax.models.families import parse_config
from spectre_jax.tools.preflight import hlo
from spectre_jax.tools.preflight.hardware import parse_hardware
from spectre_jax.tools.preflight.rehearsal import rehearse
from spectre_jax.tools.preflight.report import Report
from tests.support.configs import FP8, QWEN3_32B, QWEN3_235B, parameter_count


@pytest.mark.parametrize(
    ("config", "method", "hardware", "kind"),
    [
        (QWEN3_235B | FP8, "fp8", "h100:4", "f8e4m3fn"),
        (QWEN3_235B | FP8, "fp8", "v6e:16", "f8e4m3fn"),
        (QWEN3_32B | FP8, "int8", "v5e:4", "s8"),
    ],
    ids=["FP8 on h100:4", "FP8 on v6e:16", "int8 on v5e:4"],
)
def test_weights_are_widened_only_inside_the_kernel(config, method, hardware, kind):
    config, options = config | {"num_hidden_layers": 2}, EngineOptions(max_running_requests=2, chunked_prefill_size=8)
    rehearsal = rehearse(parse_config(config).quantized(method), options, *parse_hardware(hardware))
    report, program = Report.of(rehearsal), rehearsal.programs["verify"]
    tables = 2 * config["vocab_size"] * config["hidden_size"]  # which stay 16-bit
    assert 1 < (report.weight_bytes * report.devices - 2 * tables) / (parameter_count(config) - tables) < 1.05
    assert report.collectives_per_layer["verify"] == {"all-reduce": 2}

    instructions = hlo.instructions(program.as_text())
    weights = [each for each in instructions if each.op == "parameter" and each.result.startswith(kind)]
    kernels = [each for each in instructions if each.op == "custom-call" and "grouped_matmul" in each.rest]
    assert len([each for each in kernels if f"{kind}[" in each.rest]) == 2 * 4  # each matrix of each layer
    weight_sizes = set().union(*(each.sizes for each in weights))
    assert weight_sizes
    assert not [each for each in instructions if each.result.startswith(("bf16", "f32")) and each.sizes & weight_sizes]
