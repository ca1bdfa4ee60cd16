"""Anthropic's `/v1/messages`. A request is translated into a chat request, and its answer is a list of blocks."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

import pydantic

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.frontend.chat import Effort
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.api.blocks import Block, BlockExchange
from spectre_jax.server.api.bodies import Many, OpenBody, Parts, check_messages, load_conversation
from spectre_jax.server.api.openai_bodies import ChatBody, function_tool, schema_format
from spectre_jax.server.http.errors import anthropic_error_body
from spectre_jax.server.http.wire import Json
from spectre_jax.server.options import HttpOptions
from spectre_jax.server.service import Service

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}

# A delta's type, and the field that has its text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Some clients drop thinking that has none, and we never check one.


class _Text(OpenBody):
    type: Literal["text"]
    text: str


class _Block(OpenBody):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Json = pydantic.Field({})
    tool_use_id: str | None = None
    content: Parts[_Text] = pydantic.Field([])


class _Message(OpenBody):
    role: Literal["user", "assistant", "system"]
    content: Parts[_Block] = pydantic.Field([])

    def as_chat(self) -> list[Json]:
        """Translates this into chat messages. Each tool result is one of its own, before the user's text."""
        results = [
            {"role": "tool", "tool_call_id": block.tool_use_id, "content": _joined(block.content)}
            for block in self._blocks("tool_result")
        ]
        texts, thoughts = self._blocks("text"), self._blocks("thinking")
        calls = [
            {"id": use.id, "function": {"name": use.name, "arguments": use.input}} for use in self._blocks("tool_use")
        ]
        own = {
            "role": self.role,
            "content": _joined(texts),
            "reasoning_content": "\n".join(block.thinking for block in thoughts) or None,
            "tool_calls": calls,
        }
        return results if results and not (texts or thoughts or calls) else [*results, own]

    def _blocks(self, kind: str) -> list[_Block]:
        return [block for block in self.content if block.type == kind]


class _Tool(OpenBody):
    type: str = "custom"
    name: str
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False


class _ToolChoice(OpenBody):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(OpenBody):
    type: str = "disabled"


class _Format(OpenBody):
    type: Literal["json_schema"]
    definition: Json = pydantic.Field(alias="schema")


class _OutputConfig(OpenBody):
    format: _Format | None = None
    effort: Effort = "high"


class _MessagesBody(OpenBody):
    neutral: ClassVar[Mapping[str, object]] = dict.fromkeys(("mcp_servers", "container", "thread"))

    messages: Many[_Message]
    system: Parts[_Text] = pydantic.Field([])
    max_tokens: Any = None
    stop_sequences: Any = None
    tools: Many[_Tool] = pydantic.Field([])
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None


def read_messages_body(data: bytes, limits: HttpOptions) -> ChatBody:
    parsed = load_conversation(data, limits)
    check_messages(_count_as_chat(parsed), limits)
    body = _MessagesBody.read(parsed)
    system = [{"role": "system", "content": text}] if (text := _joined(body.system)) else []
    choice, output = body.tool_choice, body.output_config.format or body.output_format
    return ChatBody.translated(
        parsed,
        messages=system + [each for message in body.messages for each in message.as_chat()],
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        tools=[_function(tool) for tool in body.tools if not tool.type.startswith("web_search")],
        tool_choice=_CHOICES.get(choice.type) or function_tool(choice.name),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        response_format=output and schema_format(output.definition),
        reasoning_effort="none" if body.thinking.type == "disabled" else body.output_config.effort,
        continue_final_message=True,  # This API always continues a final message of the assistant's.
    )


def _count_as_chat(parsed: Any) -> int:
    """Counts the chat messages that a body will make, one for each tool result. Validating it takes far longer."""
    count = 0
    for message in _list_at(parsed, "messages"):
        blocks = _list_at(message, "content")
        count += max(1, sum(isinstance(block, dict) and block.get("type") == "tool_result" for block in blocks))
    return count


def _list_at(value: Any, key: str) -> list[Any]:
    return value[key] if isinstance(value, dict) and isinstance(value.get(key), list) else []


def _function(tool: _Tool) -> Json:
    if tool.input_schema is None:
        raise InputError(f"the tool {tool.name} has no input_schema, and built-in tools are not supported")
    return function_tool(tool.name, tool.description, tool.input_schema, strict=tool.strict)


def _joined(blocks: list[_Text] | list[_Block]) -> str:
    return "\n".join(block.text for block in blocks)


class Messages(BlockExchange):
    def __init__(self, data: bytes, service: Service) -> None:
        super().__init__(read_messages_body(data, service.options), service, "msg")

    def error_event(self, error: SpectreError) -> Json:
        return anthropic_error_body(error)

    def _whole(self, generation: Generation) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [_content(block) for block in self._blocks],
            **self._stop(generation),
            "usage": _usage(generation),
            "weight_version": generation.weight_version,
        }

    def _start(self, generation: Generation) -> Iterator[Json]:
        yield {
            "type": "message_start",
            "message": self._whole(generation) | {"stop_reason": None, "stop_sequence": None},
        }

    def _open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _delta(self, block: Block, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, generation: Generation) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(generation), "usage": _usage(generation)}
        yield {"type": "message_stop"}

    def _stop(self, generation: Generation) -> Json:
        if generation.finish_reason != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}  # The API has no other word for "cut short".
        if any(block.kind == "call" for block in self._blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        stop = generation.stream.stopped_by
        return {"stop_reason": "stop_sequence" if stop else "end_turn", "stop_sequence": stop}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": json.loads(block.text or "{}")}


def _usage(generation: Generation) -> Json:
    """Returns the usage in Anthropic's form, whose three counts of input add up to the prompt."""
    return {
        "input_tokens": generation.prompt_tokens - generation.cached_tokens,
        "cache_read_input_tokens": generation.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(generation.output_ids),
    }
