"""OpenAI's messages and tools, and what a chat template needs of them."""

import contextlib
import json
from typing import Any, Literal

import pydantic

from spectre_jax.server.bodies import Body, Many, OpenBody
from spectre_jax.server.exchange import Json


class _TextPart(OpenBody):
    type: str
    text: str

    @pydantic.model_validator(mode="before")
    @classmethod
    def _only_text(cls, part: Any) -> Any:
        if isinstance(part, dict) and part.get("type", "text") != "text":
            raise ValueError(f"content of the type {part['type']} is not supported")
        return part


class _CalledFunction(OpenBody):
    name: str
    arguments: str | Json = "{}"

    @pydantic.field_serializer("arguments")
    def _as_object(self, arguments: str | Json) -> Any:
        """OpenAI sends JSON text, and templates expect what it stands for."""
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        return arguments


class _EarlierCall(OpenBody):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class Message(OpenBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Many[_TextPart] = pydantic.Field([])
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: Many[_EarlierCall] | None = None
    tool_call_id: str | None = None

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> Json:
        return {
            "role": self.role,
            "content": " ".join(part.text for part in self.content),  # as SGLang joins them
            **self.model_dump(exclude={"role", "content"}, exclude_none=True),
        }


class Tool(Body):
    """A tool on offer, or the one that `tool_choice` names."""

    type: Literal["function"] = "function"
    function: Json  # Kept as it came, since the template shows it to the model.

    @pydantic.field_validator("function")
    @classmethod
    def _is_a_function(cls, function: Json) -> Json:
        if not isinstance(function.get("name"), str) or not isinstance(function.get("parameters") or {}, dict):
            raise ValueError("a function has a name, and its parameters are a JSON schema")
        return function

    @property
    def name(self) -> str:
        return self.function["name"]


def function_tool(
    name: str | None, description: str | None = None, parameters: Json | None = None, *, strict: bool = False
) -> Json:
    """A `Tool`, from another API's."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def schema_format(schema: Json | None) -> Json:
    """A `response_format`, from another API's schema."""
    return {"type": "json_schema", "json_schema": {"schema": schema}}
