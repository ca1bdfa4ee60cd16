"""`cache_salt`, on every route and in Python."""

import pytest

from spectre_jax import SamplingParams
from spectre_jax.core.errors import InputError
from tests.support.engines import complete, prompt

TEXT = "Where does the time go, and why does it go there so fast?"
BODIES = {
    "/generate": {"text": TEXT, "sampling_params": {"max_new_tokens": 3, "temperature": 0}},
    "/v1/completions": {"prompt": TEXT, "max_tokens": 3, "temperature": 0},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 3, "temperature": 0},
}


def cached_tokens(answer):
    return (answer.get("meta_info") or answer["usage"]["prompt_tokens_details"])["cached_tokens"]


@pytest.mark.parametrize("route", BODIES)
def test_prefixes_are_shared_only_under_one_salt(real, route):
    real.http.post(route, json=BODIES[route])
    salts = [f"{route} a", f"{route} b", f"{route} a", ""]
    answers = [real.http.post(route, json=BODIES[route] | {"cache_salt": salt}).json() for salt in salts]
    assert [cached_tokens(answer) > 0 for answer in answers] == [False, False, True, True]
    outputs = [answer.get("output_ids") or answer["choices"] for answer in answers]
    assert outputs == [outputs[0]] * len(salts)


def test_each_prompt_of_a_list_may_have_its_own_salt(real):
    body = {"sampling_params": {"max_new_tokens": 1}}
    real.generate(input_ids=prompt(40), cache_salt="listed a", **body)
    answers = real.generate(input_ids=[prompt(40)] * 2, cache_salt=["listed b", "listed a"], **body)
    assert [cached_tokens(answer) for answer in answers] == [0, 32]


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(("salt", "message"), [(5, "cache_salt"), ("x" * 1025, "limit is 1024")], ids=["5", "long"])
def test_bad_salt_is_refused(client, route, salt, message):
    response = client.http.post(route, json=BODIES[route] | {"cache_salt": salt})
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_python_takes_any_string_and_nothing_else(real_engine):
    jobs = [(prompt(40), SamplingParams(max_new_tokens=1, cache_salt=salt)) for salt in ("\ud800", "\ud801", "\ud800")]
    assert [complete(real_engine, [job])[0].cached_tokens for job in jobs] == [0, 0, 32]
    with pytest.raises(InputError, match="cache_salt must be a string, not bytes"):
        SamplingParams(cache_salt=b"a")
