"""SmolLM2 against `transformers`, in float32."""

import numpy as np
import pytest
import transformers

from spectre_jax import LLM, SamplingParams, SpectreError
from spectre_jax.weights.checkpoint import open_checkpoint
from tests.support import forward
from tests.support.checkpoints import load_reference, reference_greedy, reference_logits

pytestmark = pytest.mark.real_weights

QUESTIONS = ["Tom has 3 boxes of 12 pencils and gives away 7. How many are left?", "Name the capital of Japan (日本)."]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]


def download(size, config):
    try:
        checkpoint = open_checkpoint(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
        checkpoint.tensors()
    except SpectreError as error:
        if config.getoption("--require-hub") or "hub did not give it" not in str(error):
            raise
        pytest.skip(f"the hub is out of reach: {error}")
    return str(checkpoint.folder)


def test_small_model_gives_the_logits_of_transformers(pytestconfig):
    small = download("135M", pytestconfig)
    tokens = transformers.AutoTokenizer.from_pretrained(small).encode(" ".join(QUESTIONS * 4))
    np.testing.assert_allclose(forward.logits(small, tokens), reference_logits(small, tokens), atol=1e-3)


def test_real_pair_gives_the_tokens_of_transformers(pytestconfig, caplog):
    small, large = download("135M", pytestconfig), download("1.7B", pytestconfig)
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(large), load_reference(large)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in CHATS]
    expected = [reference_greedy(reference, ids, 40) for ids in prompts]
    del reference

    sizes = dict(max_running_requests=2, chunked_prefill_size=8, speculative_num_steps=3, context_length=256)
    with caplog.at_level("INFO", "spectre_jax"), LLM(large, draft_model=small, **sizes) as llm:
        assert "float32 from bfloat16 weights" in caplog.text
        completions = llm.chat(CHATS, SamplingParams(temperature=0, max_new_tokens=40))
    assert [c.output_ids for c in completions] == expected
    assert [c.text for c in completions] == [tokenizer.decode(ids, skip_special_tokens=True) for ids in expected]
    assert completions[0].spec_verify_ct < len(expected[0]) - 1
