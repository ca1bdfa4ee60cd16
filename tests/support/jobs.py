"""Requests that between them use every sampling option."""

import dataclasses

from spectre_jax import SamplingParams
from tests.support.checkpoints import EOS
from tests.support.engines import prompt

GREEDY = SamplingParams(temperature=0, max_new_tokens=30, ignore_eos=True)
SCHEMA = {"type": "array", "items": {"type": "string"}, "minItems": 2}
MIXED = [
    (prompt(length), dataclasses.replace(GREEDY, **options))
    for length, options in [
        (15, dict(temperature=1.0, seed=1)),
        (16, dict(temperature=0.6, top_k=20, top_p=0.95, seed=2**63 + 5)),
        (17, dict(temperature=1.2, min_p=0.05, seed=-3)),
        (1, {}),
        (50, dict(temperature=0.7, seed=4, frequency_penalty=0.5, presence_penalty=0.3, logit_bias={7: 4.0})),
        (31, dict(repetition_penalty=1.5, ignore_eos=False, min_new_tokens=10, logit_bias={EOS: 100})),
        (9, dict(temperature=1.0, seed=5, ignore_eos=False, json_schema=SCHEMA, logprobs=2)),
    ]
]
# Prompt logprobs: over several chunks, from within one, with no output, and beside penalties and a grammar.
SCORED = [
    (prompt(length, "scored"), dataclasses.replace(GREEDY, **dict(max_new_tokens=12) | options))
    for length, options in [
        (3, dict(logprob_start_len=0, max_new_tokens=24, token_ids_logprob=[263, 0, 131, 132])),
        (41, dict(logprob_start_len=0, logprobs=20, max_new_tokens=0)),
        (37, dict(logprob_start_len=18, logprobs=1, token_ids_logprob=range(100, 228), repetition_penalty=1.5)),
        (6, dict(logprob_start_len=4, ignore_eos=False, json_schema=SCHEMA, logprobs=2)),
        (20, dict(token_ids_logprob=[9])),
        (5, dict(logprob_start_len=4, max_new_tokens=0)),
        (1, dict(logprob_start_len=7, max_new_tokens=1)),
    ]
]
