"""OpenAI's `/v1/completions` and `/v1/chat/completions`."""

import abc
import codecs
import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from spectre_jax.core.completion import ToolCall
from spectre_jax.core.errors import InputError
from spectre_jax.core.request import Logprob
from spectre_jax.frontend.chat_parser import ChatFormat, ChatParser
from spectre_jax.frontend.generation import Generation
from spectre_jax.frontend.jobs import PreparedPrompt, encode_prompt, naming_prompt
from spectre_jax.server.api.bodies import (
    TopCount,
    check_choices,
    load_conversation,
    split_batch,
)
from spectre_jax.server.api.openai_bodies import ChatBody, OpenAIBody
from spectre_jax.server.call import Exchange
from spectre_jax.server.http.wire import Json
from spectre_jax.server.service import Service
from spectre_jax.weights.tokenizer import Tokenizer

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class _Choice(abc.ABC):
    """Words one generation, a piece at a time. An unstreamed answer is a single piece."""

    def __init__(self, body: OpenAIBody) -> None:
        self._returns_ids = body.return_token_ids
        self._characters = self._tokens = 0  # given out so far

    def take(self, generation: Generation) -> Json | None:
        """Returns a choice with what the generation has gained since the last call, or None if that is nothing."""
        text, start = generation.stream.text[self._characters :], self._tokens
        self._characters, self._tokens = len(generation.stream.text), len(generation.output_ids)
        piece, has_text = self._piece(text, generation, start)
        if not (has_text or generation.finish_reason or self._returns_ids or piece["logprobs"]):
            return None
        if self._returns_ids:
            piece["token_ids"] = generation.output_ids[start:]
            piece["prompt_token_ids"] = None if start else generation.request.prompt
        return {"index": generation.index, **piece, "matched_stop": generation.matched}

    @abc.abstractmethod
    def _piece(self, text: str, generation: Generation, start: int) -> tuple[Json, bool]:
        """Returns the fields for new text and for the tokens from `start` on, and whether they hold any text."""


