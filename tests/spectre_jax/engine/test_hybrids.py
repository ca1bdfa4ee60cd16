"""Gated DeltaNet hybrids in the engine. A corrupt state can still draft well, so these compare the state itself."""

import collections
import contextlib
import dataclasses
import itertools
import random
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.batch import Source
from spectre_jax.core.samplers import Sampler
from spectre_jax.engine.ipc.messages import UpdateWeights
from spectre_jax.frontend.chat import encode_chat
from spectre_jax.sampling.sampler import SAMPLERS, UNSETTLED
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.tools.bench.datasets import Example
from spectre_jax.tools.simulate.recording import record
from tests.support.chat_model import QWEN35_TEMPLATE, write_chat_model
from tests.support.checkpoints import (
    HYBRID,
    HYBRID_MOE,
    NEXT,
    reference_greedy,
    reference_logits,
    write_checkpoint,
)
from tests.support.engines import (
    TUNED,
    answers,
    assert_every_page_free,
    compiling_on_demand,
    complete,
    deploy,
    pair,
    prompt,
    set_mode,
    taking_any_link,
)
from tests.support.gpu import on_gpu
from tests.support.heads import write_head
from tests.support.jobs import GREEDY, MIXED, SCORED
from tests.support.knowing import JOBS, knowing_engine, request_for
from tests.support.logprobs import assert_logprobs
from tests.support.recurrent import assert_states, check_drafter_state, check_target_state, own_layers, read_states
from tests.support.sweeps import exhaustive

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_late_replies")]

LONG = 4000
SHAPE = HYBRID | dict(max_position_embeddings=LONG + 64, num_attention_heads=2, num_key_value_heads=1, head_dim=32)
SIZES = dict(page_size=4, max_running_requests=4, chunked_prefill_size=16, context_length=256, max_total_tokens=512)
LONG_SIZES = dict(max_running_requests=1, chunked_prefill_size=8, speculative_num_draft_tokens=8, page_size=64)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), **SHAPE, mtp=True)


@pytest.fixture(scope="module")
def disturbed(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("disturbed"), **SHAPE, noise=0.02)


@pytest.fixture(scope="module")
def plain(model):
    with contextlib.closing(deploy(model, mode="plain", **SIZES)) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def expected(plain):
    return [complete(plain, [job])[0] for job in JOBS]


@pytest.mark.parametrize(
    ("kind", "tp_size"),
    [("dense", 8), ("moe", 8), ("next", 1), exhaustive("dense", 1), exhaustive("moe", 1), exhaustive("next", 8)],
)
def test_greedy_tokens_are_those_of_transformers(tmp_path, kind, tp_size):
    shape = dict(dense=HYBRID, moe=HYBRID_MOE, next=NEXT)[kind]
    folder, prompts = write_checkpoint(tmp_path, **shape), [prompt(1), prompt(13)]
    options = dict(tp_size=tp_size, max_running_requests=2, chunked_prefill_size=4, page_size=4)
    with contextlib.closing(deploy(folder, **options)) as deployment:
        for cached in (0, 12):
            found = complete(deployment, [(each, GREEDY) for each in prompts])
            assert found[1].cached_tokens == cached
            assert [each.output_ids for each in found] == [
                reference_greedy(folder, each, 30, eos_token_id=None) for each in prompts
            ]


@pytest.mark.parametrize("kernel", ["tpu", on_gpu("gpu")])
def test_interpreted_kernels_give_those_tokens_with_trees_and_from_a_snapshot(tmp_path, kernel):
    layers = dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], num_key_value_heads=1)
    heads = dict(num_attention_heads=2, linear_num_key_heads=1, linear_num_value_heads=2, linear_value_head_dim=32)
    folder = write_checkpoint(tmp_path, **HYBRID | layers | heads)
    tokens, job = prompt(17), (prompt(17), dataclasses.replace(GREEDY, max_new_tokens=7))
    wanted = reference_greedy(folder, tokens, 7, eos_token_id=None)
    options = dict(speculative_algorithm="NGRAM", attention_backend="pallas", max_running_requests=1)
    with taking_any_link(), contextlib.closing(deploy(folder, warm=False, context_length=64, **options)) as deployment:
        assert deployment.model.runtime.delta.name == deployment.model.runtime.attention.name == kernel
        engine, requests = knowing_engine(deployment, random.Random(1), {0: tokens + wanted, 1: tokens + wanted}), []
        for number in range(2):
            requests.append(request_for(deployment, number, job))
            engine.add(requests[-1])
            while engine.busy:
                engine.step()
        assert [(each.cached_tokens, each.sequence.tokens[17:]) for each in requests] == [(0, wanted), (16, wanted)]
        assert engine.stats.accepted > 3
        assert check_target_state(engine, folder, 0, tokens + wanted) > 17


