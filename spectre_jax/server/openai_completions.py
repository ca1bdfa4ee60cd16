"""OpenAI's `/v1/completions`."""

import codecs
import itertools
from collections.abc import Iterator
from typing import Any

from spectre_jax.core.errors import InputError
from spectre_jax.core.request import Logprob
from spectre_jax.frontend.generation import Generation
from spectre_jax.frontend.prompts import encode_prompt, naming_prompt
from spectre_jax.server.bodies import TopCount, check_choices, split_batch
from spectre_jax.server.exchange import Json
from spectre_jax.server.openai_api import Choice, OpenAIBody, OpenAIExchange, token_text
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
        prompts, _ = split_batch("prompt", body.prompt, (str, list), "a string or a list of ids")
        check_choices(len(prompts) * body.n, service.options)
        params = body.openai_params(
            service,
            _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens,
            logprobs=body.logprobs,
            logprob_start_len=0 if body.echo and body.logprobs is not None else None,
            json_schema=body.content_schema(),
        )

        self.prompts, choices, tokenizer = [], [], deployment.tokenizer
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                tokens = encode_prompt(deployment, prompt)
            self.prompts.append((tokens, params))
            echo = prompt if body.echo else ""
            if not isinstance(echo, str):
                echo = tokenizer.decode(tokens, skip_special_tokens=body.skip_special_tokens)
            choices += [_TextChoice(body, tokenizer, echo) for _ in range(body.n)]
        self.choices = choices


class _TextChoice(Choice):
    def __init__(self, body: _CompletionBody, tokenizer: Tokenizer, echo: str) -> None:
        super().__init__(body)
        self._tokenizer = tokenizer
        self._scores = body.logprobs is not None
        self._echo = echo
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = len(echo)  # of the next output token, in characters, which a token may split

    def _piece(self, text: str, generation: Generation, start: int) -> tuple[Json, bool]:
        text = text if start else self._echo + text
        logprobs = self._logprobs(generation, start) if self._scores else None
        return {"text": text, "logprobs": logprobs, "finish_reason": generation.finish_reason}, bool(text)

    def _logprobs(self, generation: Generation, start: int) -> Json:
        """The first piece has the prompt's too, if it is echoed."""

        def scored() -> Iterator[tuple[int, Logprob | None]]:
            return itertools.chain(() if start else generation.scored_prompt(), generation.scored_output(start))

        in_prompt = () if start else self._prompt_offsets(generation)
        return {
            "tokens": (self._name(token) for token, _ in scored()),
            "token_logprobs": (own and own.value for _, own in scored()),
            "top_logprobs": (own and self._by_name(own.top) for _, own in scored()),
            "text_offset": itertools.chain(in_prompt, self._output_offsets(generation, start)),
        }

    def _name(self, token: int) -> str:
        return token_text(self._tokenizer.token_bytes(token))

    def _by_name(self, top: tuple[tuple[int, float], ...]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, value in top:
            named.setdefault(self._name(token), value)  # Of two tokens with one name, the likelier.
        return named

    def _prompt_offsets(self, generation: Generation) -> Iterator[int]:
        """The echo may lack a special token, or the space that SentencePiece puts before a first word."""
        decoder, offset = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0
        for token, _ in generation.scored_prompt():
            yield min(offset, len(self._echo))
            piece = decoder.decode(self._tokenizer.token_bytes(token))
            if self._echo.startswith(piece, offset):
                offset += len(piece)
            elif token not in self._tokenizer.special_texts:
                offset += len(piece.removeprefix(" "))

    def _output_offsets(self, generation: Generation, start: int) -> Iterator[int]:
        for token in generation.output_ids[start:]:
            yield self._offset
            if not (generation.params.skip_special_tokens and token in self._tokenizer.special_texts):
                self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