class _OpenAIExchange(Exchange):
    choices: Sequence[_Choice]  # one for each job

    def __init__(self, body: OpenAIBody, service: Service, id_prefix: str, kind: str) -> None:
        self.id, self.stream = body.rid or f"{id_prefix}-{uuid.uuid4().hex}", body.stream
        self.rid = body.rid
        self._n, self._stream_options = body.n, body.stream_options
        self._envelope = {"id": self.id, "object": kind, "created": int(time.time()), "model": service.model_name}

    def answer(self, generations: Sequence[Generation]) -> Json:
        choices = [choice.take(generation) for choice, generation in zip(self.choices, generations, strict=True)]
        started = next((generation for generation in generations if generation.weight_version), generations[0])
        return self._wrap(choices, self._usage(generations), started)

    def events(self, advanced: Generation, generations: Sequence[Generation]) -> Iterator[Json]:
        if piece := self.choices[advanced.index].take(advanced):
            usage = self._usage(generations) if self._stream_options.continuous_usage_stats else None
            yield self._wrap([piece], usage, advanced)
        if self._stream_options.include_usage and all(generation.finish_reason for generation in generations):
            yield self._wrap([], self._usage(generations), advanced)

    def _wrap(self, choices: Sequence[Json | None], usage: Json | None, generation: Generation) -> Json:
        metadata = {"weight_version": generation.weight_version}
        return self._envelope | {"choices": choices, "usage": usage, "metadata": metadata}

    def _usage(self, generations: Sequence[Generation]) -> Json:
        firsts = generations[:: self._n]  # A prompt counts once, however many choices it has.
        prompt = sum(generation.prompt_tokens for generation in firsts)
        completion = sum(len(generation.output_ids) for generation in generations)
        reasoning = sum(generation.stream.reasoning_tokens for generation in generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(generation.cached_tokens for generation in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
            "reasoning_tokens": reasoning,  # where SGLang has it
        }


def _token_text(data: bytes) -> str:
    """Names a token. One that holds part of a character has its bytes spelt out, so that its name is unique."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class _CompletionBody(OpenAIBody):
    prompt: Any
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: int = 1


class Completions(_OpenAIExchange):
    def __init__(self, data: bytes, service: Service) -> None:
        served, body = service.loaded(), _CompletionBody.parse(data)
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

        self.prompts, choices, tokenizer = [], [], served.tokenizer
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                tokens = encode_prompt(served, prompt)
            self.prompts.append(PreparedPrompt(tokens, params))
            echo = prompt if body.echo else ""
            if not isinstance(echo, str):
                echo = tokenizer.decode(tokens, skip_special_tokens=params.skip_special_tokens)
            choices += [_TextChoice(body, tokenizer, echo) for _ in range(body.n)]
        self.choices = choices


class _TextChoice(_Choice):
    def __init__(self, body: _CompletionBody, tokenizer: Tokenizer, echo: str) -> None:
        super().__init__(body)
        self._tokenizer = tokenizer
        self._scores = body.logprobs is not None
        self._echo = echo
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = len(echo)  # where the next output token starts in the text, in characters

    def _piece(self, text: str, generation: Generation, start: int) -> tuple[Json, bool]:
        text = text if start else self._echo + text
        logprobs = self._logprobs(generation, start) if self._scores else None
        return {"text": text, "logprobs": logprobs, "finish_reason": generation.finish_reason}, bool(text)

    def _logprobs(self, generation: Generation, start: int) -> Json:
        """Returns the logprobs from token `start` on. The first piece has those of an echoed prompt too."""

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
        return _token_text(self._tokenizer.token_bytes(token))

    def _by_name(self, top: tuple[tuple[int, float], ...]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, value in top:
            named.setdefault(self._name(token), value)  # Of two tokens with one name, the likelier.
        return named

    def _prompt_offsets(self, generation: Generation) -> Iterator[int]:
        """Yields each prompt token's offset in the echo, which may lack special tokens and a leading space."""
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


class ChatCompletions(_OpenAIExchange):
    def __init__(self, data: bytes, service: Service) -> None:
        body = ChatBody.read(load_conversation(data, service.options))
        super().__init__(body, service, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        prompt = body.prepare(service)
        self.prompts = [prompt]
        self.choices = [_ChatChoice(body, service.loaded().tokenizer, prompt.chat) for _ in range(body.n)]
        self._prompt_ids = {"prompt_token_ids": prompt.tokens} if body.return_token_ids else {}  # where vLLM has them
        self._begun = False

    def answer(self, generations: Sequence[Generation]) -> Json:
        return super().answer(generations) | self._prompt_ids

    def events(self, advanced: Generation, generations: Sequence[Generation]) -> Iterator[Json]:
        if not self._begun:  # OpenAI's client counts on each choice opening, in order, with its role alone.
            self._begun = True
            opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            for index in range(len(generations)):
                yield self._wrap([{"index": index, **opening}], None, advanced) | ({} if index else self._prompt_ids)
        yield from super().events(advanced, generations)


class _ChatChoice(_Choice):
    def __init__(self, body: ChatBody, tokenizer: Tokenizer, expected: ChatFormat) -> None:
        super().__init__(body)
        self._bytes = tokenizer.token_bytes
        self._parser = ChatParser(expected)
        self._stream = body.stream
        self._scores = body.logprobs
        self._calls = 0

    def _piece(self, text: str, generation: Generation, start: int) -> tuple[Json, bool]:
        finish_reason = generation.finish_reason
        parts = self._parser.feed(text, last=finish_reason is not None, cut=generation.is_cut)
        calls = [self._call(call) for call in parts.calls]
        fields = {"content": parts.content, "reasoning_content": parts.reasoning, "tool_calls": calls}
        message: Json = {name: value for name, value in fields.items() if value}
        if not self._stream:
            message = {"role": "assistant", "content": None if calls else "", "reasoning_content": None} | message
        scored = (self._scored(*each) for each in generation.scored_output(start)) if self._scores else None
        piece = {
            "delta" if self._stream else "message": message,
            "logprobs": scored and {"content": scored},
            "finish_reason": "tool_calls" if finish_reason == "stop" and self._calls else finish_reason,
        }
        return piece, bool(message)

    def _call(self, call: ToolCall) -> Json:
        index, self._calls = self._calls, self._calls + 1
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}

    def _scored(self, token: int, logprob: Logprob) -> Json:
        return self._entry(token, logprob.value) | {"top_logprobs": [self._entry(*one) for one in logprob.top]}

    def _entry(self, token: int, value: float) -> Json:
        data = self._bytes(token)
        return {"token": _token_text(data), "bytes": list(data), "logprob": value}
