"""The overlapped loop on the real programs, with a drafter that knows the answers, and is sometimes wrong or late."""

import collections
import contextlib
import itertools
import random
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import complete, deploy, taking_any_link
from tests.support.knowing import JOBS, knowing_engine, request_for


@pytest.mark.slow
@pytest.mark.parametrize("tp_size", [1, 2])
@mock.patch("spectre_jax.speculation.policy.threshold.CostModel.overlaps", True)
@mock.patch("spectre_jax.engine.engine.overlap_pays", mock.Mock(return_value=True))
def test_any_mix_of_arrivals_aborts_stops_preemption_and_late_drafts_gives_plain_tokens(target_model, plain, tp_size):
    expected = [complete(plain, [job])[0] for job in JOBS]
    seen = collections.Counter()

    @settings(max_examples=8, derandomize=True, deadline=None, database=None, phases=["generate"])
    @given(seed=st.integers(0, 2**32), draft_tokens=st.sampled_from([None, 4]))
    def run(seed, draft_tokens):
        rng, answers, requests, outputs = random.Random(seed), {}, {}, collections.defaultdict(list)
        engine = knowing_engine(deployment, rng, answers, draft_tokens, looks_up=True)
        engine.send_outputs = lambda step: [outputs[output.request_id].append(output) for output in step]
        for step in itertools.takewhile(lambda step: step < 40 or engine.busy, itertools.count()):
            if step < 40 and rng.random() < 0.3:
                which = rng.randrange(len(JOBS))
                requests[request := request_for(deployment, step, JOBS[which])] = expected[which]
                answers[step] = JOBS[which][0] + expected[which].output_ids
                engine.add(request)
            if engine.scheduler.running and rng.random() < 0.03:
                engine.abort(victim := rng.choice(engine.scheduler.running))
                del requests[victim]
                seen.update(aborted=1)
            engine.step()

        for request, completion in requests.items():
            assert [token for output in outputs[request.id] for token in output.tokens] == completion.output_ids
            assert outputs[request.id][-1].finish_reason == completion.finish_reason
            logprobs = [each.value for output in outputs[request.id] for each in output.logprobs]
            assert logprobs == pytest.approx([each.value for each in completion.logprobs or []], abs=1e-3)
        assert engine.pool.free_pages == engine.pool.num_pages
        seen.update(overlapped=engine.stats.overlapped, accepted=engine.stats.accepted)
        seen.update(preempted=engine.scheduler.preemptions)

    options = dict(speculative_algorithm="NGRAM", max_total_tokens=144, page_size=4, tp_size=tp_size)
    with taking_any_link(), contextlib.closing(deploy(target_model, warm=False, **options)) as deployment:
        run()
    assert min(seen["aborted"], seen["preempted"]) > 0, seen
    assert min(seen["overlapped"], seen["accepted"]) > 200, seen
