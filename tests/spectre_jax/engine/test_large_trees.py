"""Trees of up to 128 nodes, merged from every source, against plain decoding and `transformers`."""

import collections
import contextlib
import dataclasses
import random

import pytest

from spectre_jax.core.batch import Source
from tests.support.checkpoints import HYBRID, reference_greedy, write_checkpoint
from tests.support.engines import answers, assert_every_page_free, complete, deploy, pair, prompt, taking_any_link
from tests.support.gpu import on_gpu
from tests.support.jobs import GREEDY, MIXED
from tests.support.knowing import JOBS, knowing_engine, request_for
from tests.support.recurrent import check_target_state
from tests.support.sweeps import exhaustive

pytestmark = pytest.mark.slow

LARGE = dict(speculative_num_draft_tokens=128, speculative_eagle_topk=8, max_running_requests=2)


def run(deployment, jobs, outputs, size, *, looks_up=False):
    """Steps an engine whose remote drafter hides the right tokens among decoys. Returns what it verified, too."""
    known = {number: job[0] + output for number, (job, output) in enumerate(zip(jobs, outputs, strict=True))}
    engine = knowing_engine(deployment, random.Random(size), known, size, looks_up, decoys=15)
    requests, drafts = [request_for(deployment, number, job) for number, job in enumerate(jobs)], []
    learn = engine.speculator.learn
    engine.speculator.learn = lambda *args: (drafts.extend(args[-1].nodes.values()), learn(*args))
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
    assert [request.sequence.tokens for request in requests] == list(known.values())
    assert engine.pool.free_pages == engine.pool.num_pages
    return engine, drafts


def last_accepted(drafts):
    return max(rank for draft in drafts for rank, (_, _, is_accepted) in enumerate(draft) if is_accepted)


@pytest.mark.parametrize(
    ("tp_size", "sizes"), [(1, [128, 33]), exhaustive(1, [97, 65, 64, 32, 9, 2]), exhaustive(8, [128, 65, 33, 9, 2])]
)
def test_every_size_and_mix_of_sources_gives_plain_tokens(target_model, draft_model, plain, tp_size, sizes):
    repeating = (prompt(5), dataclasses.replace(GREEDY, max_new_tokens=60, logit_bias={7: 50, 8: 50}))
    jobs = [*JOBS, repeating]
    outputs = [each.output_ids for each in complete(plain, jobs)]
    options = LARGE | dict(speculative_draft_model_path=draft_model, speculative_num_steps=12, tp_size=tp_size)
    with taking_any_link(), contextlib.closing(deploy(target_model, warm=False, **options)) as deployment:
        for size in sizes:
            engine, drafts = run(deployment, jobs, outputs, size, looks_up=True)
            assert max(map(len, drafts)) == size - 1
            assert last_accepted(drafts) >= (size - 18) // 32 * 32  # The last word with room for a right token.
            if size == 128:
                assert min(engine.stats.accepted_by[source] for source in (Source.REMOTE, Source.LOCAL)) > 0
                assert collections.Counter(len({source for source, *_ in draft}) for draft in drafts)[2] > 0


@pytest.mark.parametrize("kernel", ["xla", exhaustive("tpu"), on_gpu("gpu")])
def test_recurrent_layers_and_attention_take_the_largest_tree_on_each_back_end(tmp_path, kernel):
    layers = dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], num_key_value_heads=1)
    heads = dict(num_attention_heads=2, linear_num_key_heads=1, linear_num_value_heads=2, linear_value_head_dim=32)
    folder = write_checkpoint(tmp_path, **HYBRID | layers | heads)
    job = (prompt(5), dataclasses.replace(GREEDY, max_new_tokens=18))
    wanted = reference_greedy(folder, job[0], 18, eos_token_id=None)
    options = LARGE | dict(max_running_requests=1, attention_backend="xla" if kernel == "xla" else "pallas")
    with (
        taking_any_link(),
        contextlib.closing(
            deploy(folder, warm=False, speculative_draft_model_path=folder, speculative_num_steps=1, **options)
        ) as deployment,
    ):
        assert deployment.model.runtime.delta.name == deployment.model.runtime.attention.name == kernel
        engine, drafts = run(deployment, [job], [wanted], 128)
        assert last_accepted(drafts) >= 96
        assert check_target_state(engine, folder, 0, job[0] + wanted) > 12


@pytest.mark.usefixtures("no_late_replies")
def test_real_drafter_fills_the_largest_tree_over_the_link(target_model, draft_model, plain):
    options = LARGE | dict(speculative_branches=15, speculative_num_steps=7, max_running_requests=1)
    with pair(target_model, draft_model, warm=False, **options) as (target, drafter):
        verified, runner = [], target.loop.engine.runner
        collect = runner.collect
        runner.collect = lambda step: verified.append(collect(step)) or verified[-1]
        assert answers(target, MIXED[:2]) == answers(plain, MIXED[:2])
        assert max(count for output in verified for count in output.drafted) == 127
        assert target.loop.engine.stats.accepted_by[Source.REMOTE] > 20
        assert_every_page_free(target, drafter)
