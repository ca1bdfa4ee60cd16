"""The HTTP server on a thread of this process, and engines whose pace or words a test controls."""

import contextlib
import dataclasses
import json
import threading

import anthropic
import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from spectre_jax.core.request import EngineOutput
from spectre_jax.server.app import create_app
from spectre_jax.server.options import HttpOptions
from spectre_jax.server.service import Service
from spectre_jax.transport.ports import listen


@dataclasses.dataclass
class Client:
    service: Service
    http: httpx.Client
    openai: openai.OpenAI
    anthropic: anthropic.Anthropic

    def generate(self, **body):
        response = self.http.post("/generate", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, messages="Hi", **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def complete(self, prompt="Hi", **options):
        return self.openai.completions.create(model="any", prompt=prompt, **options)

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        named = (sample for sample in self.samples() if sample.name == f"spectre_{name}")
        return sum(sample.value for sample in named if sample.labels.items() >= labels.items())


@contextlib.contextmanager
def serving(deployment, peer=None, **options):
    """The server takes each request to be from the address `peer`, if there is one."""
    service, listener = Service(HttpOptions(**options), deployment), listen("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    app = create_app(service)

    async def from_peer(scope, receive, send):
        await app(scope | {"client": (peer, 1)} if peer else scope, receive, send)

    # Configuring the logs anew would close absl's handler, and with it the stream that pytest is capturing.
    config = uvicorn.Config(from_peer, log_config=None, log_level="warning", timeout_graceful_shutdown=5)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    transport = openai.DefaultHttpxClient(trust_env=False)
    other = anthropic.DefaultHttpxClient(trust_env=False)
    key = options.get("api_key", "none")
    try:
        with (
            httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
            openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=60, http_client=transport) as api,
            anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=60, http_client=other) as messages,
        ):
            yield Client(service, http, api, messages)
    finally:
        server.should_exit = True
        thread.join()


def events(text):
    """The JSON events of a stream, which must hold nothing else but the closing [DONE]."""
    *lines, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(line.startswith("data: {") and "\n" not in line for line in lines)
    return [json.loads(line.removeprefix("data: ")) for line in lines]


class Gate:
    """Holds each step of a real engine until it is let through."""

    def __init__(self, deployment, monkeypatch):
        self.steps = 0  # that have reached the gate
        self._tickets = threading.Semaphore(0)
        engine = deployment.loop.engine
        dispatch = engine.runner.dispatch

        def held(batch):
            self.steps += 1
            assert self._tickets.acquire(timeout=60)
            return dispatch(batch)

        monkeypatch.setattr(engine.runner, "dispatch", held)
        monkeypatch.setattr(engine, "_can_run_ahead", lambda _: False)  # Or a step's tokens would wait for the next.

    def allow(self, steps=10_000):
        self._tickets.release(steps)


def script(deployment, monkeypatch, *pieces, finish="stop"):
    """Has the engine say these pieces of text or tokens, an output each. Returns the requests that it will get."""
    taken = []

    def submit(requests):
        taken.extend(requests)
        send = deployment.loop.send_outputs
        for request in requests:
            for piece in pieces:
                tokens = deployment.tokenizer.encode(piece) if isinstance(piece, str) else piece
                send([EngineOutput(request.id, tokens)])
            send([EngineOutput(request.id, [*deployment.checkpoint.eos_ids] if finish == "stop" else [], finish)])

    monkeypatch.setattr(deployment.loop, "submit", submit)
    return taken
