"""The HTTP server on a thread of this process, and a gate for a real engine's steps."""

import contextlib
import json
import socket
import threading
from unittest import mock

import anthropic
import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from spectre_jax.server.app import create_app
from spectre_jax.server.options import HttpOptions
from spectre_jax.server.service import Service
from spectre_jax.transport.ports import listen


class Client:
    """Clients of one server, and its `service`."""

    def __init__(self, url):
        local = dict(trust_env=False, verify=False)  # There is no TLS, and loading certificates is slow.
        options = dict(api_key="none", max_retries=0, timeout=60)
        self.http = httpx.Client(base_url=url, timeout=60, **local)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(**local), **options)
        self.anthropic = anthropic.Anthropic(base_url=url, http_client=anthropic.DefaultHttpxClient(**local), **options)

    def restart(self, served, peer=None, **options):
        """Puts a new service behind the port. It takes each request to be from the address `peer`, if there is one."""
        self.service = Service(HttpOptions(**options), served)
        self.openai.api_key = self.anthropic.api_key = options.get("api_key", "none")
        self._app = create_app(self.service)
        self._peer = {"client": (peer, 1)} if peer else {}

    async def app(self, scope, receive, send):
        await self._app(scope | self._peer, receive, send)

    @contextlib.contextmanager
    def upload(self, body, sent=None, path="/generate"):
        """Yields a connection that has sent the first `sent` bytes of its body, and reads nothing by itself."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(data)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.http.base_url.port), timeout=60) as connection:
            connection.sendall(head.encode() + data[:sent])
            yield connection

    def load(self):
        return sum(call.load for call in self.service.calls.copy())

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
def serving(served, peer=None, **options):
    listener = listen("127.0.0.1", 0)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each answer's body waits 40 ms for an ACK.
    client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}")
    client.restart(served, peer, **options)
    # Configuring the logs anew would close absl's handler, and with it the stream that pytest is capturing.
    quiet = dict(log_config=None, log_level="warning")
    # An idle connection stays open, since a client could reuse one just as the server closed it.
    config = uvicorn.Config(
        client.app, interface="asgi3", timeout_keep_alive=3600, timeout_graceful_shutdown=5, **quiet
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        with client.http, client.openai, client.anthropic:
            yield client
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
    def __init__(self, dispatch):
        self.steps = 0  # that have reached the gate
        self._dispatch = dispatch
        self._tickets = threading.Semaphore(0)

    def dispatch(self, batch):
        self.steps += 1
        assert self._tickets.acquire(timeout=60)
        return self._dispatch(batch)

    def allow(self, steps=10_000):
        self._tickets.release(steps)


@contextlib.contextmanager
def gated(served):
    """Holds each step of a real engine until the gate allows it."""
    engine = served.loop.engine
    gate = Gate(engine.runner.dispatch)
    with (
        mock.patch.object(engine.runner, "dispatch", gate.dispatch),
        mock.patch.object(engine, "_can_run_ahead", return_value=False),  # Or a step's tokens wait for the next.
    ):
        try:
            yield gate
        finally:
            gate.allow()
