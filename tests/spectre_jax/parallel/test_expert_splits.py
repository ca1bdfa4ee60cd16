"""Experts split by expert, by width and by both, against `transformers`."""

import contextlib

import numpy as np
import pytest

from spectre_jax import SamplingParams, SpectreError
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.sharded_sizes import busiest_experts, choose_ep_size
from tests.support import forward
from tests.support.checkpoints import MOE, reference_greedy, reference_logits, write_checkpoint, write_fp8
from tests.support.configs import FP8, QWEN3_235B
from tests.support.engines import complete, deploy, prompt
from tests.support.gpu import on_gpu
from tests.support.sweeps import slow

# 7 experts leave the last group with padding, and a width of 128 leaves each of 8 devices 16.
SIZES = MOE | dict(num_experts=7, num_experts_per_tok=3, moe_intermediate_size=128, num_hidden_layers=1)
QWEN3_30B = QWEN3_235B | dict(hidden_size=2048, moe_intermediate_size=768)


@pytest.fixture(autouse=True)
def _no_kernel_is_passed_over(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if "KERNEL" in record.message]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), **SIZES)


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    return write_fp8(tmp_path_factory.mktemp("fp8"), block=32, **SIZES)


@pytest.mark.parametrize(
    ("tp_size", "ep_size", "backend"),
    [(8, 2, "xla"), slow(8, 1, "xla"), slow(8, 8, "xla"), slow(8, 2, "pallas"), on_gpu(8, 2, "pallas", id="gpu")],
)
def test_every_split_gives_the_logits_of_transformers(model, tp_size, ep_size, backend):
    backends = dict(moe_runner_backend=backend, attention_backend=backend)
    actual = forward.logits(model, prompt(40), tp_size=tp_size, ep_size=ep_size, **backends)
    np.testing.assert_allclose(actual, reference_logits(model, prompt(40)), atol=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("tp_size", "ep_size", "kernel"), [(1, 1, "tpu"), on_gpu(1, 1, "gpu"), on_gpu(8, 2, "gpu")])
def test_an_engine_on_the_expert_kernels_gives_the_tokens_of_transformers(model, tp_size, ep_size, kernel):
    options = dict(tp_size=tp_size, ep_size=ep_size, moe_runner_backend="pallas")
    prompts, params = [prompt(1), prompt(11)], SamplingParams(temperature=0, max_new_tokens=8)
    with contextlib.closing(deploy(model, max_running_requests=2, chunked_prefill_size=4, **options)) as engine:
        completions = complete(engine, [(ids, params) for ids in prompts])
        kernels = (engine.model.runtime.routing.name, engine.model.runtime.matmul.name)
    assert kernels == ("xla" if kernel == "tpu" else kernel, kernel)
    assert [each.output_ids for each in completions] == [reference_greedy(model, ids, 8) for ids in prompts]


@pytest.mark.parametrize(("tp_size", "ep_size", "backend"), [(4, 1, "xla"), on_gpu(8, 2, "pallas")])
def test_fp8_experts_are_cut_with_their_scales(fp8, tp_size, ep_size, backend):
    actual = forward.logits(fp8[0], prompt(40), tp_size=tp_size, ep_size=ep_size, moe_runner_backend=backend)
    np.testing.assert_allclose(actual, reference_logits(fp8[1], prompt(40)), atol=5e-4)


@pytest.mark.slow
@pytest.mark.gpu_kernel
def test_int8_experts_give_the_same_logits_in_a_mixed_split_as_on_one_device(model):
    whole = forward.logits(model, prompt(40), quantization="int8")
    sharded = forward.logits(model, prompt(40), quantization="int8", tp_size=8, ep_size=4, moe_runner_backend="pallas")
    np.testing.assert_allclose(sharded, whole, atol=5e-4)


@pytest.mark.slow
@pytest.mark.gpu_kernel
def test_bfloat16_is_as_near_to_transformers_on_the_gpu_kernels_in_a_mixed_split(model):
    def error(**options):
        actual = forward.logits(model, prompt(40), dtype="bfloat16", **options)
        return np.median(np.abs(actual - reference_logits(model, prompt(40))))

    assert error(tp_size=8, ep_size=2, moe_runner_backend="pallas") < 1.5 * error() < 0.1


def test_a_cut_through_a_block_is_refused_with_the_sizes_that_work(fp8):
    with pytest.raises(SpectreError, match=r"blocks need parts that are multiples of 32: use --ep-size 2 or 4 or 8"):
        forward.load(fp8[0], tp_size=8, ep_size=1, moe_runner_backend="xla")


@pytest.mark.parametrize(
    ("config", "platform", "max_running", "expected"),
    [
        (QWEN3_235B, "gpu", 1, 1),
        (QWEN3_235B, "gpu", 128, 1),
        (QWEN3_235B | FP8, "gpu", 128, 2),  # 1,536 is 4 parts of 3 blocks, but not 8
        (QWEN3_235B, "tpu", 128, 2),  # and the same for lanes
        (QWEN3_30B, "gpu", 1, 1),
        (QWEN3_30B | dict(moe_intermediate_size=384), "gpu", 1, 2),  # The kernel takes parts of 96, but not of 48.
        (QWEN3_30B, "gpu", 512, 2),  # A large batch reads every expert anyway, and narrow parts add rows.
    ],
)
def test_default_split_follows_the_model_and_the_batch(config, platform, max_running, expected):
    assert choose_ep_size(parse_config(config), 8, platform, None, max_running) == expected


@pytest.mark.parametrize("tokens", [1, 4, slow(64)])
@pytest.mark.parametrize("ep_size", [1, 2, 8])
def test_busiest_group_is_as_in_random_routings(ep_size, tokens):
    ranks = np.argsort(np.random.default_rng(0).random((1000, tokens, 128)))
    busiest = (ranks < 8).any(axis=1).reshape(1000, ep_size, -1).sum(axis=2).max(axis=1)
    mixture = parse_config(QWEN3_235B).mixture
    assert busiest_experts(mixture, ep_size, tokens) == pytest.approx(busiest.mean(), rel=0.03)
