"""OpenAI's `/v1/chat/completions`."""

import uuid
from collections.abc import Iterator, Sequence

from spectre_jax.core.completion import ToolCall
from spectre_jax.core.request import Logprob
from spectre_jax.frontend.chat_parser import ChatFormat, ChatParser
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.bodies import load_conversation
from spectre_jax.server.chat_body import ChatBody
from spectre_jax.server.exchange import Json
from spectre_jax.server.openai_api import Choice, OpenAIExchange, token_text
from spectre_jax.server.service import Service
from spectre_jax.weights.tokenizer import Tokenizer


class ChatCompletions(OpenAIExchange):
    def __init__(self, data: bytes, service: Service) -> None:
        body = ChatBody.read(load_conversation(data, service.options))
        super().__init__(body, service, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        tokens, params, self.chat = body.prepare(service)
        self.prompts = [(tokens, params)]
        self.choices = [_ChatChoice(body, service.loaded().tokenizer, self.chat) for _ in range(body.n)]
        self._prompt_ids = {"prompt_token_ids": tokens} if body.return_token_ids else {}  # where vLLM has them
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


class _ChatChoice(Choice):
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
        return {"token": token_text(data), "bytes": list(data), "logprob": value}
