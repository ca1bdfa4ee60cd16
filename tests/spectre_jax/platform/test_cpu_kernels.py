"""bfloat16 and int8 checkpoints on the CPU's kernels, against `transformers` in float32 on the same values."""

import contextlib
import dataclasses
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.cpu import library
from kernels_pallas.cpu.zeros import lazy_zeros
from kernels_pallas.tree_attention.batch import RaggedBatch
from spectre_jax import SamplingParams
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.batch import Source
from spectre_jax.layers.batch import ForwardBatch
from spectre_jax.models.decoder import prompt_logits
from spectre_jax.models.drafters.base import Committed
from spectre_jax.models.drafters.head_weights import BlockHead, fit_head, load_head
from spectre_jax.models.drafters.loading import open_draft
from spectre_jax.parallel.mesh import make_mesh, sharding
from spectre_jax.platform import autotuning
from spectre_jax.platform import cpu as cpu_kernels
from spectre_jax.platform.host import cache_folder
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.staging import stage_weights
from tests.support import forward
from tests.support.checkpoints import MOE, in_bfloat16, reference_greedy, reference_logits, write_checkpoint
from tests.support.cpu_kernels import load
from tests.support.engines import complete, deploy, prompt
from tests.support.heads import write_deep_target, write_head
from tests.support.sources import drafting

GREEDY = SamplingParams(temperature=0, max_new_tokens=16, ignore_eos=True)


