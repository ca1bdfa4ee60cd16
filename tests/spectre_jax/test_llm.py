import concurrent.futures
import dataclasses
import os

import pytest

from spectre_jax import LLM, SamplingParams, SpectreError
from tests.support.checkpoints import reference_greedy
from tests.support.engines import SMALL, eventually, prompt

GREEDY = SamplingParams(temperature=0, max_new_tokens=20)


def test_llm_starts_uses_and_stops_its_drafter(target_model, draft_model):
    prompts = [prompt(length) for length in range(1, 9)]
    expected = [reference_greedy(target_model, ids, 20) for ids in prompts]
    with LLM(target_model, draft_model=draft_model, mode="ordinary", **SMALL) as llm:

        def gains_from_drafts(completions):
            assert [c.output_ids for c in completions] == expected
            passes = sum(c.spec_verify_ct for c in completions)
            return passes < 0.8 * sum(len(ids) - 1 for ids in expected)

        eventually(lambda: gains_from_drafts(llm.generate(prompts, GREEDY)))  # Drafts can be late on a busy machine.
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            eventually(lambda: gains_from_drafts(list(threads.map(lambda ids: llm.generate(ids, GREEDY)[0], prompts))))

        (chatted,) = llm.chat([{"role": "user", "content": "Hi"}], GREEDY)
        assert chatted.text == llm.generate("[user]Hi<eos>[assistant]", GREEDY)[0].text
        (renamed,) = llm.chat([{"role": "user", "content": "Hi"}], GREEDY, chat_template_kwargs={"eos_token": "."})
        assert renamed.text == llm.generate("[user]Hi.[assistant]", GREEDY)[0].text
        (scored,) = llm.generate(prompts[0], dataclasses.replace(GREEDY, logprobs=1))
        assert [logprob.top[0][0] for logprob in scored.logprobs] == expected[0]
        assert chatted.logprobs is None
        with pytest.raises(SpectreError, match="300 tokens"):
            llm.generate(["fine", "a" * 300])
        assert llm.generate([]) == []
        drafter = llm._deployment.drafter_process.pid
    with pytest.raises(ProcessLookupError):
        os.kill(drafter, 0)
    with pytest.raises(SpectreError, match="shut down"):
        llm.generate("a")


def test_misspelt_option_is_named(target_model):
    with pytest.raises(SpectreError, match="unknown option contxt_length"):
        LLM(target_model, contxt_length=5)