@contextlib.contextmanager
def drafted_by(source, model, disturbed, folder, **sizes):
    """Yields a target, and its remote drafter or None."""
    trees = dict(mode="ordinary", speculative_eagle_topk=2, speculative_num_steps=3, speculative_branches=None)
    bushy = trees | dict(speculative_eagle_topk=4)  # An untrained head is right only by chance.
    if source.startswith("remote"):
        shape = dict(speculative_branches=0 if source == "remote chains" else 2, mode="parallel")
        own = {name: value for name, value in sizes.items() if name != "speculative_num_draft_tokens"}
        options = sizes | shape | ({} if source == "remote chains" else dict(speculative_eagle_topk=2))
        without_head = write_checkpoint(folder, **SHAPE)
        with pair(without_head, disturbed, own, warm=False, **options) as both:
            yield both
        return
    options = {
        "lookup": lambda: dict(speculative_algorithm="NGRAM"),
        "mtp": lambda: bushy | dict(speculative_algorithm="NEXTN"),
        "head": lambda: bushy | dict(speculative_draft_model_path=write_head(folder, model, "zlab-dflash")),
        "local": lambda: trees | dict(speculative_draft_model_path=disturbed),
    }[source]()
    with contextlib.closing(deploy(model, warm=False, **sizes | options)) as target:
        yield target, None


SOURCES = {"lookup": Source.LOOKUP, "remote chains": Source.REMOTE, "remote trees": Source.REMOTE}
SOURCES |= dict.fromkeys(("mtp", "head", "local"), Source.LOCAL)


@pytest.fixture(scope="module")
def long_answer(model):
    """Plain decoding's, which `transformers` must agree with at every token."""
    job = (prompt(9), dataclasses.replace(GREEDY, max_new_tokens=LONG))
    with contextlib.closing(deploy(model, mode="plain", **LONG_SIZES)) as deployment:
        tokens = job[0] + complete(deployment, [job])[0].output_ids
        assert check_target_state(deployment.loop.engine, model, 0, tokens) == len(tokens) - 2
    assert reference_logits(model, tokens)[8:-1].argmax(axis=1).tolist() == tokens[9:]
    return tokens


@pytest.mark.parametrize(
    ("source", "count"),
    [
        *{"lookup": 600, "remote chains": 600, "local": 600, "mtp": 1500}.items(),
        pytest.param("remote trees", LONG, marks=pytest.mark.optimized),
        *(
            pytest.param(source, LONG, marks=[pytest.mark.optimized, pytest.mark.exhaustive])
            for source in SOURCES
            if source != "remote trees"
        ),
    ],
)
def test_tokens_and_state_after_a_long_answer_are_those_of_plain_decoding(
    model, disturbed, long_answer, tmp_path, source, count
):
    tokens = long_answer[: 9 + count]
    with drafted_by(source, model, disturbed, tmp_path, **LONG_SIZES) as (target, _):
        engine = target.loop.engine
        for new_tokens in (200, count) if source == "lookup" else [count]:  # Lookup drafts from an earlier answer.
            (found,) = complete(target, [(prompt(9), dataclasses.replace(GREEDY, max_new_tokens=new_tokens))])
        assert found.output_ids == tokens[9:]
        assert_every_page_free(target)
        assert engine.stats.accepted_by[SOURCES[source]] > 10
        assert check_target_state(engine, model, 0, tokens) > count - 32


@pytest.mark.parametrize("source", ["knowing", "mtp", "local"])
@mock.patch("spectre_jax.speculation.policy.threshold.CostModel.overlaps", True)
@mock.patch("spectre_jax.engine.engine.overlap_pays", mock.Mock(return_value=True))
def test_states_stay_right_under_any_mix_of_arrivals_aborts_stops_preemption_and_cache_hits(
    model, disturbed, expected, tmp_path, source
):
    """A drafter that knows the answers offers trees, and a local drafter fills in where it is late."""
    seen = collections.Counter()

    @settings(max_examples=5, derandomize=True, deadline=None, database=None, phases=["generate"])
    @given(seed=st.integers(0, 2**32))
    def run(seed):
        rng, known, requests, outputs = random.Random(seed), {}, {}, collections.defaultdict(list)
        engine = knowing_engine(deployment, rng, known if source == "knowing" or seed % 2 else None)
        engine.send_outputs = lambda step: [outputs[output.request_id].append(output) for output in step]
        for step in itertools.takewhile(lambda step: step < 40 or engine.busy, itertools.count()):
            if step < 40 and rng.random() < 0.3:
                which = rng.randrange(len(JOBS))
                requests[request := request_for(deployment, step, JOBS[which])] = expected[which]
                known[step] = JOBS[which][0] + expected[which].output_ids
                engine.add(request)
            if engine.scheduler.running and rng.random() < 0.03:
                engine.abort(victim := rng.choice(engine.scheduler.running))
                del requests[victim]
                seen.update(aborted=1)
            engine.step()
            for request in engine.scheduler.running:
                if request.decoding and rng.random() < 0.15:
                    seen.update(checked=bool(check_target_state(engine, model, request.index, known[request.id])))
                    if source == "local" and not engine._in_flight:
                        check_drafter_state(engine, disturbed, request)

        for request, completion in requests.items():
            assert [token for output in outputs[request.id] for token in output.tokens] == completion.output_ids
            seen.update(cached=request.cached_tokens > 0, stopped=completion.finish_reason == "stop")
        assert engine.pool.free_pages == engine.pool.num_pages
        assert sorted(engine.scheduler.cache._free_indices) == list(range(SIZES["max_running_requests"]))
        seen.update(overlapped=engine.stats.overlapped, accepted=engine.stats.accepted)
        seen.update(preempted=engine.scheduler.preemptions)

    sizes = SIZES | dict(context_length=128, max_total_tokens=144, max_snapshots=3)
    kind = "lookup" if source == "knowing" else source
    with taking_any_link(), drafted_by(kind, model, disturbed, tmp_path, **sizes) as (deployment, _):
        run()
    assert min(seen.values()) > 0, seen
    assert min(seen["checked"], seen["overlapped"], seen["accepted"]) > 50, seen


