"""A real server refuses what is past each limit in docs/http.md, at little cost."""

import json
import re
from pathlib import Path

import httpx
import pytest

from tests.support.chat_model import write_chat_model
from tests.support.processes import serve
from tests.support.schemas import chain

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="reads /proc")]

MOST_CPU_SECONDS = 4  # which a busy machine doesn't add to, as it does to the clock's
MOST_BYTES = 300 * 2**20
HELLO = {"role": "user", "content": ""}


def sampling(**options):
    return "/generate", {"text": "a", "sampling_params": options}


def nested(levels):
    return json.loads('{"items":' * levels + "{}" + "}" * levels)


PAST_LIMITS = {
    "larger than the limit of 4194304 bytes": ("/generate", {"text": "a" * 2**22}),
    "maximum context length": ("/generate", {"text": "a b " * 10**6}),
    r"\(1000000 tokens\)": ("/v1/completions", {"prompt": [1] * 10**6}),
    "prompt is too long": ("/v1/messages", {"messages": [HELLO | {"content": "a" * 4 * 10**6}]}),
    "1000000000000 choices": sampling(n=10**12),
    "500000 choices": ("/v1/completions", {"prompt": ["a"] * 500_000}),
    "100000 messages": ("/v1/chat/completions", {"messages": [HELLO] * 100_000}),
    "100001 messages": ("/v1/messages/count_tokens", {"messages": [HELLO] * 100_001}),
    "100002 messages": ("/v1/responses", {"input": [HELLO] * 100_002}),
    "100003 messages": ("/v1/messages", {"messages": [HELLO | {"content": [{"type": "tool_result"}] * 100_003}]}),
    "schema is nested": ("/v1/responses", {"input": "a", "tools": [{"type": "web_search", "parameters": nested(400)}]}),
    "4000000 characters, and the limit": ("/tokenize", {"prompt": "a" * 4 * 10**6}),
    r"json_schema has \d+ bytes": sampling(json_schema={"enum": list(range(400_000))}),
    r"ebnf has \d+ bytes": sampling(ebnf="root ::= " + '"a" ' * 500_000),
    r"levels deep through \$ref": sampling(json_schema=chain(1400, lambda s: {"items": s}, table="d", ref="#/d/{}")),
    "nested more than 128": sampling(json_schema=nested(400)),
    "of over 2048 characters": sampling(json_schema={"$id": "a" * 60_000}),
    "pattern of 60000 characters": sampling(json_schema={"pattern": "a?" * 30_000}),
    "regex has 60000 characters": sampling(regex="a?" * 30_000),
    "stop: .* at most 32": sampling(stop=["a"] * 500_000),
    "stop.0: .* at most 256": sampling(stop="a" * 4 * 10**6),
    "cache_salt has": ("/generate", {"text": "a", "cache_salt": "a" * 4 * 10**6}),
    "logit_bias: .* at most 1024": sampling(logit_bias=dict.fromkeys(range(300_000), 1)),
    "stop_token_ids: .* at most 1024": sampling(stop_token_ids=[1] * 10**6),
    "at most 128 token ids": ("/generate", {"text": "a", "return_logprob": True, "token_ids_logprob": [1] * 10**6}),
    "top_logprobs_num": ("/generate", {"text": "a", "return_logprob": True, "top_logprobs_num": 10**9}),
}


@pytest.fixture(scope="module")
def server(target_model, tmp_path_factory):
    with serve(
        f"--model={write_chat_model(target_model, tmp_path_factory.mktemp('chat'))}", "--log-interval=0.2"
    ) as up:
        yield up


def family(pid):
    children = [child for task in Path(f"/proc/{pid}/task").iterdir() for child in _read(task / "children").split()]
    return [pid, *(each for child in children for each in family(child))]


def _read(path):
    try:
        return path.read_text()
    except OSError:  # The thread has ended.
        return ""


def usage(server):
    """The CPU seconds and the peak memory of all its processes."""
    seconds = peak = 0
    for pid in family(server.process.pid):
        seconds += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15])) / 100
        peak += int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    return seconds, peak


def test_every_limit_is_refused_within_a_cap_on_time_and_memory(server):
    _, first_peak = usage(server)
    for message, (path, body) in PAST_LIMITS.items():
        before, _ = usage(server)
        response = httpx.post(server.url + path, json=body, timeout=120, trust_env=False)
        after, peak = usage(server)
        assert response.status_code in (400, 413), message
        assert re.search(message, response.json()["error"]["message"])
        assert after - before < MOST_CPU_SECONDS, message
        assert peak - first_peak < MOST_BYTES, message


def test_server_still_answers_and_logs_its_statistics_but_no_error(server):
    assert server.post({"text": "a", "sampling_params": {"regex": "yes"}}).json()["text"] == "yes"
    server.wait_for(r"\d INFO running \d, queued 0, KV \d+%, [\d.]+ tokens/s, accepted length 1.00, mode plain\n")
    assert not re.search("ERROR|Traceback", server.log)