@pytest.fixture(scope="module")
def target(target_model, tmp_path_factory):
    return in_bfloat16(target_model, tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def drafter(draft_model, tmp_path_factory):
    return in_bfloat16(draft_model, tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A dense layer, then one of experts. It has biases, and its embedding is its output layer."""
    sizes = MOE | dict(num_experts=6, mlp_only_layers=[0], attention_bias=True, tie_word_embeddings=True)
    return in_bfloat16(write_checkpoint(tmp_path_factory.mktemp("wide"), **sizes), tmp_path_factory.mktemp("mixed"))


def weight_bytes(model):
    return sum(weight.nbytes for weight in jax.tree.leaves(model))


def assert_logits(model, folder):
    np.testing.assert_allclose(
        prompt_logits(model, np.array(prompt(40))), reference_logits(folder, prompt(40)), atol=2e-4
    )


@pytest.mark.parametrize(
    "options", [{}, pytest.param(dict(tp_size=4, ep_size=2), marks=pytest.mark.slow)], ids=["one device", "four"]
)
def test_bfloat16_weights_give_float32s_logits(mixed, options):
    model = forward.load(mixed, **options)
    assert model.runtime.packs_bfloat16
    assert_logits(model, mixed)


def test_weights_stay_as_small_as_they_are_stored_unless_float32_is_asked_for(target):
    whole = weight_bytes(forward.load(target, dtype="float32"))
    assert weight_bytes(forward.load(target)) < 0.55 * whole
    assert weight_bytes(forward.load(target, quantization="int8")) < 0.37 * whole


@pytest.mark.slow
def test_int8_gives_the_logits_of_its_widened_weights(mixed):
    logits = functools.partial(forward.logits, mixed, prompt(40), quantization="int8")
    np.testing.assert_allclose(logits(tp_size=2), logits(dtype="float32"), atol=2e-4)


@pytest.mark.slow
def test_float32_weights_are_not_rounded_even_if_their_config_says_bfloat16(target_model, monkeypatch):
    assert not forward.load(target_model).runtime.packs
    monkeypatch.setattr(cpu_kernels, "_is_bfloat16", lambda _: True)
    assert_logits(forward.load(target_model), target_model)


@pytest.mark.slow
def test_new_weights_are_packed_too_and_rounding_them_is_logged(target, drafter, draft_model, caplog):
    model = forward.load(target)
    stage_weights(model, open_checkpoint(target), EngineOptions(), drafter).install()
    assert_logits(model, drafter)
    assert "rounded" not in caplog.text
    stage_weights(model, open_checkpoint(target), EngineOptions(), draft_model)
    assert "rounded to bfloat16" in caplog.text


@pytest.mark.slow
def test_pair_gives_the_tokens_of_transformers_and_shares_the_cores(target, drafter):
    sizes = dict(max_running_requests=1, chunked_prefill_size=4)
    with contextlib.closing(deploy(target, draft_model=drafter, **sizes)) as engine:
        assert engine.local_model.runtime.packs_bfloat16
        with drafting(engine) as stats:
            (answer,) = complete(engine, [(prompt(20), GREEDY)])
    assert answer.output_ids == reference_greedy(target, prompt(20), 16, eos_token_id=None)
    assert stats.accepted_by[Source.LOCAL] > 3
    assert not stats.overlapped


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["speculators-dspark", "zlab-dflash2", "specforge-eagle3"])
def test_head_gives_what_it_does_in_float32(layout, tmp_path):
    deep = in_bfloat16(write_deep_target(tmp_path / "wide"), tmp_path / "target")
    folder = in_bfloat16(write_head(tmp_path / "wide head", deep, layout), tmp_path / "head")
    checkpoint = fit_head(open_draft(folder), open_checkpoint(deep))
    features, slots = np.random.default_rng(0).normal(size=(5, 3 * 64)).astype(np.float32), jnp.arange(5)

    @jax.jit
    def draft(head, model):
        caches = [jnp.zeros((1, 2, 16, 128))] * head.config.layers.num_layers
        table = jnp.zeros((1, 1), jnp.int32)
        if isinstance(head, BlockHead):
            _, caches = head.extend(model, Committed(ForwardBatch(slots, slots, slots, None), features), caches)
            hidden = head(model, jnp.array([7]), jnp.array([5]), table, jnp.array([True]), caches)[0][0, :5]
            if head.config.selector_rank:
                steps = head.candidate_selector(hidden, slots[:, None], jnp.tile(jnp.arange(264), (5, 1)))
                return head.logits(model, hidden) + steps[:, 0]
            return head.logits(model, hidden) + head.markov_bias(slots) + head.confidence(hidden, slots)[:, None]
        nodes = ForwardBatch(slots, slots, slots, RaggedBatch(jnp.array([5]), table, slots + 1, 0 * slots))
        return head.logits(model, head(model, head.fuse(features), nodes, caches)[0])

    models = [forward.load(deep, dtype=dtype) for dtype in ("auto", "float32")]
    heads = [load_head(checkpoint, model.config, model.runtime, progress=False) for model in models]
    assert weight_bytes(heads[0]) < 0.7 * weight_bytes(heads[1])
    np.testing.assert_allclose(*map(draft, heads, models), atol=2e-4)


def test_lazy_zeros_are_zeros_on_memory_that_was_used():
    load()
    for size in (3, 5000, 300_001):
        where = sharding(make_mesh(2), "heads")
        jax.device_put(np.ones((2, size), np.float32), where, may_alias=False).block_until_ready().delete()
        np.testing.assert_array_equal(lazy_zeros((2, size), where), np.zeros((2, size)))


@pytest.mark.slow
def test_without_a_compiler_it_says_so_and_runs_in_float32(target, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(library, "_loaded", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    model = forward.load(target)
    assert not model.runtime.packs
    assert "runs in float32 instead" in caplog.text
    assert_logits(model, target)


@pytest.mark.slow
def test_library_is_kept_for_the_next_process():
    load()
    code = "import sys, pathlib, kernels_pallas.cpu.library as l; l.load(pathlib.Path(sys.argv[1]), 1)"
    command = [sys.executable, "-c", code, cache_folder() / "kernels"]
    assert subprocess.run(command, env=os.environ | {"CC": "false"}).returncode == 0


def test_compiler_that_fails_is_quoted(tmp_path):
    (tmp_path / "broken.c").write_text("#error not today")
    with pytest.raises(library.Unavailable, match=r"failed: .*not today"):
        library.build([tmp_path / "broken.c"], tmp_path / "broken.so", library.supported()[0])


@pytest.mark.slow
def test_drafter_has_8_bits_by_default_and_stops_deepening_where_it_is_unsure(target, drafter, monkeypatch):
    monkeypatch.setattr(autotuning, "has_fast_int8", lambda: True)
    sizes = dict(max_running_requests=1, chunked_prefill_size=4, speculative_num_draft_tokens=None)
    job, depths = (prompt(20), dataclasses.replace(GREEDY, max_new_tokens=60)), []
    with contextlib.closing(deploy(target, draft_model=drafter, warm=False, **sizes)) as engine:
        assert weight_bytes(engine.local_model.model.blocks) < 0.6 * weight_bytes(engine.model.blocks)
        assert engine.model.blocks[0].mlp.down.scales is None
        with drafting(engine, mode=None) as stats:
            policy = engine.loop.engine.speculator.policy
            policy.target_steps.estimate, policy.local.passes.estimate = (lambda _: 1.0), (lambda _: 0.03)
            policy.local.record_depth = depths.append
            (answer,) = complete(engine, [job])
    assert answer.output_ids == reference_greedy(target, prompt(20), 60, eos_token_id=None)
    assert stats.accepted_by[Source.LOCAL] > 20
    assert len(set(depths[1:-3])) > 1
    assert max(depths) < engine.scheduler_config.local_depth(1)
