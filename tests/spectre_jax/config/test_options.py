import dataclasses
import decimal
import pickle
from pathlib import Path

import numpy as np
import pytest

from spectre_jax import SamplingParams, SpectreError
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.params import GENERATION_CONFIG_OPTIONS
from spectre_jax.server.options import HttpOptions


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("top_k", 1.5),
        ("top_p", 1.1),
        ("min_p", -0.1),
        ("seed", 2**64),
        ("max_new_tokens", -1),
        ("max_new_tokens", True),
        ("min_new_tokens", 129),
        ("stop", ""),
        ("stop", [3]),
        ("stop_token_ids", 3),
        ("ignore_eos", "no"),
        ("repetition_penalty", 0),
        ("logit_bias", {1: float("inf")}),
        ("logprobs", 21),
        ("json_schema", "{"),
        ("json_schema", "[]"),
        ("logit_bias", [1]),
        ("token_ids_logprob", [-1]),
        ("token_ids_logprob", range(129)),
        ("cache_salt", "a" * 1025),
    ],
)
def test_bad_sampling_option_is_named(name, value):
    with pytest.raises(SpectreError, match=name):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(mode="fast"), "mode must be one of"),
        (dict(mode="parallel"), "needs a drafter"),
        (dict(draft_model="a", drafter="b:1", draft_placement="process"), "beside --drafter"),
        (dict(draft_model="a", draft_placement="shared", mode="parallel"), "--mode parallel is for a drafter process"),
        (dict(speculative_draft_model_path="a", draft_tp_size=2), "--draft-tp is for a drafter process"),
        (dict(speculative_draft_model_path="a", draft_model="b"), "different models"),
        (dict(speculative_algorithm="DFLASH"), "needs --speculative-draft-model-path"),
        (dict(draft_placement="shared"), "goes with draft_model"),
        (
            dict(speculative_num_steps=3, speculative_num_draft_tokens=8, speculative_eagle_topk=1),
            "speculative_num_draft_tokens 4",
        ),
        (dict(speculative_num_draft_tokens=129), "between 2 and 128"),
        (dict(speculative_num_draft_tokens=33, speculative_eagle_topk=1), "chains, so .* is at most 32, not 33"),
        (dict(speculative_num_steps=32), "between 1 and 31"),
        (dict(speculative_branches=16), "speculative_branches"),
        (dict(speculative_algorithm="MEDUSA"), "speculative_algorithm"),
        (dict(speculative_algorithm="EAGLE", speculative_draft_model_path="h"), "use EAGLE3"),
        (dict(speculative_algorithm="NEXTN", mode="parallel"), "needs a drafter"),
        (dict(speculative_algorithm="SPECTRE"), "needs a drafter"),
        (dict(speculative_algorithm="NGRAM", drafter="a:1"), "takes no drafter"),
        (dict(max_running_requests=0), "max_running_requests"),
        (dict(drafter=["a:1", "b"]), "HOST:PORT"),
        (dict(drafter=["a:1", "a:1"]), "given twice"),
        (dict(drafter_tls_ca="ca.pem"), "goes with drafter"),
        (dict(draft_tls_cert="cert.pem"), "go together"),
        (dict(draft_token="two words"), "without spaces"),
        (dict(draft_prompt_share=10), "draft_prompt_share"),
        (dict(draft_priority_steps=0), "draft_priority_steps"),
        (dict(draft_tp_size=2), "goes with draft_model"),
        (dict(drafter=5), "or a list of those"),
        (dict(tp_size=2, nnodes=2), "need dist_init_addr"),
        (dict(nnodes=2), "must divide it"),
        (dict(lookup_across_prompts=True, disable_radix_cache=True), "forbids"),
    ],
)
def test_bad_engine_option_is_explained(options, message):
    with pytest.raises(SpectreError, match=message):
        EngineOptions(**options)