@pytest.fixture(scope="module")
def remote(disturbed, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("target"), **SHAPE)
    with pair(folder, disturbed, SIZES, warm=False, **SIZES | TUNED) as both:
        yield both


@pytest.mark.parametrize("shape", [Overrides(draft_tokens=4, fan=1, width=0), Overrides(draft_tokens=4, width=4)])
@pytest.mark.parametrize("mode", ["ordinary", "parallel"])
def test_remote_hybrid_drafts_as_transformers_would_through_rollbacks_and_branches(
    remote, disturbed, plain, shape, mode
):
    target, drafter = remote
    engine, checked = drafter.loop.engine, []
    grow, rng = engine.runner.grow, random.Random(0)

    def checked_grow(jobs):
        """Keeps the first of the deepest nodes, which must be the likeliest token after its path, and the state."""
        grown = grow(jobs)
        for job, (tree, steps) in zip(jobs, grown, strict=True):
            if steps and not job.sampling.params.temperature and rng.random() < 0.3:
                draft, tokens = tree.draft, job.sequence.tokens
                path = max(draft.paths(), key=len)
                logits = reference_logits(disturbed, tokens + [draft.tokens[node] for node in path[:-1]])[-1]
                state = read_states(own_layers(engine), job.run.slot)
                checked.append((draft.tokens[path[-1]], logits.argmax(), state, tokens[: job.run.settled]))
        return grown

    target.policy.overrides = dataclasses.replace(shape, looks_up=False)
    stats = set_mode(target, mode)
    jobs = [*MIXED[:3], *((prompt(length), dataclasses.replace(GREEDY, max_new_tokens=60)) for length in (2, 70, 70))]
    with mock.patch.object(engine.runner, "grow", checked_grow):
        assert answers(target, jobs) == answers(plain, jobs)
    assert len(checked) > 5
    for token, likeliest, state, folded in checked:
        assert token == likeliest
        assert_states(state, disturbed, folded)
    assert stats.accepted > 50
    assert stats.rolled_back > 5
    assert_every_page_free(target, drafter)


def test_local_hybrid_that_equals_its_target_has_the_whole_spine_of_every_tree_accepted(model):
    shape = dict(speculative_eagle_topk=2, speculative_num_steps=3, speculative_num_draft_tokens=16, mode="ordinary")
    with contextlib.closing(deploy(model, speculative_draft_model_path=model, **SIZES | shape)) as target:
        target.policy.overrides = dataclasses.replace(target.policy.overrides, looks_up=False)
        for cached in (0, 20):
            (found,) = complete(target, [(prompt(23), dataclasses.replace(GREEDY, max_new_tokens=41))])
            assert (found.cached_tokens, found.spec_verify_ct) == (cached, 10)


def test_prompt_that_holds_a_speculated_answer_starts_from_no_state_that_a_verify_passed_over(model):
    """Verifies cross the pages' edges, and chunks of 7 end between them."""
    options = SIZES | dict(chunked_prefill_size=7, speculative_algorithm="NGRAM")
    with contextlib.closing(deploy(model, warm=False, **options)) as target:
        _, drafted = (complete(target, [(prompt(18), GREEDY)])[0] for _ in range(2))
        assert target.loop.engine.stats.accepted > 10
        for ending, cached in ((1, 16), (2, 16), (3, 44)):
            longer = [*prompt(18), *drafted.output_ids[:28], *[ending] * 9]
            (found,) = complete(target, [(longer, GREEDY)])
            assert found.cached_tokens == cached
            assert found.output_ids == reference_greedy(model, longer, 30, eos_token_id=None)


