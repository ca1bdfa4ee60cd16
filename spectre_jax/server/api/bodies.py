"""What the request bodies of all the routes share: parsing, the sampling options, and limits."""

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar, get_type_hints

import pydantic

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import MAX_TOP_LOGPROBS, SamplingParams
from spectre_jax.frontend.jobs import Prompt
from spectre_jax.server.options import MAX_LISTED_TOKENS, MAX_STOP_LENGTH, MAX_STOP_STRINGS, HttpOptions

_T = TypeVar("_T")
Many = Annotated[list[_T], pydantic.Field(fail_fast=True)]  # It stops at the first bad item of a long list.
# Where an API takes a list of parts, it takes a string too, which stands for one text part.
Parts = Annotated[
    Many[_T],
    pydantic.BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given),
]
TopCount = Annotated[int, pydantic.Field(ge=0, le=MAX_TOP_LOGPROBS)]
RequestId = Annotated[str, pydantic.Field(min_length=1, max_length=256)]
_StopString = Annotated[str, pydantic.Field(max_length=MAX_STOP_LENGTH)]
UNLIMITED = 2**31 - 1  # as `max_new_tokens`: the end of the context comes first
# The APIs give these sampling options different names or places, so each passes them to `SamplingBody.params`.
_SPELT_BY_EACH_API = {"max_new_tokens", "min_new_tokens", "cache_salt"}
_SPELT_BY_EACH_API |= {"logprobs", "logprob_start_len", "token_ids_logprob"}


def load_json(data: bytes) -> Any:
    try:
        # The parser gives up the GIL only while it calls a hook, so this one lets other threads run.
        return json.loads(data, object_hook=lambda parsed: parsed)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from error


def load_conversation(data: bytes, limits: HttpOptions, field: str = "messages") -> Any:
    """Parses a body, and refuses it for too many messages before any of them is validated."""
    parsed = load_json(data)
    if isinstance(parsed, dict) and isinstance(parsed.get(field), list):
        check_messages(len(parsed[field]), limits)
    return parsed


def check_messages(count: int, limits: HttpOptions) -> None:
    if count > limits.max_messages:
        raise InputError(f"the conversation has {count} messages, and the limit is {limits.max_messages}")


class Body(pydantic.BaseModel):
    """A request body. `null` and `[]` mean the default, and an option that we lack is refused unless it is neutral."""

    model_config = pydantic.ConfigDict(strict=True)
    neutral: ClassVar[Mapping[str, object]] = {}  # options that we lack, each with the value that asks for nothing
    # Options that change no output, and so are dropped. None drops every unknown option that `neutral` doesn't list.
    ignored: ClassVar[frozenset[str] | None] = frozenset()

    @classmethod
    def parse(cls, data: bytes) -> Self:
        return cls.read(load_json(data))

    @classmethod
    def read(cls, value: object, name: str = "") -> Self:
        try:
            return cls.model_validate(value)
        except UnicodeError:  # Pydantic can't quote half a surrogate pair in its own error.
            raise InputError("the body is not valid Unicode") from None
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            # Pydantic's path also names the member of a union that it tried.
            steps = [str(step) for step in (name, *first["loc"]) if step not in ("", "str", "int", "bool")]
            path = ".".join(step for step in steps if step.isidentifier() or step.isdecimal())
            raise InputError(f"{path or 'the body'}: {first['msg'].removeprefix('Value error, ')}") from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _screen(cls, value: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ValueError("must be a JSON object")
        given = {name: item for name, item in value.items() if item not in (None, [])}
        if cls.ignored is None:
            lacking = given.keys() & cls.neutral.keys()
        else:
            lacking = given.keys() - cls.ignored - {field.alias or name for name, field in cls.model_fields.items()}
        if asked := [name for name in lacking if given[name] not in ({}, "", cls.neutral.get(name))]:
            raise ValueError(f"{min(asked)} is not supported")
        return given


class OpenBody(Body):
    """A body that ignores unknown fields. Agents add some with each release, and to the answers that they send back."""

    ignored = None


def _declared_options() -> dict[str, Any]:
    """Returns a pydantic field for each field of `SamplingParams` that all the APIs name alike."""
    types = get_type_hints(SamplingParams)
    names = [field.name for field in dataclasses.fields(SamplingParams) if field.name not in _SPELT_BY_EACH_API]
    return {name: (types[name] | None, None) for name in names}


if TYPE_CHECKING:  # mypy can't follow a base class that is made at run time.
    _DeclaredOptions = Body
else:
    _DeclaredOptions = pydantic.create_model("_DeclaredOptions", __base__=Body, **_declared_options())


class SamplingBody(_DeclaredOptions):
    """Has a field for each sampling option, taken from `SamplingParams`, which also checks their ranges.

    The fields below are those with a limit or a form of their own over HTTP, and those that a route reads.
    """

    neutral: ClassVar[Mapping[str, object]] = {"best_of": 1}

    n: int = pydantic.Field(1, ge=1)
    sampling_seed: int | None = None  # SGLang's name for `seed`
    logit_bias: dict[str, Any] = pydantic.Field({}, max_length=MAX_LISTED_TOKENS)
    stop: Many[_StopString] = pydantic.Field([], max_length=MAX_STOP_STRINGS)
    stop_token_ids: Many[int] = pydantic.Field([], max_length=MAX_LISTED_TOKENS)
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [] if stop == "" else [stop] if isinstance(stop, str) else stop

    def params(self, limits: HttpOptions, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        """Merges `defaults`, this body's options and those that the API spells in its `own` way. Later ones win."""
        given = {name: getattr(self, name) for name in SamplingBody.model_fields}
        if (seed := given.pop("sampling_seed")) is not None:
            given["seed"] = seed
        # JSON's keys are strings.
        given["logit_bias"] = {int(k) if k.isdecimal() and len(k) < 10 else k: v for k, v in self.logit_bias.items()}
        chosen = {
            name: value for source in (defaults, given, own) for name, value in source.items() if value is not None
        }
        params = SamplingParams(**chosen)
        if constraint := params.constraint:
            check_schema_size(constraint.kind, constraint.text, limits)
        return params


def check_schema_size(name: str, text: str, limits: HttpOptions) -> None:
    if len(text) > limits.max_schema_bytes:
        raise InputError(f"{name} has {len(text)} bytes, and the limit is {limits.max_schema_bytes}")


def check_choices(count: int, limits: HttpOptions) -> None:
    if count > limits.max_choices:
        raise InputError(f"the prompts times n make {count} choices, and the limit is {limits.max_choices}")


def split_batch(name: str, given: object, kinds: tuple[type, ...], described: str) -> tuple[list[Prompt], bool]:
    """Returns the prompts in a field that holds one or a list of them, and whether it was a list."""
    if isinstance(given, list) and all(isinstance(prompt, kinds) for prompt in given):
        return given, True
    if not isinstance(given, str | list) or not isinstance(given, kinds):
        raise InputError(f"{name} must be {described}, or a list of those")
    return [given], False
