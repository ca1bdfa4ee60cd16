"""Who may steer the server, and what its log says."""

import logging
from collections import Counter

import pytest
from starlette.datastructures import Headers

from spectre_jax.server.http.access import check_access
from spectre_jax.server.http.errors import HttpError
from spectre_jax.server.http.metrics import Totals, describe
from spectre_jax.server.options import HttpOptions
from tests.support.engines import eventually, prompt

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
def test_web_page_cannot_drive_the_control_routes(client, engine, headers):
    body = '{"output_dir": "made"}'
    assert {client.http.post(path, content=body, headers=headers).status_code for path in CONTROL_ROUTES} == {403}
    assert client.http.get("/flush_cache", headers=headers).status_code == 403
    assert not engine.commands
    assert client.http.get("/v1/models", headers=headers).status_code == (403 if "Origin" in headers else 200)


def test_control_routes_need_the_key_which_a_page_may_then_bear(client, engine):
    client.restart(engine, api_key="sesame")
    assert {client.http.post(path, json={}).status_code for path in CONTROL_ROUTES} == {401}
    headers = {"Origin": "http://dashboard.invalid", "Authorization": "Bearer sesame"}
    assert client.http.post("/abort_request", json={"rid": "a"}, headers=headers).status_code == 200


def statuses(client, headers=None):
    """For each control route and `abort_all`. The bodies are wrong, so one that is let in gets a 400."""
    answers = {path: client.http.post(path, content="[]", headers=headers) for path in CONTROL_ROUTES}
    answers["abort_all"] = client.http.post("/abort_request", json={"abort_all": True}, headers=headers)
    return {name: answer.status_code for name, answer in answers.items()}


ADMIN = dict.fromkeys(CONTROL_ROUTES, 400) | {"/flush_cache": 200, "abort_all": 200}
USER = dict.fromkeys(ADMIN, 403) | {"/flush_cache": 200, "/abort_request": 400}


@pytest.mark.parametrize("peer", [None, "192.0.2.7"])
def test_admin_key_is_the_only_key_for_the_control_routes(client, engine, peer):
    user, admin = {"Authorization": "Bearer user"}, {"Authorization": "Bearer sesame"}
    client.restart(engine, peer, api_key="user", admin_api_key="sesame")
    assert (set(statuses(client).values()), set(statuses(client, user).values())) == ({401}, {403})
    assert statuses(client, admin) == ADMIN
    for headers in (user, admin):
        shown = client.http.get("/server_info", headers=headers)
        assert (shown.status_code, "sesame" in shown.text) == (200, False)


def test_admin_key_alone_leaves_the_other_routes_open(client, engine):
    client.restart(engine, admin_api_key="sesame")
    assert set(statuses(client).values()) == {401}
    assert client.http.get("/v1/models").status_code == 200


@pytest.mark.parametrize(
    ("peer", "headers", "expected"),
    [
        (None, {}, ADMIN),
        ("::ffff:127.0.0.1", {}, ADMIN),
        ("192.0.2.7", {}, USER),
        ("192.0.2.7", {"X-Forwarded-For": "127.0.0.1", "Host": "localhost"}, USER),
        (None, {"X-Forwarded-For": "127.0.0.1"}, USER),
        (None, {"Forwarded": "for=192.0.2.7"}, USER),
        (None, {"X-Real-IP": "192.0.2.7"}, USER),
    ],
)
def test_without_an_admin_key_only_loopback_administers(client, engine, peer, headers, expected):
    client.restart(engine, peer, api_key="user")
    assert statuses(client, headers | {"x-api-key": "user"}) == expected


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "page.invalid:30000"},
        {"Host": "page.invalid", "Origin": "http://page.invalid"},
        {"Host": "page.invalid", "Accept-Language": "", "User-Agent": "curl", "X-Forwarded-For": "192.0.2.7"},
        {"Host": "127.0.0.1.page.invalid"},
        {"Origin": "http://192.0.2.7"},
    ],
)
def test_rebound_or_foreign_page_is_refused_on_every_route(client, headers):
    for path in ("/generate", "/v1/chat/completions", "/v1/messages", "/tokenize", "/abort_request"):
        assert client.http.post(path, json={}, headers=headers).status_code == 403
    for path in ("/health", "/metrics", "/v1/models", "/server_info", "/v1/responses/a"):
        assert client.http.get(path, headers=headers).status_code == 403


BROWSER = {"user-agent": CHROME, "accept-language": "en"}
NODE = {"accept-language": "*", "sec-fetch-mode": "cors"}