def test_deep_draft_of_one_repeated_token_leaves_the_state_right(model):
    """Near-equal keys break a solve by repeated squaring, and lookup drafts just such chains."""
    job = ([7] * 40, dataclasses.replace(GREEDY, max_new_tokens=130, logit_bias={7: 100}, logprobs=0))
    options = dict(speculative_algorithm="NGRAM", speculative_num_draft_tokens=32, max_running_requests=1)
    with contextlib.closing(deploy(model, warm=False, context_length=256, **options)) as target:
        (found,) = complete(target, [job])
        assert found.spec_verify_ct < 12
        assert_logprobs(model, job[1], found)
        assert_every_page_free(target)
        assert check_target_state(target.loop.engine, model, 0, [7] * 170) > 130


def test_samples_and_prompt_logprobs_start_from_snapshots_without_changing(plain, model):
    samples = [(prompt(27), dataclasses.replace(GREEDY, temperature=1.0, seed=seed)) for seed in range(4)]
    together = complete(plain, samples)
    assert [each.cached_tokens for each in together] == [0, 24, 24, 24]
    for job, found in zip(samples, together, strict=True):
        assert_every_page_free(plain)
        plain.loop.engine.flush_cache()
        assert complete(plain, [job])[0].output_ids == found.output_ids
    for _ in range(2):
        for job, found in zip(SCORED, complete(plain, SCORED), strict=True):
            assert_logprobs(model, job[1], found)


def test_unsettled_rows_run_again_without_folding_a_token_twice(model, disturbed, plain, tmp_path, monkeypatch):
    jobs = [(prompt(length), dataclasses.replace(GREEDY, temperature=1.0, top_k=20, seed=3)) for length in (5, 6, 7)]
    wanted, sample = answers(plain, jobs), SAMPLERS[Sampler.TOP_K]

    def doubtful(logits, positions, *args, **options):
        chosen = sample(logits, positions, *args, **options)
        return chosen + (positions % 3 == 0) * (UNSETTLED - chosen)

    monkeypatch.setitem(SAMPLERS, Sampler.TOP_K, doubtful)
    with drafted_by("local", model, disturbed, tmp_path, **SIZES) as (target, _):
        assert answers(target, jobs) == wanted
        assert target.loop.engine.scheduler.preemptions
        assert target.loop.engine.stats.accepted > 10


def test_weight_update_drops_the_snapshots(model, disturbed):
    with contextlib.closing(deploy(model, mode="plain", **SIZES)) as deployment:
        complete(deployment, [(prompt(21), GREEDY)])
        deployment.client.ask(UpdateWeights(disturbed)).result()
        for cached in (0, 20):
            (found,) = complete(deployment, [(prompt(21), GREEDY)])
            assert found.cached_tokens == cached
            assert found.output_ids == reference_greedy(disturbed, prompt(21), 30, eos_token_id=None)


def test_next_turn_computes_at_most_a_page_again_before_the_last_answer(model, tmp_path):
    """The template drops old thinking, so the next prompt leaves the cache before the last one's end."""
    folder = write_chat_model(model, tmp_path, QWEN35_TEMPLATE)
    options = SIZES | dict(speculative_algorithm="NEXTN", mode="ordinary", context_length=512, chunked_prefill_size=7)
    with contextlib.closing(deploy(folder, **options)) as deployment:
        tokenizer, messages, before = deployment.tokenizer, [{"role": "system", "content": "Be brief."}], 0
        for turn in range(4):
            messages.append({"role": "user", "content": "Why" + "?" * turn})
            tokens = encode_chat(tokenizer, messages)
            (found,) = complete(deployment, [(tokens, dataclasses.replace(GREEDY, max_new_tokens=6))])
            assert found.output_ids == reference_greedy(model, tokens, 6, eos_token_id=None)
            assert before - found.cached_tokens < 4
            before = int(np.flatnonzero(np.array(tokens) == tokenizer.token_id("<|im_start|>"))[-1])
            messages.append({"role": "assistant", "reasoning_content": "Hm.", "content": "So."})


def test_trace_has_the_top_tokens_of_a_hybrid_drafter(model, disturbed):
    options = EngineOptions(draft_model=disturbed, max_running_requests=1, chunked_prefill_size=8, context_length=64)
    with compiling_on_demand():
        trace = record(
            model, options, [Example("Why is it so?")], dataclasses.replace(GREEDY, max_new_tokens=9), raw=True
        )
    (answer,) = trace.answers
    logits = reference_logits(disturbed, answer.prompt + answer.output)[len(answer.prompt) - 1 : -1]
    assert [each[0][0] for each in answer.guesses] == logits.argmax(axis=1).tolist()
