"""The request bodies of OpenAI's completions and chat. Responses and Messages translate theirs into the chat's."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import pydantic

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import SamplingParams
from spectre_jax.frontend.chat import Conversation
from spectre_jax.frontend.chat_parser import ChatFormat
from spectre_jax.frontend.prompts import encode_prompt
from spectre_jax.frontend.tool_calls import forced_schema
from spectre_jax.server.api.bodies import (
    UNLIMITED,
    Body,
    Many,
    OpenBody,
    RequestId,
    SamplingBody,
    TopCount,
    check_choices,
    check_schema_size,
)
from spectre_jax.server.http.wire import Json
from spectre_jax.server.service import Service

# What the other APIs take under the same name, whether or not their makers do.
_SHARED_OPTIONS = (
    *("stream", "temperature", "top_p", "top_k", "min_p", "seed", "sampling_seed", "logit_bias", "min_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "stop", "stop_token_ids", "ignore_eos"),
    *("regex", "ebnf", "cache_salt", "rid", "chat_template_kwargs"),
)


class _StreamOptions(Body):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class _NamedSchema(Body):
    ignored = frozenset({"name", "description", "strict"})  # A schema is always enforced.

    definition: Json = pydantic.Field(alias="schema")


class _ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class OpenAIBody(SamplingBody):
    neutral: ClassVar[Mapping[str, object]] = {
        **SamplingBody.neutral,
        **dict.fromkeys(("return_hidden_states", "return_routed_experts", "return_cached_tokens_details"), False),
    }
    # SGLang takes any model name, and its clients rely on that.
    ignored = frozenset(
        {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
        | {"priority", "custom_labels", "spaces_between_special_tokens"}
        | {"verbosity", "prediction", "prompt_cache_retention", "prompt_cache_options"}
    )

    rid: RequestId | None = None
    cache_salt: str | None = None
    return_token_ids: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: pydantic.NonNegativeInt | None = None
    min_tokens: pydantic.NonNegativeInt | None = None
    response_format: _ResponseFormat = _ResponseFormat()

    def content_schema(self) -> str | Json | None:
        if self.response_format.type == "text":
            return self.json_schema
        if self.json_schema is not None:
            raise InputError("give either response_format or json_schema")
        named = self.response_format.json_schema
        return named.definition if named else {"type": "object"}

    def openai_params(self, service: Service, max_tokens: int, **own: Any) -> SamplingParams:
        if self.min_tokens and self.min_tokens > max_tokens:
            raise InputError(f"min_tokens must be at most max_tokens, {max_tokens}")
        defaults = service.loaded().checkpoint.sampling_defaults
        own |= {"max_new_tokens": max_tokens, "min_new_tokens": self.min_tokens, "cache_salt": self.cache_salt}
        return self.params(service.options, defaults, **own)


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


class ChatBody(OpenAIBody):
    neutral: ClassVar[Mapping[str, object]] = {
        **OpenAIBody.neutral,
        **{"separate_reasoning": True, "stream_reasoning": True, "echo": False, "modalities": ["text"]},
    }

    messages: Many[Message]
    max_completion_tokens: pydantic.NonNegativeInt | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Many[Tool] = pydantic.Field([])
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = pydantic.Field({})
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @classmethod
    def translated(cls, original: Json, **own: Any) -> "ChatBody":
        """`own` are the options that another API's body spells in its own way."""
        return cls.read({name: original[name] for name in _SHARED_OPTIONS if name in original} | own)

    def prepare(self, service: Service) -> tuple[list[int], SamplingParams, ChatFormat]:
        check_choices(self.n, service.options)
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        text, expected = self.render(service)
        own: Json = {"json_schema": self.content_schema(), "logprobs": self.top_logprobs if self.logprobs else None}
        if expected.forced:
            schema = forced_schema(expected.offer.tools, several=expected.several)
            own |= {"json_schema": schema, "regex": "", "ebnf": ""}
        elif strict := [expected.offer.tools[name] for name in expected.offer.strict]:
            check_schema_size("the list of strict tools' schemas", json.dumps(strict), service.options)
        limit = next(n for n in (self.max_completion_tokens, self.max_tokens, UNLIMITED) if n is not None)
        params = self.openai_params(service, limit, **own)
        return encode_prompt(service.loaded(), text, add_special_tokens=False), params, expected

    def render(self, service: Service) -> tuple[str, ChatFormat]:
        if not self.add_generation_prompt and not self.continue_final_message:
            raise InputError("add_generation_prompt can be false only with continue_final_message")
        tools = self._callable_tools()
        forced = bool(tools) and self.tool_choice != "auto"
        thinking = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        conversation = Conversation(
            messages=[message.for_template() for message in self.messages],
            tools=[{"type": tool.type, "function": tool.function} for tool in tools],
            forced=forced,
            several=self.parallel_tool_calls and not isinstance(self.tool_choice, Tool),
            variables=thinking | self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            template=service.chat_template,
        )
        constrained = forced or self.content_schema() is not None or bool(self.regex or self.ebnf)
        return conversation.render(service.loaded().tokenizer, constrained=constrained)

    def _callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, Tool):
            named = [tool for tool in self.tools if tool.name == self.tool_choice.name]
            if not named:
                raise InputError(f"tool_choice names {self.tool_choice.name}, which is not among the tools")
            return named
        if self.tool_choice == "required" and not self.tools:
            raise InputError("tool_choice is required, but there are no tools")
        return [] if self.tool_choice == "none" else self.tools
