"""New weights in a running engine. `draft_model` stands for the trained `target_model`."""

import concurrent.futures
import contextlib
import dataclasses
import threading
from pathlib import Path
from unittest import mock

import jax
import pytest

from spectre_jax.core.errors import InputError
from spectre_jax.engine.ipc.messages import GetStatus, UpdateWeights
from spectre_jax.frontend.generation import stream
from tests.support.checkpoints import edit_tensors, edited_copy, reference_greedy
from tests.support.compiling import nothing_compiled
from tests.support.engines import assert_every_page_free, complete, eventually, pair, pool_of, prompt
from tests.support.jobs import GREEDY

SHORT = dataclasses.replace(GREEDY, max_new_tokens=12)


@pytest.fixture(scope="module")
def engines(target_model, draft_model):
    with pair(target_model, draft_model) as both:
        yield both


@pytest.fixture
def target(engines, target_model):
    update(engines[0], target_model, "old")
    return engines[0]


def update(served, source, version=None):
    return served.client.ask(UpdateWeights(source, version)).result(120)


def expected(model, tokens, count=12):
    return reference_greedy(model, tokens, count, eos_token_id=None)


@contextlib.contextmanager
def frozen(served):
    """Stops the engine's thread between two steps."""
    reached, thaw = threading.Event(), threading.Event()
    served.loop._inbox.put(lambda: (reached.set(), thaw.wait(60)))
    assert reached.wait(60)
    try:
        yield
    finally:
        thaw.set()


@pytest.mark.slow
def test_under_load_each_answer_is_of_the_version_that_it_names(target, target_model, draft_model):
    models, prompts = {"old": target_model, "new": draft_model}, [prompt(20 + seed, "load") for seed in range(6)]
    answers = {(version, tuple(each)): expected(model, each) for version, model in models.items() for each in prompts}
    assert all(answers["old", tuple(each)] != answers["new", tuple(each)] for each in prompts)
    seen, done = [], threading.Event()

    def client(tokens):
        while not done.is_set():
            seen.extend(g for g in stream(target, [(tokens, SHORT)]) if g.finish_reason)

    def all_answered_with_drafts(version):
        own = [each for each in list(seen) if each.weight_version == version]
        return len({tuple(each.request.prompt) for each in own}) == 6 and any(any(each.accepted) for each in own)

    with concurrent.futures.ThreadPoolExecutor(6) as pool, nothing_compiled(), contextlib.ExitStack() as stack:
        stack.callback(done.set)
        clients = [pool.submit(client, each) for each in prompts]
        eventually(lambda: all_answered_with_drafts("old"))
        assert update(target, draft_model, "new") == "new"
        eventually(lambda: all_answered_with_drafts("new"))
    assert [each.exception() for each in clients] == [None] * 6
    for each in seen:
        assert each.output_ids == answers[each.weight_version, tuple(each.request.prompt)]
    assert_every_page_free(target)


def test_what_has_started_finishes_on_the_old_weights_while_the_rest_waits(target, target_model, draft_model):
    """Of five prompts that came together, one is still waiting, and others are preempted."""
    engine, prompts = target.loop.engine, [prompt(14, seed) for seed in range(5)]
    preemptions, long = engine.scheduler.preemptions, dataclasses.replace(GREEDY, max_new_tokens=24)
    with pool_of(engine, pages=6), concurrent.futures.ThreadPoolExecutor() as pool:
        with frozen(target):
            first = pool.submit(complete, target, [(each, long) for each in prompts])
            eventually(lambda: target.loop._inbox.qsize() == 1)
            target.loop._inbox.put(engine.step)
            second = pool.submit(complete, target, [(prompts[0], SHORT)])
            eventually(lambda: target.loop._inbox.qsize() == 3)
            updated = target.client.ask(UpdateWeights(draft_model, "new"))
            eventually(lambda: target.loop._inbox.qsize() == 4)
            assert target.client.ask(GetStatus()).result(60)["weight_version"] == "old"
        assert updated.result(120) == "new"
        old, (new,) = first.result(), second.result()
    assert engine.scheduler.preemptions > preemptions
    assert [(each.weight_version, each.output_ids) for each in old] == [
        ("old", expected(target_model, each, 24)) for each in prompts
    ]
    assert (new.weight_version, new.output_ids, new.cached_tokens) == ("new", expected(draft_model, prompts[0]), 0)
    assert target.client.ask(GetStatus()).result(60)["weight_version"] == "new"
    assert complete(target, [([1], dataclasses.replace(GREEDY, max_new_tokens=0))])[0].weight_version == "new"