def test_token_stays_out_of_what_is_shown():
    options = EngineOptions(draft_token="hunter2")
    assert "hunter2" not in f"{options} {options.public()}"


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        (SamplingParams, dict(top_k=-2), "top_k must be between -1 and 2147483647, not -2"),
        (SamplingParams, dict(top_p=np.float32("nan")), "top_p must be between 0 and 1, not nan"),
        (SamplingParams, dict(n=0), "n must be at least 1, not 0"),
        (SamplingParams, dict(n=True), "n must be an integer, not True"),
        (SamplingParams, dict(seed="1"), "seed must be an integer, not '1'"),
        (SamplingParams, dict(top_k=2.0), "top_k must be an integer, not 2.0"),
        (SamplingParams, dict(top_p=True), "top_p must be a number, not True"),
        (SamplingParams, dict(top_p=None), "top_p must be a number, not None"),
        (SamplingParams, dict(top_p=decimal.Decimal(1)), "top_p must be a number, not Decimal('1')"),
        (SamplingParams, dict(regex=b"private"), "regex must be a string, not bytes"),
        (SamplingParams, dict(regex="a", ebnf="b"), "give either regex or ebnf"),
        (SamplingParams, dict(logprobs_mode="\ud800"), "logprobs_mode must be one of raw, scaled, not '\\ud800'"),
        (EngineOptions, dict(open_draft_port="false"), "open_draft_port must be true or false, not 'false'"),
        (
            EngineOptions,
            dict(dist_token="a b"),
            "dist_token must be 1 to 1024 printable ASCII characters, without spaces",
        ),
        (HttpOptions, dict(max_choices=0), "max_choices must be at least 1, not 0"),
        (HttpOptions, dict(client_timeout=0), "client_timeout must be a positive number of seconds, not 0"),
    ],
)
def test_message_names_the_option_and_what_it_takes(options, given, message):
    with pytest.raises(SpectreError) as caught:
        options(**given)
    assert str(caught.value) == message


def test_numpys_numbers_and_path_objects_are_taken():
    params = SamplingParams(seed=np.uint64(2**64 - 1), top_p=np.float32(0.5), stop_token_ids=[np.int32(3)], min_p=1)
    assert params == SamplingParams(seed=2**64 - 1, top_p=0.5, stop_token_ids=(3,), min_p=1.0)
    options = EngineOptions(speculative_draft_model_path=Path("head"), drafter="a:1", drafter_tls_ca=Path("ca.pem"))
    assert (options.draft_model, options.drafter_tls_ca) == ("head", Path("ca.pem"))


@pytest.mark.parametrize("options", [SamplingParams(stop="a"), EngineOptions(drafter="a:1"), HttpOptions(api_key="k")])
def test_options_survive_copying_and_pickling(options):
    copies = (
        dataclasses.replace(options),
        type(options)(**dataclasses.asdict(options)),
        pickle.loads(pickle.dumps(options)),
    )
    assert copies == (options,) * 3


def test_generation_config_may_set_only_the_options_that_are_declared_so():
    assert GENERATION_CONFIG_OPTIONS == ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def test_drafter_process_inherits_kernels_and_batch_sizes_but_not_the_targets_model_or_secrets():
    shared = dict(dtype="bfloat16", kv_cache_dtype="fp8_e4m3", attention_backend="xla", moe_runner_backend="xla")
    shared |= dict(fp8_activations=True, cuda_graph_collectives=True, watchdog_timeout=9.0)
    shared |= dict(max_running_requests=3, chunked_prefill_size=5, page_size=32)
    own = dict(tp_size=4, draft_tp_size=2, draft_model="m", quantization="int8", context_length=9, draft_token="t")
    assert EngineOptions(**shared, **own).for_drafter() == EngineOptions(**shared, tp_size=2)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, dict(enabled=False, drafters=(), verifies_chains=False, draft_tokens=None)),
        (dict(speculative_algorithm="NGRAM"), dict(enabled=True, algorithm="NGRAM", draft_model=None)),
        (dict(drafter="a:1", mode="plain"), dict(enabled=False, drafters=("a:1",))),
        (dict(speculative_algorithm="EAGLE"), dict(enabled=True, algorithm="NEXTN", runs_own_head=True)),
        (dict(speculative_algorithm="NEXTN", mode="plain"), dict(enabled=False, runs_own_head=False)),
        (dict(draft_model="m"), dict(enabled=True, shares_devices=False, process_flag=None)),
        (dict(draft_model="m", mode="parallel"), dict(process_flag="--mode parallel")),
        (dict(draft_model="m", mode="parallel", drafter="a:1"), dict(shares_devices=True, process_flag=None)),
        (dict(speculative_draft_model_path="m"), dict(draft_model="m", shares_devices=True)),
        (dict(speculative_num_steps=3), dict(verifies_chains=True, draft_tokens=4)),
        (dict(speculative_num_steps=3, speculative_eagle_topk=2), dict(verifies_chains=False, draft_tokens=None)),
        (dict(speculative_num_steps=3, speculative_num_draft_tokens=8), dict(verifies_chains=False, draft_tokens=8)),
        (dict(speculative_branches=0), dict(verifies_chains=True, draft_tokens=None)),
    ],
)
def test_flags_that_imply_one_another_are_resolved(given, expected):
    assert dataclasses.asdict(EngineOptions(**given).speculation).items() >= expected.items()


def test_triton_is_sglangs_name_for_the_kernels_that_we_choose():
    assert EngineOptions(attention_backend="triton", moe_runner_backend="triton") == EngineOptions()
