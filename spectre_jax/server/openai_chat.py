"""OpenAI's `/v1/chat/completions`."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Literal

import pydantic

from spectre_jax.core.errors import InputError
from spectre_jax.frontend.chat import render_chat
from spectre_jax.frontend.chat_parser import CALL, END_THINK, THINK, ChatFormat, ChatParser, Thinking, ToolCall
from spectre_jax.frontend.generation import Generation, encode_prompt
from spectre_jax.server.bodies import UNLIMITED, Many, TopCount, check_choices
from spectre_jax.server.chat_messages import Message, Tool, calls_schema
from spectre_jax.server.exchange import Json
from spectre_jax.server.openai_api import Choice, OpenAIBody, OpenAIExchange, Scored, token_text
from spectre_jax.server.service import Service
from spectre_jax.weights.tokenizer import Tokenizer


class _ChatBody(OpenAIBody):
    neutral: ClassVar[Mapping[str, object]] = {
        **OpenAIBody.neutral,
        **{"separate_reasoning": True, "stream_reasoning": True, "add_generation_prompt": True},
        **{"continue_final_message": False, "echo": False, "modalities": ["text"]},
    }

    messages: Many[Message]
    max_completion_tokens: pydantic.NonNegativeInt | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Many[Tool] = pydantic.Field([])
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = pydantic.Field({})
    reasoning_effort: Literal["none"] | None = None

    def callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, Tool):
            named = [tool for tool in self.tools if tool.name == self.tool_choice.name]
            if not named:
                raise InputError(f"tool_choice names {self.tool_choice.name}, which is not among the tools")
            return named
        if self.tool_choice == "required" and not self.tools:
            raise InputError("tool_choice is required, but there are no tools")
        return [] if self.tool_choice == "none" else self.tools


class ChatCompletions(OpenAIExchange):
    def __init__(self, data: bytes, service: Service) -> None:
        deployment, body = service.loaded(), _ChatBody.parse(data)
        super().__init__(body, service, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        check_choices(body.n, service.options)
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        tokenizer, tools, schema = deployment.tokenizer, body.callable_tools(), body.content_schema()
        template = tokenizer.chat_template or ""
        if tools and CALL not in template:
            raise InputError(f"tools are not supported for this model: its chat template has no {CALL}")
        several = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
        if forced := bool(tools) and body.tool_choice != "auto":
            schema = calls_schema(tools, several=several)
        elif tools and schema is not None:
            raise InputError("response_format leaves no way to call tools: set tool_choice to none or required")
        limit = next(n for n in (body.max_completion_tokens, body.max_tokens, UNLIMITED) if n is not None)
        choices = body.params(service, limit, logprobs=body.top_logprobs if body.logprobs else None, json_schema=schema)

        prompt = render_chat(
            tokenizer,
            [message.for_template() for message in body.messages],
            [{"type": tool.type, "function": tool.function} for tool in tools] or None,
            ({"enable_thinking": False} if body.reasoning_effort else {}) | body.chat_template_kwargs,
        )
        if schema is not None and _thinking(template, prompt) == "optional" and "enable_thinking" in template:
            prompt += THINK  # Such a model thinks first. If it didn't, no </think> would come to start the schema.
        thinking = _thinking(template, prompt)
        if schema is not None and thinking == "begun":
            self.grammar_after = tokenizer.token_id(END_THINK)
            if self.grammar_after is None:
                raise InputError(f"a JSON schema can't follow this model's thinking: {END_THINK} is not a token")

        tokens = encode_prompt(deployment, prompt, add_special_tokens=False)
        self.jobs = [(tokens, params) for params in choices]
        expected = ChatFormat(thinking, frozenset(tool.name for tool in tools), forced)
        self.choices = [_ChatChoice(tokenizer, expected, several=several, stream=body.stream) for _ in choices]
        self._begun = False

    def events(self, advanced: Generation, generations: Sequence[Generation]) -> Iterator[Json]:
        if not self._begun:  # OpenAI's client counts on each choice opening, in order, with its role alone.
            self._begun = True
            opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
            for index in range(len(generations)):
                yield self._envelope | {"choices": [{"index": index, **opening}], "usage": None}
        yield from super().events(advanced, generations)


def _thinking(template: str, prompt: str) -> Thinking:
    """R1's template opens the thinking for the model. Qwen3's leaves that to it, or closes it to turn it off."""
    end = prompt.rstrip()
    if end.endswith(THINK):
        return "begun"
    return "optional" if END_THINK in template and not end.endswith(END_THINK) else "off"


class _ChatChoice(Choice):
    def __init__(self, tokenizer: Tokenizer, expected: ChatFormat, *, several: bool, stream: bool) -> None:
        super().__init__()
        self._bytes = tokenizer.token_bytes
        self._parser = ChatParser(expected)
        self._several, self._stream = several, stream
        self._calls = 0

    def _piece(self, text: str, scored: Scored | None, finish_reason: str | None) -> Json | None:
        parts = self._parser.feed(text, last=finish_reason is not None)
        calls = [self._call(call) for call in parts.calls if self._several or not self._calls]
        fields = {"content": parts.content, "reasoning_content": parts.reasoning, "tool_calls": calls}
        message: Json = {name: value for name, value in fields.items() if value}
        if not self._stream:
            message = {"role": "assistant", "content": None if calls else "", "reasoning_content": None} | message
        if not (message or scored or finish_reason):
            return None
        return {
            "delta" if self._stream else "message": message,
            "logprobs": None if scored is None else {"content": self._logprobs(scored)},
            "finish_reason": "tool_calls" if finish_reason == "stop" and self._calls else finish_reason,
        }

    def _call(self, call: ToolCall) -> Json:
        index, self._calls = self._calls, self._calls + 1
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}

    def _logprobs(self, scored: Scored) -> list[Json]:
        def entry(token: int, value: float) -> Json:
            data = self._bytes(token)
            return {"token": token_text(data), "bytes": list(data), "logprob": value}

        return [entry(token, own.value) | {"top_logprobs": [entry(*one) for one in own.top]} for token, own in scored]