def test_update_frees_the_old_weights_and_forgets_what_they_computed(target, draft_model):
    engine, old = target.loop.engine, jax.tree.leaves(target.model)
    complete(target, [(prompt(40), SHORT)])
    with mock.patch.object(engine.speculator.lookup, "flush") as forget_answers:
        first, second = update(target, draft_model), update(target, draft_model)
    assert int(second) == int(first) + 1
    assert forget_answers.called
    assert all(array.is_deleted() for array in old)
    assert complete(target, [(prompt(40), SHORT)])[0].cached_tokens == 0


@pytest.mark.slow
def test_drafter_forgets_the_kv_that_it_holds_for_targets(engines, target, target_model, draft_model):
    drafter, tokens = engines[1], prompt(40, "drafter")
    with contextlib.closing(stream(target, [(tokens, dataclasses.replace(GREEDY, max_new_tokens=200))])) as running:
        eventually(lambda: any(next(running).accepted))
        with frozen(target):
            eventually(lambda: not drafter.loop.engine.busy)
            assert drafter.loop.status().kv_tokens_used > 0
            update(drafter, draft_model)
            assert drafter.loop.status().kv_tokens_used == 0
        *_, generation = running
    assert generation.output_ids[:40] == expected(target_model, tokens, 40)


def cut_short(folder):
    file = Path(folder, "model.safetensors")
    file.write_bytes(file.read_bytes()[:-100])


def with_tensors(edit):
    return lambda folder: edit_tensors(folder, edit)


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("config", "damage", "message"),
    [
        (dict(architectures=["LlamaForCausalLM"], model_type="llama"), None, "differs from the served model in qk_no"),
        (dict(rms_norm_eps=1e-3), None, r"rms_norm_eps \(0.001, and not 1e-05\)"),
        (dict(rope_parameters={"rope_type": "default", "rope_theta": 9.0}), None, "in rope"),
        ({}, cut_short, "is cut short"),
        ({}, with_tensors(lambda tensors: tensors.pop(NORM)), f"lacks the tensor {NORM}"),
        ({}, with_tensors(lambda tensors: tensors.update({NORM: tensors[NORM][1:]})), r"has shape \(63,\)"),
        ({}, with_tensors(lambda tensors: tensors[NORM][5:6].fill_(float("nan"))), f"{NORM} in .* holds NaN"),
    ],
    ids=["family", "epsilon", "rope", "truncated", "missing", "misshapen", "NaN"],
)
def test_bad_checkpoint_leaves_the_old_weights_serving(
    target, target_model, draft_model, tmp_path, config, damage, message
):
    folder = edited_copy(draft_model, tmp_path, **config)
    if damage:
        damage(folder)
    with pytest.raises(InputError, match=message):
        update(target, folder)
    (answer,) = complete(target, [(prompt(9), SHORT)])
    assert (answer.weight_version, answer.output_ids) == ("old", expected(target_model, prompt(9)))


@pytest.mark.parametrize("version", ["", 7, "two\nlines", "v" * 257])
def test_bad_version_is_refused(target, draft_model, version):
    with pytest.raises(InputError, match="a weight version is a string"):
        update(target, draft_model, version)
