"""What OpenAI's two routes share: common options, and the envelope around the choices."""

import abc
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import pydantic

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import SamplingParams
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.bodies import Body, RequestId, SamplingBody
from spectre_jax.server.exchange import Exchange, Json
from spectre_jax.server.service import Service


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


class Choice(abc.ABC):
    """Words one generation, a piece at a time. An unstreamed answer is a single piece."""

    def __init__(self, body: OpenAIBody) -> None:
        self._returns_ids = body.return_token_ids
        self._characters = self._tokens = 0  # given out so far

    def take(self, generation: Generation) -> Json | None:
        """What is new since the last time, if anything is."""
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
        """For the output's tokens from `start` on, and whether it says anything."""


class OpenAIExchange(Exchange):
    choices: Sequence[Choice]  # one for each job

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


def token_text(data: bytes) -> str:
    """Part of a character is spelt out, so that two such tokens never share a name."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
