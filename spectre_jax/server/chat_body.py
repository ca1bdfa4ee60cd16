"""A chat request, in OpenAI's format. The other conversational APIs translate theirs into it."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import pydantic

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import SamplingParams
from spectre_jax.frontend.chat_parser import ChatFormat
from spectre_jax.frontend.conversation import Conversation
from spectre_jax.frontend.prompts import encode_prompt
from spectre_jax.frontend.tool_calls import forced_schema
from spectre_jax.server.bodies import UNLIMITED, Many, TopCount, check_choices, check_schema_size
from spectre_jax.server.chat_messages import Message, Tool
from spectre_jax.server.exchange import Json
from spectre_jax.server.openai_api import OpenAIBody
from spectre_jax.server.service import Service

# What the other APIs take under the same name, whether or not their makers do.
_SHARED_OPTIONS = (
    *("stream", "temperature", "top_p", "top_k", "min_p", "seed", "sampling_seed", "logit_bias", "min_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "stop", "stop_token_ids", "ignore_eos"),
    *("regex", "ebnf", "cache_salt", "rid", "chat_template_kwargs"),
)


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
