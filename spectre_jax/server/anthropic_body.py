"""A request to Anthropic's Messages API, and the chat request that it comes to."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import pydantic

from spectre_jax.core.errors import InputError
from spectre_jax.server.bodies import Many, OpenBody, check_messages, load_conversation
from spectre_jax.server.chat_body import ChatBody
from spectre_jax.server.chat_messages import function_tool, schema_format
from spectre_jax.server.exchange import Json
from spectre_jax.server.options import HttpOptions

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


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
    content: Many[_Text] = pydantic.Field([])

    _content_as_blocks = pydantic.field_validator("content", mode="before")(_as_blocks)


class _Message(OpenBody):
    role: Literal["user", "assistant", "system"]
    content: Many[_Block] = pydantic.Field([])

    _content_as_blocks = pydantic.field_validator("content", mode="before")(_as_blocks)

    def as_chat(self) -> list[Json]:
        """Each tool result is a message of its own, before the user's text."""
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


class _MessagesBody(OpenBody):
    neutral: ClassVar[Mapping[str, object]] = dict.fromkeys(("mcp_servers", "container", "thread"))

    messages: Many[_Message]
    system: Many[_Text] = pydantic.Field([])
    max_tokens: Any = None
    stop_sequences: Any = None
    tools: Many[_Tool] = pydantic.Field([])
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None

    _system_as_blocks = pydantic.field_validator("system", mode="before")(_as_blocks)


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
        reasoning_effort="none" if body.thinking.type == "disabled" else None,
        continue_final_message=True,  # as this API always does, where that is the assistant's
    )


def _count_as_chat(parsed: Any) -> int:
    """Before the body is validated, which takes far longer. Each tool result will be a message."""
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
