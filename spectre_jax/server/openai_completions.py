"""OpenAI's `/v1/completions`."""

import codecs
from typing import Any

from spectre_jax.core.errors import InputError
from spectre_jax.frontend.generation import encode_prompt
from spectre_jax.server.bodies import TopCount, check_choices, split_batch
from spectre_jax.server.exchange import Json
from spectre_jax.server.openai_api import Choice, OpenAIBody, OpenAIExchange, Scored, token_text
from spectre_jax.server.service import Service
from spectre_jax.weights.tokenizer import Tokenizer

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class _CompletionBody(OpenAIBody):
    prompt: Any
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: int = 1


class Completions(OpenAIExchange):
    def __init__(self, data: bytes, service: Service) -> None:
        deployment, body = service.loaded(), _CompletionBody.parse(data)
        super().__init__(body, service, "cmpl", "text_completion")
        if body.best_of not in (1, body.n):
            raise InputError("best_of is not supported, unless it equals n")
        if body.echo and body.logprobs is not None:
            raise InputError("echo with logprobs is not supported: it asks for logprobs of prompt tokens")
        prompts, _ = split_batch("prompt", body.prompt, (str, list), "a string or a list of ids")
        check_choices(len(prompts) * body.n, service.options)
        max_tokens = _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
        choices = body.params(service, max_tokens, logprobs=body.logprobs, json_schema=body.content_schema())

        self.jobs, echoes = [], []
        for prompt in prompts:
            tokens = encode_prompt(deployment, prompt)
            self.jobs += [(tokens, params) for params in choices]
            if body.echo:
                echoes += [prompt if isinstance(prompt, str) else deployment.tokenizer.decode(tokens)] * body.n
        self.choices = [_TextChoice(deployment.tokenizer, echo) for echo in echoes or [""] * len(self.jobs)]


class _TextChoice(Choice):
    def __init__(self, tokenizer: Tokenizer, echo: str) -> None:
        super().__init__()
        self._bytes = tokenizer.token_bytes
        self._echo = echo
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0  # in characters, which a token may split

    def _piece(self, text: str, scored: Scored | None, finish_reason: str | None) -> Json | None:
        text, self._echo = self._echo + text, ""
        if not (text or scored or finish_reason):
            return None
        logprobs = None if scored is None else self._logprobs(scored)
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _logprobs(self, scored: Scored) -> Json:
        offsets = []
        for token, _ in scored:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._bytes(token)))
        return {
            "tokens": [token_text(self._bytes(token)) for token, _ in scored],
            "token_logprobs": [logprob.value for _, logprob in scored],
            "top_logprobs": [{token_text(self._bytes(t)): value for t, value in logprob.top} for _, logprob in scored],
            "text_offset": offsets,
        }
