"""What one client has running or stored is out of another's reach, through every route."""

import concurrent.futures
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import EOS

SECRET = "the owner's secret"
ROUTES = ("/generate", "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
READS = ("/metrics", "/server_info", "/model_info", "/round_history", "/get_load", "/v1/models")
RIDS = st.sampled_from(["req-1", "req-1_0", "1", "resp_1"])
SALTS = st.sampled_from([("", ""), ("a", ""), ("", "b"), ("a", "b"), ("a", "A")])  # the owner's, and the other's


def body(route, text, **fields):
    prompt = {"/generate": {"text": text}, "/v1/completions": {"prompt": text}, "/v1/responses": {"input": text}}
    return prompt.get(route, {"messages": [{"role": "user", "content": text}]}) | fields


@pytest.fixture
def held(engine):
    """The engine repeats each prompt. It leaves running those that say "wait", which this holds."""

    def respond(request):
        engine.send(request, [token for token in request.prompt if token != EOS][:40])
        if "wait" not in engine.tokenizer.decode(request.prompt):
            engine.send(request, [EOS], finish_reason="stop")

    engine.respond = respond
    return engine.running


@pytest.fixture
def remote(client, engine):
    client.restart(engine, peer="192.0.2.7")
    return client.http


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(salts=SALTS, rid=RIDS, route=st.sampled_from(ROUTES), data=st.data())
def test_other_client_cannot_read_overwrite_or_abort(engine, remote, held, salts, rid, route, data):
    own, other = ({"cache_salt": salt} for salt in salts)
    stored = remote.post("/v1/responses", json=body("/v1/responses", SECRET, rid=rid, **own)).json()
    # An id that has leaked is still of no use without its salt.
    names = st.just(rid) | RIDS | st.just(stored["id"] if own != other else rid)
    attempts = st.one_of(
        st.builds(lambda path: ("GET", path, {}), st.sampled_from(READS)),
        st.builds(lambda verb, name: (verb, f"/v1/responses/{name}", {}), st.sampled_from(["GET", "DELETE"]), names),
        st.builds(lambda path, name: ("POST", path, body(path, "Hi", rid=name)), st.sampled_from(ROUTES), names),
        st.builds(lambda name: ("POST", "/v1/responses", {"input": "Hi", "previous_response_id": name}), names),
        st.builds(
            lambda name, all_: ("POST", "/abort_request", {"rid": name, "abort_all": all_}), names, st.booleans()
        ),
        st.just(("POST", "/update_weights_from_disk", {"model_path": "absent", "abort_all_requests": True})),
    )
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        running = threads.submit(remote.post, route, json=body(route, f"{SECRET}: wait", rid=rid, **own))
        engine.wait_until(lambda: held)
        try:
            for verb, path, fields in data.draw(st.lists(attempts, min_size=6, max_size=10)):
                answer = remote.request(verb, path, json=fields | other, params=other)
                assert answer.status_code < 500
                assert "secret" not in answer.text
                assert len(held) == 1
        finally:
            engine.finish()
        assert SECRET in running.result().text
    assert SECRET in json.dumps(stored["output"])
    assert remote.get(f"/v1/responses/{stored['id']}", params=own).json() == stored


@pytest.mark.parametrize("route", ROUTES)
def test_remote_client_aborts_its_own_request_by_the_servers_id_or_by_rid_and_salt(remote, held, route):
    for fields in ({}, {"rid": "mine", "cache_salt": "a"}):
        with remote.stream("POST", route, json=body(route, "wait", stream=True, **fields)) as stream:
            lines = stream.iter_lines()
            first = json.loads(next(line for line in lines if line.startswith("data: "))[6:])
            given_id = (first.get("meta_info") or first.get("response") or first.get("message") or first)["id"]
            assert remote.post("/abort_request", json=fields or {"rid": given_id}).status_code == 200
            assert not held
            list(lines)


def test_conversation_goes_on_within_its_salt(remote, held):
    first = remote.post("/v1/responses", json={"input": SECRET, "cache_salt": "a"}).json()
    second = {"input": "So?", "previous_response_id": first["id"], "cache_salt": "a"}
    assert SECRET in remote.post("/v1/responses", json=second).text
    statuses = [remote.delete(f"/v1/responses/{first['id']}?cache_salt=a").status_code for _ in range(2)]
    assert statuses == [200, 404]
