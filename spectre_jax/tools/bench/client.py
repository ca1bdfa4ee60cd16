"""A client for any server that speaks SGLang's API or OpenAI's."""

import contextlib
import json
import math
import time
import urllib.parse
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self

import aiohttp

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.tools.bench.datasets import Example
from spectre_jax.tools.bench.results import Sample
from spectre_jax.weights.checkpoint import small_files
from spectre_jax.weights.tokenizer import Tokenizer

_ROUTES = {"generate": "/generate", "completions": "/v1/completions", "chat": "/v1/chat/completions"}
_LONGEST_EVENT = 1 << 24  # bytes; each of /generate's holds the whole answer so far


class ServerError(SpectreError):
    pass


class Client:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        """`timeout` is the number of seconds for which the server may be silent."""
        self.url = _base(url)
        if not 0 < timeout < math.inf:
            raise InputError("timeout must be above 0")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)

    async def __aenter__(self) -> Self:
        # A connection for each request: a server may close an idle one just as we reuse it.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(
            connector=connector, headers=self._headers, timeout=self._timeout, read_bufsize=_LONGEST_EVENT
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(self, route: str, body: Any = None) -> Any:
        """Returns a route's JSON answer. The request is a POST if it has a body."""
        async with self._request(route, body) as response:
            return json.loads(await response.read())

    async def offered(self, route: str) -> dict[str, Any]:
        """Returns the answer of a route that not every server has, or an empty dict."""
        with contextlib.suppress(ServerError):
            if isinstance(answer := await self.call(route), dict):
                return answer
        return {}

    async def flush_cache(self) -> None:
        async with self._request("/flush_cache", {}):
            pass

    async def model_name(self) -> str:
        answer = await self.call("/v1/models")
        with self.explaining("/v1/models"):
            return str(answer["data"][0]["id"])

    async def tokenizer(self, given: str | None) -> Tokenizer:
        """Returns the tokenizer that `given` names, or else the server's."""
        if given:
            return Tokenizer(small_files(given))
        try:
            info = await self.call("/get_model_info")
            with self.explaining("/get_model_info"):
                return Tokenizer(small_files(info.get("tokenizer_path") or info["model_path"]))
        except SpectreError as error:
            raise InputError(f"cannot get the server's tokenizer, which --tokenizer can name: {error}") from error

    async def stream(self, api: str, body: dict[str, Any]) -> Sample:
        """Times one streamed request. A failure is reported in the sample's `error`."""
        sample = Sample(start=time.perf_counter())
        try:
            async with self._request(_ROUTES[api], body) as response:
                finished = False
                async for line in response.content:
                    if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                        if error := (event := json.loads(data)).get("error"):
                            raise ServerError(f"{self.url} failed: {_message(error)}")
                        finished |= (_absorb_sglang if api == "generate" else _absorb_openai)(sample, event)
                if not (finished and sample.tokens):
                    raise ServerError(f"{self.url} ended a stream before its answer was complete")
        except ServerError as error:
            sample.error = str(error)
        return sample

    @contextlib.contextmanager
    def explaining(self, route: str) -> Iterator[None]:
        """Turns a network error, or one from parsing a route's answer, into a `ServerError`."""
        try:
            yield
        except TimeoutError as error:
            raise ServerError(f"{self.url}{route} was silent for {self._timeout.sock_read:g} s") from error
        except aiohttp.ClientError as error:
            raise ServerError(f"no answer from {self.url}{route}: {error}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            if isinstance(error, SpectreError):
                raise
            raise ServerError(f"{self.url}{route} gave an answer of an unknown form: {error!r:.200}") from error

    @contextlib.asynccontextmanager
    async def _request(self, route: str, body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        with self.explaining(route):
            async with self._session.request("GET" if body is None else "POST", self.url + route, json=body) as reply:
                if reply.status != 200:
                    raise ServerError(f"{self.url}{route} answered {reply.status}: {await _complaint(reply)}")
                yield reply


def request_body(
    api: str, model: str, prompt: Example | list[int], new_tokens: int, temperature: float, seed: int
) -> dict[str, Any]:
    """Returns a request for a streamed answer of fixed length. /generate gets token ids, and OpenAI's routes text."""
    sampling = {"temperature": temperature, "ignore_eos": True}
    if not isinstance(prompt, Example):
        sampling |= {"max_new_tokens": new_tokens, "sampling_seed": seed}
        return {"input_ids": prompt, "sampling_params": sampling, "stream": True}
    contents = (message["content"] for message in prompt.messages)
    text = {"messages": prompt.messages} if api == "chat" else {"prompt": "\n\n".join(contents)}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    return {"model": model, **text, **sampling, "max_tokens": new_tokens, "seed": seed, **streaming}


def _absorb_sglang(sample: Sample, event: Any) -> bool:
    """Adds an event of /generate to the sample, and returns whether the answer is complete."""
    meta = event["meta_info"]
    if (reason := meta.get("finish_reason")) and reason.get("type") == "abort":
        raise ServerError(f"a request was aborted: {_message(reason)}")
    sample.advance(time.perf_counter(), int(meta["completion_tokens"]))
    sample.passes, sample.text = meta.get("spec_verify_ct"), event.get("text", "")
    return bool(reason)


def _absorb_openai(sample: Sample, event: Any) -> bool:
    """Adds an OpenAI chunk to the sample, and returns whether it was the usage, which alone counts the tokens."""
    now = time.perf_counter()
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
        if text or choice.get("finish_reason"):
            sample.advance(now, sample.tokens or 1)
            sample.text += text or ""
    if usage := event.get("usage"):
        sample.advance(now, int(usage["completion_tokens"]))
    return bool(usage)


def _message(error: Any) -> str:
    return " ".join(str(error.get("message", error) if isinstance(error, dict) else error).split())[:300]


async def _complaint(response: aiohttp.ClientResponse) -> str:
    text = await response.text(errors="replace")
    with contextlib.suppress(ValueError, AttributeError):
        answer = json.loads(text)
        return _message(answer.get("error", answer))
    return _message(text)


def _base(url: str) -> str:
    """Returns a server's root URL. It also accepts HOST:PORT, and an OpenAI base URL with its /v1."""
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
    raise InputError("a server's URL has the form http://HOST:PORT")