@pytest.mark.parametrize(
    ("address", "headers", "options"),
    [
        ("10.0.0.5", {"host": "replica-1.example.com:30000"}, {}),
        ("10.0.0.5", {"host": "spectre.default.svc.cluster.local", **NODE}, {}),
        ("10.0.0.5", {"host": "10.0.0.5:30000", **BROWSER}, {}),
        ("127.0.0.1", {"host": "llm.example.com", "x-forwarded-for": "192.0.2.7"}, {}),
        ("127.0.0.1", {"host": "host.docker.internal:30000"}, {}),
        ("::1", {"host": "[::1]:30000", "origin": "http://localhost:3000"}, {}),
        ("127.0.0.1", {"host": "LLM.example.com", **BROWSER}, {"allowed_hosts": ["llm.example.com"]}),
        ("127.0.0.1", {"origin": "https://ui.example.com"}, {"allowed_hosts": ["ui.example.com"]}),
        ("127.0.0.1", {"host": "llm.example.com"}, {"api_key": "sesame"}),
    ],
)
def test_routers_proxies_and_probes_get_through_where_a_rebound_page_does_not(address, headers, options):
    def check(headers):
        scope = {"path": "/health", "server": (address, 30000), "headers": Headers(headers).raw}
        check_access(scope, HttpOptions(**options))

    check(headers)
    with pytest.raises(HttpError, match=r"not known as page\.invalid"):
        check({"host": "page.invalid", **BROWSER})


def test_only_metrics_answer_during_start_up_and_polls_are_not_errors(client):
    client.restart(None)
    assert {client.http.get(path).status_code for path in ("/health", "/v1/models", "/get_load", "/server_info")} == {
        503
    }
    assert client.metric("http_errors_total") == 0
    assert client.http.post("/generate", json={"text": "a"}).status_code == 503
    assert client.metric("http_errors_total") == 1
    assert "still loading" in client.http.post("/stop_profile").text


def test_access_log_has_a_line_for_each_request_but_the_polls(client, engine, caplog):
    caplog.set_level(logging.INFO, "spectre_jax.server")
    client.generate(text="unlogged")
    client.restart(engine, access_log=True)
    client.http.get("/health")
    client.generate(text="private")
    client.http.get("/a%0Ab?key=private")
    eventually(lambda: len(caplog.messages) >= 2)  # A line comes just after its answer.
    lines = [line.rsplit(maxsplit=2)[0] for line in caplog.messages]
    assert lines == ["127.0.0.1 POST /generate 200", "127.0.0.1 GET /a%0Ab 404"]


def test_load_and_the_line_of_statistics_show_what_runs_and_waits(real, gate):
    before = Totals.of(real.service.metrics, real.service.status_now())
    prompts = [prompt(4, seed) for seed in range(6)]
    gate.allow(2)
    stream = real.complete(prompts, max_tokens=8, stream=True, extra_body={"ignore_eos": True})
    eventually(lambda: gate.steps == 3 and real.service.metrics.generated_tokens == before.tokens + 8)
    (load,) = real.http.get("/get_load").json()
    assert load.items() >= {"num_reqs": 6, "num_waiting_reqs": 2, "num_tokens": 4 * 16 + 2 * 4}.items()

    status = real.service.status_now()
    now = Totals.of(real.service.metrics, status)._replace(time=before.time + 2)
    status |= {"kv_tokens": 640, "drafters": [{"address": "a:1", "connected": True, "breaker": "open"}]}
    expected = (
        "running 4, queued 2, KV 10%, 4.0 tokens/s, accepted length 1.00, mode plain, drafter a:1 up, breaker open"
    )
    assert describe(status, before, now) == expected
    gate.allow()
    list(stream)


@pytest.mark.parametrize(
    ("rounds", "shown"),
    [({"parallel": 10}, "parallel"), ({"parallel": 9, "plain": 1}, "parallel 90% + plain 10%"), ({}, "-")],
)
def test_line_of_statistics_names_the_modes_of_its_own_rounds(client, rounds, shown):
    before = Totals(0, 0, 0, 0, 0, Counter(plain=500))
    now = Totals(1, 30, 30, 10, 0, before.rounds + Counter(rounds))
    assert describe(client.service.status_now(), before, now).endswith(f"accepted length 3.00, mode {shown}")


def test_line_of_statistics_estimates_the_speed_up_of_its_own_rounds(client):
    before, now = Totals(0, 0, 0, 0, 0, Counter(), 50, 50), Totals(1, 30, 30, 10, 0, Counter(parallel=10), 52, 55)
    status = client.service.status_now() | {"estimated_speed_up": 55 / 52}
    assert describe(status, before, now).endswith("accepted length 3.00, estimated speed-up 2.50x, mode parallel")
    assert "speed-up" not in describe(status, now, now._replace(time=2))
