"""Whole engines on the interpreted kernels, and on a KV cache of FP8, against `transformers`."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch
import transformers

from kernels_pallas.grouped_matmul.backend import MatmulBackend
from kernels_pallas.tree_attention.api import Backend
from spectre_jax import SamplingParams
from spectre_jax.config.options import EngineOptions
from spectre_jax.engine import build
from spectre_jax.layers.runtime_config import KERNEL_TYPES
from spectre_jax.models.decoder import prompt_logits
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.autotuning import choose_kernels
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.platform.kernel_cases.case import KernelCase
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.loader import load_decoder
from tests.support import forward
from tests.support.checkpoints import load_reference, reference_greedy, reference_logits
from tests.support.engines import complete, deploy, prompt
from tests.support.gpu import on_gpu

pytestmark = pytest.mark.slow

PROMPTS, TOKENS = [prompt(2), prompt(27)], 14
TREES = dict(draft_placement="shared", mode="ordinary", speculative_eagle_topk=2, speculative_num_steps=2)
SMALLEST = dict(max_running_requests=1, chunked_prefill_size=4, context_length=64, max_total_tokens=128, page_size=32)


class Fp8Cache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(*(each.to(torch.float8_e4m3fn).float() for each in (keys, values)), *args, **kwargs)


def speculate(target_model, draft_model, **options):
    """The tokens, and where the kernels ran. Accepted branches make the engine move KV."""
    with contextlib.closing(deploy(target_model, draft_model=draft_model, **TREES | SMALLEST | options)) as engine:
        completions = complete(engine, [(ids, SamplingParams(temperature=0, max_new_tokens=TOKENS)) for ids in PROMPTS])
        assert engine.loop.engine.stats.accepted > 4
        return [each.output_ids for each in completions], engine.model.runtime


@pytest.mark.parametrize(
    ("devices", "kernel"),
    [
        (8, "tpu"),
        on_gpu(8, "gpu"),
        on_gpu(1, "gpu", capability=8.0, id="A100"),
        on_gpu(1, "gpu", capability=10.0, id="B200"),
    ],
)
def test_trees_give_the_tokens_of_transformers(target_model, draft_model, devices, kernel):
    tokens, runtime = speculate(target_model, draft_model, attention_backend="pallas", tp_size=devices)
    assert runtime.attention.name == runtime.rope.name == kernel
    assert runtime.merge.name == runtime.norm.name == ("xla" if kernel == "tpu" else kernel)
    assert tokens == [reference_greedy(target_model, ids, TOKENS) for ids in PROMPTS]


@pytest.mark.parametrize(("backend", "kernel"), [("xla", "xla"), ("pallas", "tpu"), on_gpu("pallas", "gpu")])
def test_fp8_kv_gives_the_tokens_of_transformers_with_its_cache_rounded(target_model, draft_model, backend, kernel):
    tokens, runtime = speculate(target_model, draft_model, attention_backend=backend, kv_cache_dtype="fp8_e4m3")
    assert runtime.attention.name == kernel
    assert tokens == [reference_greedy(target_model, ids, TOKENS, past_key_values=Fp8Cache()) for ids in PROMPTS]


def test_fp8_kv_changes_the_logits_as_rounding_the_cache_of_transformers_does(target_model):
    with torch.no_grad():
        rounded = load_reference(target_model)(torch.tensor([prompt(40)]), past_key_values=Fp8Cache()).logits[0].numpy()
    ours = forward.logits(target_model, prompt(40), kv_cache_dtype="fp8_e4m3")
    assert np.abs(ours - rounded).mean() < 0.01 * np.abs(ours - reference_logits(target_model, prompt(40))).mean()


def test_fp8_kv_takes_a_byte_a_value(target_model):
    whole, fp8 = (forward.load(target_model, kv_cache_dtype=dtype) for dtype in ("auto", "fp8_e4m3"))
    assert whole.kv_bytes_per_token == 4 * fp8.kv_bytes_per_token


def test_sizes_that_no_kernel_takes_run_in_xla_with_a_warning(target_model, caplog):
    model = forward.load(target_model, attention_backend="pallas", kv_cache_dtype="fp8_e4m3", page_size=16)
    assert model.runtime.attention.name == "xla"
    assert "NO KERNEL for attention: the tpu kernel takes FP8 in pages of 32 or more" in caplog.text


@pytest.mark.parametrize("kernels", [3, on_gpu(6)], ids=["tpu", "gpu"])
def test_a_server_whose_every_kernel_fails_starts_says_so_and_is_right(
    moe_model, kernels, monkeypatch, tmp_path, caplog
):
    def as_on_an_accelerator(*args):
        runtime = runtime_config_for(*args)
        static = {name: dataclasses.replace(getattr(runtime, name), static=True) for name in ("attention", "matmul")}
        return dataclasses.replace(runtime, **static)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "runtime_config_for", as_on_an_accelerator)
    monkeypatch.setattr(KernelCase, "error_of", lambda *_: 1.0)
    tokens, runtime = speculate(moe_model, moe_model, attention_backend="pallas", moe_runner_backend="pallas")

    assert {getattr(runtime, field).name for field in KERNEL_TYPES} == {"xla"}
    assert (runtime.attention.static, runtime.matmul.static) == (True, True)
    for message in ("KERNEL FAILED", "NO KERNEL PASSED"):
        assert caplog.text.count(message) == 2 * kernels  # the target's, and the drafter's
    assert tokens == [reference_greedy(moe_model, ids, TOKENS) for ids in PROMPTS]


@pytest.mark.gpu_kernel
def test_a_gpus_small_kernels_work_beside_the_xla_that_stands_in_for_its_large_ones(moe_model):
    checkpoint, options = (
        open_checkpoint(moe_model),
        EngineOptions(attention_backend="pallas", moe_runner_backend="pallas"),
    )
    kernels = choose_kernels(checkpoint.config, options, runtime_config_for(options, make_mesh(1)))
    runtime = dataclasses.replace(
        kernels, attention=Backend("xla", static=True), matmul=MatmulBackend("xla", static=True)
    )
    assert runtime.rope.name == runtime.norm.name == runtime.routing.name == "gpu"
    model = load_decoder(checkpoint, runtime, progress=False)
    for tokens in (prompt(8), prompt(40)):
        np.testing.assert_allclose(
            prompt_logits(model, np.array(tokens)), reference_logits(moe_model, tokens), atol=5e-4
        )
