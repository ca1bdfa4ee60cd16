"""The requests whose tokens are recorded, for the checkpoint of the `target_model` fixture."""

from spectre_jax import LLM, SamplingParams
from tests.released.servers import SMALL

SEEDS = (0, 1, 2**40 + 7)
PROMPT = "The capital of France is"
EOS = 256
_SPACES = (197, 198, 201, 220)  # Tab, line feed, carriage return and space, which the random model favours.
_SCHEMA = dict(
    type="object",
    properties=dict(a=dict(type="integer", minimum=0, maximum=999), b=dict(enum=["yes", "no", "maybe"])),
    required=["a", "b"],
    additionalProperties=False,
)
CASES = {
    "greedy": dict(temperature=0),
    "temperature": dict(temperature=0.7),
    "top-k 1, top-p": dict(top_k=1, top_p=0.9),
    "top-k 5, top-p": dict(top_k=5, top_p=0.9),
    "top-k 20, top-p": dict(temperature=0.6, top_k=20, top_p=0.95),
    "top-k 200": dict(temperature=3, top_k=200),
    "top-p": dict(top_p=0.7),
    "min-p": dict(min_p=0.2),
    "all filters": dict(temperature=1.5, top_k=40, top_p=0.9, min_p=0.1),
    "repetition penalty": dict(repetition_penalty=0.6),
    "presence penalty": dict(presence_penalty=-2),
    "frequency penalty": dict(frequency_penalty=-1.5),
    "logit bias": dict(logit_bias={7: 6, 100: 5}),
    "min tokens": dict(min_new_tokens=6, logit_bias={EOS: 100}),
    "JSON schema": dict(json_schema=_SCHEMA, max_new_tokens=24),
    "JSON schema, to its end": dict(json_schema=_SCHEMA, max_new_tokens=40, logit_bias=dict.fromkeys(_SPACES, -100)),
}
# Every keyword of the released `LLM`, at its default. Its signature doesn't list them.
_DEFAULT_OPTIONS = dict(
    revision=None,
    json_model_override_args=None,
    quantization=None,
    draft_placement="auto",
    drafter=None,
    drafter_tls_ca=None,
    draft_token=None,
    draft_tls_cert=None,
    draft_tls_key=None,
    draft_priority_steps=10,
    draft_load_limit=None,
    draft_prompt_share=1.0,
    draft_prompt_cap=None,
    mode="hybrid",
    speculative_algorithm=None,
    speculative_draft_model_path=None,
    speculative_num_steps=None,
    speculative_num_draft_tokens=None,
    speculative_eagle_topk=None,
    speculative_branches=None,
    tp_size=1,
    draft_tp_size=1,
    ep_size=None,
    cuda_graph_collectives=False,
    nnodes=1,
    node_rank=0,
    dist_init_addr=None,
    dtype="auto",
    kv_cache_dtype="auto",
    attention_backend="auto",
    moe_runner_backend="auto",
    context_length=None,
    max_running_requests=None,
    chunked_prefill_size=None,
    max_total_tokens=None,
    page_size=None,
    mem_fraction_static=None,
)


def load(model, devices):
    return LLM(model, progress=False, **_DEFAULT_OPTIONS | SMALL | dict(tp_size=devices))


def _options(case):
    return dict(max_new_tokens=16) | CASES[case]


def _by_seed(outputs):
    return {f"seed {seed}": ids for seed, ids in zip(SEEDS, outputs, strict=True)}


def tokens_from_llm(llm, case):
    params = [SamplingParams(seed=seed, **_options(case)) for seed in SEEDS]
    return _by_seed(completion.output_ids for completion in llm.generate([PROMPT] * len(SEEDS), params))


def answers_from_server(server, case):
    params = [dict(sampling_seed=seed, **_options(case)) for seed in SEEDS]
    return server.request("POST", "/generate", dict(text=[PROMPT] * len(SEEDS), sampling_params=params)).json()


def tokens_from_server(server, case):
    return _by_seed(answer["output_ids"] for answer in answers_from_server(server, case))


def answers_of_choices(server):
    body = dict(text=PROMPT, sampling_params=dict(sampling_seed=5, n=3, max_new_tokens=16))
    return server.request("POST", "/generate", body).json()


def tokens_of_choices(server):
    answers = answers_of_choices(server)
    return {f"choice {index}": answer["output_ids"] for index, answer in enumerate(answers)}
