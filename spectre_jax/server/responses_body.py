"""A request to OpenAI's Responses API, and the chat request that it comes to."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import pydantic

from spectre_jax.core.errors import InputError
from spectre_jax.grammar.schema_limits import MAX_NESTING
from spectre_jax.server.bodies import Many, OpenBody
from spectre_jax.server.chat_body import ChatBody
from spectre_jax.server.chat_messages import function_tool, schema_format
from spectre_jax.server.exchange import Json


class _Part(OpenBody):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Item(OpenBody):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Many[_Part] = pydantic.Field([])
    summary: Many[_Part] = pydantic.Field([])
    call_id: str | None = None
    name: str = ""
    arguments: str = "{}"
    output: Many[_Part] = pydantic.Field([])

    @pydantic.field_validator("content", "output", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Tool(OpenBody):
    """A tool on offer, or the one that `tool_choice` names."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @pydantic.field_validator("parameters")
    @classmethod
    def _can_be_echoed(cls, parameters: Json) -> Json:
        level: list[Any] = [parameters]
        for _ in range(MAX_NESTING):
            containers = (each for each in level if isinstance(each, dict | list))
            level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
        if level:
            raise ValueError(f"the schema is nested more than {MAX_NESTING} levels deep")
        return parameters

    def as_chat(self) -> Json:
        if self.type != "function":
            raise InputError(f"tools of the type {self.type} are not supported, only functions")
        return function_tool(self.name, self.description, self.parameters, strict=bool(self.strict))


class _Format(OpenBody):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = pydantic.Field(default=None, alias="schema")


class _Text(OpenBody):
    format: _Format = _Format()


class _Reasoning(OpenBody):
    effort: str | None = None


class ResponsesBody(OpenBody):
    neutral: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(("conversation", "prompt")),
        **{"background": False, "top_logprobs": 0},
    }

    input: Many[_Item] = pydantic.Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    cache_salt: str = ""
    store: bool = True
    metadata: dict[str, str] = pydantic.Field({})
    max_output_tokens: pydantic.NonNegativeInt | None = None
    tools: Many[_Tool] = pydantic.Field([])
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def as_chat(self, parsed: Json, messages: list[Json]) -> ChatBody:
        output, choice = self.text.format, self.tool_choice
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return ChatBody.translated(
            parsed,
            messages=system + messages,
            max_tokens=self.max_output_tokens,
            tools=[tool.as_chat() for tool in self.tools if not tool.type.startswith("web_search")],
            tool_choice=choice if isinstance(choice, str) else choice.as_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=schema_format(output.definition) if output.type == "json_schema" else {"type": output.type},
            reasoning_effort=self.reasoning.effort,
        )


def as_messages(items: list[Any]) -> list[Json]:
    """An assistant's thinking, text and calls are items of their own, and one message in a chat."""
    messages: list[Json] = []
    for item in map(_Item.model_validate, items):
        text = "\n".join(part.text for part in item.content or item.summary or item.output)
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": text})
        else:
            if item.type == "reasoning" or not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            if item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
            elif item.type == "reasoning":
                messages[-1]["reasoning_content"] = text
            else:
                messages[-1]["content"].append(text)
    return [each | {"content": "".join(each["content"])} if each["role"] == "assistant" else each for each in messages]
