"""The request bodies of OpenAI's completions and chat. Responses and Messages translate theirs into the chat's."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import SamplingParams
from spectre_jax.frontend.chat import Conversation, Effort
from spectre_jax.frontend.jobs import PreparedPrompt, prepare_chat
from spectre_jax.frontend.tool_calls import check_function, forced_schema, schemas_by_name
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

# Responses and Messages take these fields of a chat as well, whether or not their makers do.
_SHARED_OPTIONS = {"stream", "min_tokens", "cache_salt", "rid", "chat_template_kwargs", *SamplingBody.model_fields}
_SHARED_OPTIONS -= {"n", "json_schema", "logprobs_mode", "no_stop_trim", "skip_special_tokens"}  # They ignore these.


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


class _CalledFunction(OpenBody):
    name: str
    arguments: str | Json = "{}"


class _EarlierCall(OpenBody):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(OpenBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] = ""  # `Conversation` checks the parts.
    reasoning_content: str | None = None
    name: str | None = None
    tool_calls: Many[_EarlierCall] | None = None
    tool_call_id: str | None = None


class Tool(Body):
    """A tool on offer, or the one that `tool_choice` names."""

    type: Literal["function"] = "function"
    # Kept as it came, since the template shows it to the model.
    function: Annotated[Json, pydantic.AfterValidator(check_function)]

    @property
    def name(self) -> str:
        return self.function["name"]


def function_tool(
    name: str | None, description: str | None = None, parameters: Json | None = None, *, strict: bool = False
) -> Json:
    """Translates another API's tool into a chat's."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def schema_format(schema: Json | None) -> Json:
    """Translates another API's schema into a chat's `response_format`."""
    return {"type": "json_schema", "json_schema": {"schema": schema}}


class ChatBody(OpenAIBody):
    neutral: ClassVar[Mapping[str, object]] = {
        **OpenAIBody.neutral,
        **{"separate_reasoning": True, "stream_reasoning": True, "echo": False, "modalities": ["text"]},
    }

    messages: Many[_Message]
    max_completion_tokens: pydantic.NonNegativeInt | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Many[Tool] = pydantic.Field([])
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = pydantic.Field({})
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @classmethod
    def translated(cls, original: Json, **own: Any) -> "ChatBody":
        """Makes a chat request from another API's body, and from the options that it spells in its `own` way."""
        return cls.read({name: original[name] for name in _SHARED_OPTIONS & original.keys()} | own)

    def prepare(self, service: Service) -> PreparedPrompt:
        check_choices(self.n, service.options)
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        conversation = self._conversation(service)
        functions = [tool["function"] for tool in conversation.tools]
        own: Json = {"json_schema": self.content_schema(), "logprobs": self.top_logprobs if self.logprobs else None}
        if conversation.forced:
            schema = forced_schema(schemas_by_name(functions), several=conversation.several)
            own |= {"json_schema": schema, "regex": "", "ebnf": ""}
        elif strict := {function["name"] for function in functions if function.get("strict")}:
            schemas = [schema for name, schema in schemas_by_name(functions).items() if name in strict]
            check_schema_size("the list of strict tools' schemas", json.dumps(schemas), service.options)
        limit = next(n for n in (self.max_completion_tokens, self.max_tokens, UNLIMITED) if n is not None)
        return prepare_chat(service.loaded(), conversation, self.openai_params(service, limit, **own))

    def render(self, service: Service) -> str:
        """Returns the prompt that `prepare` would tokenise, whatever its length and its sampling options."""
        conversation = self._conversation(service)
        constrained = conversation.forced or self.content_schema() is not None or bool(self.regex or self.ebnf)
        return conversation.render(service.loaded().tokenizer, constrained=constrained)[0]

    def _conversation(self, service: Service) -> Conversation:
        if not self.add_generation_prompt and not self.continue_final_message:
            raise InputError("add_generation_prompt can be false only with continue_final_message")
        tools = self._callable_tools()
        return Conversation(
            messages=[message.model_dump(exclude_none=True) for message in self.messages],
            tools=[{"type": tool.type, "function": tool.function} for tool in tools],
            forced=bool(tools) and self.tool_choice != "auto",
            several=self.parallel_tool_calls and not isinstance(self.tool_choice, Tool),
            variables=self.chat_template_kwargs,
            effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
            template=service.chat_template,
        )

    def _callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, Tool):
            named = [tool for tool in self.tools if tool.name == self.tool_choice.name]
            if not named:
                raise InputError(f"tool_choice names {self.tool_choice.name}, which is not among the tools")
            return named
        if self.tool_choice == "required" and not self.tools:
            raise InputError("tool_choice is required, but there are no tools")
        return [] if self.tool_choice == "none" else self.tools
