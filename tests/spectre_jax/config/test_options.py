import pytest

from spectre_jax import SamplingParams, SpectreError
from spectre_jax.config.options import EngineOptions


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
        (dict(speculative_num_draft_tokens=33), "between 2 and 32"),
        (dict(speculative_branches=16), "speculative_branches"),
        (dict(speculative_algorithm="EAGLE"), "speculative_algorithm"),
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
    ],
)
def test_bad_engine_option_is_explained(options, message):
    with pytest.raises(SpectreError, match=message):
        EngineOptions(**options)


def test_token_stays_out_of_what_is_shown():
    options = EngineOptions(draft_token="hunter2")
    assert "hunter2" not in f"{options} {options.public()}"
