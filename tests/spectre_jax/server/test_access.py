"""Who may steer the server, and what its log says."""

import logging

import pytest

from spectre_jax.server.statistics import Totals, describe
from tests.support.engines import eventually, prompt
from tests.support.http import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

CONTROL_ROUTES = ("/start_profile", "/stop_profile", "/flush_cache", "/abort_request", "/update_weights_from_disk")
CHROME = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/140.0.0.0 Safari/537.36"


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://page.invalid", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Referer": "http://page.invalid/"},
        {"User-Agent": CHROME, "Accept-Language": "en"},  # an image, with no referrer, at a plain HTTP address
    ],
)
def test_web_page_cannot_drive_the_control_routes(client, tmp_path, headers):
    body = f'{{"output_dir": "{tmp_path}/made"}}'
    assert {client.http.post(path, content=body, headers=headers).status_code for path in CONTROL_ROUTES} == {403}
    assert client.http.get("/flush_cache", headers=headers).status_code == 403
    assert not (tmp_path / "made").exists()
    assert client.http.get("/v1/models", headers=headers).status_code == 200


def test_control_routes_need_the_key_which_a_page_may_then_bear(plain):
    with serving(plain, api_key="sesame") as client:
        assert {client.http.post(path, json={}).status_code for path in CONTROL_ROUTES} == {401}
        headers = {"Origin": "http://dashboard.invalid", "Authorization": "Bearer sesame"}
        assert client.http.post("/abort_request", json={"rid": "a"}, headers=headers).status_code == 200


def test_polls_during_start_up_are_not_errors():
    with serving(None) as loading:
        assert {loading.http.get(path).status_code for path in ("/health", "/v1/models", "/get_load")} == {503}
        assert loading.metric("http_errors_total") == 0
        loading.http.post("/generate", json={"text": "a"})
        assert loading.metric("http_errors_total") == 1


def test_access_log_has_a_line_for_each_request_but_the_polls(plain, client, caplog):
    caplog.set_level(logging.INFO, "spectre_jax.server")
    client.generate(text="unlogged", sampling_params={"max_new_tokens": 1})
    with serving(plain, access_log=True) as logged:
        logged.http.get("/health")
        logged.generate(text="private", sampling_params={"max_new_tokens": 1})
        logged.http.get("/a%0Ab?key=private")
    lines = [line.rsplit(maxsplit=2)[0] for line in caplog.messages]
    assert lines == ["127.0.0.1 POST /generate 200", "127.0.0.1 GET /a%0Ab 404"]


def test_load_and_the_line_of_statistics_show_what_runs_and_waits(client, gate):
    before = Totals.of(client.service.metrics, client.service.status_now())
    prompts = [prompt(4, seed) for seed in range(6)]
    stream = client.complete(prompts, max_tokens=8, stream=True, extra_body={"ignore_eos": True})
    gate.allow(2)
    eventually(lambda: gate.steps == 3 and client.service.metrics.generated_tokens == before.tokens + 8)
    (load,) = client.http.get("/get_load").json()
    assert load.items() >= {"num_reqs": 6, "num_waiting_reqs": 2, "num_tokens": 4 * 16 + 2 * 4}.items()

    status = client.service.status_now()
    now = Totals.of(client.service.metrics, status)._replace(time=before.time + 2)
    status |= {"kv_tokens": 640, "drafters": [{"address": "a:1", "connected": True, "breaker": "open"}]}
    expected = (
        "running 4, queued 2, KV 10%, 4.0 tokens/s, accepted length 1.00, mode plain, drafter a:1 up, breaker open"
    )
    assert describe(status, before, now) == expected
    gate.allow()
    list(stream)
