"""The engine's steps for real models, compiled by the real TPU and GPU compilers. Nothing here runs them."""

import re

import pytest

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.params import MAX_TOP_LOGPROBS
from spectre_jax.models.families import parse_config
from spectre_jax.sampling.sampler import CANDIDATES
from spectre_jax.tools.preflight import hlo
from spectre_jax.tools.preflight.hardware import parse_hardware
from spectre_jax.tools.preflight.rehearsal import rehearse
from spectre_jax.tools.preflight.report import Report
from tests.support.configs import QWEN3_32B, QWEN3_235B, parameter_count

TARGETS = {"v6e:8": QWEN3_32B, "v5p:8": QWEN3_235B, "tpu7x:8": QWEN3_235B, "h100:8": QWEN3_235B}

PASSES_ON = ("parameter", "bitcast", "tuple", "get-tuple-element")

pytestmark = pytest.mark.timeout(1800)


class Compiled:
    def __init__(self, hardware):
        self.config = TARGETS[hardware]
        self.layers = self.config["num_hidden_layers"]
        self.rehearsal = rehearse(parse_config(self.config), EngineOptions(), *parse_hardware(hardware))
        self.kernels = ("wgmma", "wgmma") if hardware.startswith("h100") else ("tpu", "tpu")
        self.programs = {name: hlo.instructions(p.as_text()) for name, p in self.rehearsal.programs.items()}
        self.passes = [self.programs["prefill"], self.programs["verify"]]


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in TARGETS])
def compiled(request):
    return Compiled(request.param)


def kernel_calls(instructions, name):
    targets = r'custom_call_target="(tpu_custom_call|mosaic_gpu\w*)"'
    return [rest for _, _, op, rest in instructions if op == "custom-call" and re.search(f"{targets}.*{name}", rest)]


def test_every_layer_calls_the_pallas_kernels(compiled):
    attention, matmul = compiled.kernels
    for instructions in compiled.passes:
        assert len(kernel_calls(instructions, f"tree_attention_{attention}")) == compiled.layers
        matmuls = 2 * compiled.layers if "num_experts" in compiled.config else 0
        assert len(kernel_calls(instructions, f"grouped_matmul_{matmul}")) == matmuls
        if matmul == "wgmma":
            assert len(kernel_calls(instructions, "routing_gpu_count")) == compiled.layers


def test_a_layer_has_two_all_reduces_each_the_size_of_its_activations(compiled):
    for instructions, nodes in zip(compiled.passes, (512, 512), strict=True):
        reduced = [each.sizes for each in instructions if each.op in ("all-reduce", "all-reduce-start")]
        assert reduced == [{nodes * compiled.config["hidden_size"]}] * (2 * compiled.layers + 1)  # The embedding's too.
    assert Report.of(compiled.rehearsal).collectives_per_layer["verify"] == {"all-reduce": 2}


def test_no_weight_kv_or_logit_crosses_between_devices(compiled):
    for name, instructions in compiled.programs.items():
        assert not [op for _, _, op, _ in instructions if re.match(".*all-to-all|collective|reduce-sc", op)]
        gathered = [max(each.sizes) for each in instructions if each.op in ("all-gather", "all-gather-start")]
        # For each row, a logit and an id of each of the 8 shards' candidates.
        # Logprobs gather the 20 likeliest of each shard in the same way.
        expected = {
            "sample_greedy": [2],
            "sample_top_k": [2 * CANDIDATES],
            "sample_general": [3 * 16, 2 * CANDIDATES],
            "sample_bisection": [2, 2],
            "logprobs": [2 * MAX_TOP_LOGPROBS],
        }
        assert sorted(gathered) == [512 * 8 * size for size in expected.get(name, [])], name
    assert compiled.config["vocab_size"] > 64 * (2 * 8 * CANDIDATES)
    for name, numbers in (("sample_general", 5), ("sample_bisection", 1)):  # for each row
        reduced = [each.sizes for each in compiled.programs[name] if each.op.startswith("all-reduce")]
        assert max(max(each) for each in reduced) <= 512 * numbers


def test_nothing_is_offloaded_to_a_sparse_core(compiled):
    assert not [rest for instructions in compiled.programs.values() for *_, rest in instructions if "OFFLOAD_" in rest]


def test_kv_cache_is_updated_in_place(compiled):
    config = compiled.rehearsal.scheduler_config
    elements = config.num_pages * config.page_size * 2 * 128  # of one KV head, which is a device's share
    for name in ("prefill", "verify"):
        assert compiled.rehearsal.programs[name].memory_analysis().alias_size_in_bytes == compiled.layers * elements * 2
        writers = [each for each in compiled.programs[name] if elements in each.sizes and each.op not in PASSES_ON]
        assert len(kernel_calls(writers, "rope_and_store_gpu|write_kv_tpu")) == len(writers) == compiled.layers


def test_only_the_grouped_kernel_reads_the_stacked_experts(compiled):
    sharded = compiled.rehearsal.model.sharded
    here, width = sharded.experts_here, sharded.expert_width
    shapes = (f"bf16[{here},{2 * width},4096]", f"bf16[{here},4096,{width}]")
    for instructions in compiled.passes:
        stacks = [(name, op) for name, shape, op, _ in instructions if shape.startswith(shapes)]
        assert [op for _, op in stacks] == ["parameter"] * (
            2 * compiled.layers if "num_experts" in compiled.config else 0
        )
        names = {name for name, _ in stacks}
        readers = [each for each in instructions if names & each.mentions]
        assert len(kernel_calls(readers, "grouped_matmul")) == len(readers) == len(stacks)


def test_no_device_holds_much_more_than_its_share_of_the_weights(compiled):
    forward, logits = (compiled.rehearsal.programs[name].memory_analysis() for name in ("verify", "logits"))
    held = forward.argument_size_in_bytes - forward.alias_size_in_bytes + logits.argument_size_in_bytes
    assert 1 <= held / (2 * parameter_count(compiled.config) / 8) <= 1.1


def test_model_fits_with_a_whole_context(compiled):
    report = Report.of(compiled.rehearsal)
    print(f"\n{compiled.rehearsal.hardware.name}\n{report.text()}")
    assert report.spare_bytes > 0
    assert report.kv_tokens > report.context_length == 40960
