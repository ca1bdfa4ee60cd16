"""Per-request sampling options."""

import copy
import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from spectre_jax.core.declarations import declarations, option, validate
from spectre_jax.core.errors import InputError, check_int, check_number

MAX_TOP_LOGPROBS = 20
MAX_LISTED_LOGPROBS = 128
MAX_SALT_LENGTH = 1024
_CONSTRAINTS = ("json_schema", "regex", "ebnf")

_flag = functools.partial(option, group="sampling")  # `spectre generate` has a flag for these.
_filter = functools.partial(_flag, model_default=True, implies_sampling=True)


class Constraint(NamedTuple):
    """A schema, regular expression or grammar that the output must follow."""

    kind: str  # the option that gave it
    text: str


# These return copies, so that a caller who reuses a list can't change a running request.
def _stop_strings(name: str, given: object) -> tuple[str, ...]:
    stop = (given,) if isinstance(given, str) else given
    if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
        raise InputError(f"{name} must be a non-empty string or a list of them, not {given!r}")
    return tuple(stop)


def _token_ids(name: str, given: object) -> tuple[int, ...]:
    if not isinstance(given, Sequence):
        raise InputError(f"{name} must be a list of token ids, not {given!r}")
    for token in given:
        check_int(f"a token id in {name}", token, 0)
    return tuple(map(int, given))


def _listed_ids(name: str, given: object) -> tuple[int, ...]:
    if not isinstance(given, Sequence) or len(given) > MAX_LISTED_LOGPROBS:
        raise InputError(f"{name} must be a list of at most {MAX_LISTED_LOGPROBS} token ids")
    return _token_ids(name, given)


def _biases(name: str, given: object) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise InputError(f"{name} must map token ids to numbers, not {given!r}")
    for token, bias in given.items():
        check_int(f"a token id in {name}", token, 0)
        check_number(name, bias, -100, 100)
    return dict(given)


def _schema_text(name: str, schema: object) -> str:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(parsed, Mapping):
            return json.dumps(dict(parsed), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from error
    raise InputError(f"{name} must be a JSON object")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens, and when to stop. No option behaves differently under speculation.

    Logits pass through the penalties, `logit_bias` and any grammar, then `temperature`, `top_k`, `top_p` and `min_p`.
    """

    n: int = option(1, "samples for each prompt", ge=1)
    temperature: float = _flag(
        1.0, "0 is greedy (default: 0, or 1 with a filter or a seed)", "T", ge=0, le=1_000_000, model_default=True
    )
    top_k: int = _filter(-1, "sample from only the K likeliest tokens; -1 or 0 keeps all", "K", ge=-1, le=2**31 - 1)
    top_p: float = _filter(1.0, "sample from the likeliest tokens whose probabilities add up to P", "P", ge=0, le=1)
    min_p: float = _filter(0.0, "drop tokens that are less than P times as likely as the likeliest", "P", ge=0, le=1)
    seed: int | None = _flag(
        None, "gives the same tokens in every mode (default: random)", ge=-(2**63), le=2**64 - 1, implies_sampling=True
    )
    max_new_tokens: int = _flag(128, "the most tokens in an answer", ge=0, flag={"default": 256})
    min_new_tokens: int = option(0, "ban the end-of-text and stop tokens until the answer is this long")
    stop: str | Sequence[str] = _flag(
        (), "end the answer at this text; may be repeated", "TEXT", parse=_stop_strings, flag={"action": "append"}
    )
    stop_token_ids: Sequence[int] = option((), "end the answer at any of these tokens", parse=_token_ids)
    ignore_eos: bool = _flag(False, "go on past the model's end-of-text token")
    no_stop_trim: bool = option(False, "keep the stop string or token in the text")
    skip_special_tokens: bool = option(True, "leave special tokens out of the text")
    frequency_penalty: float = option(0.0, "lowers a token's logit for each time it is in the output", ge=-2, le=2)
    presence_penalty: float = option(0.0, "lowers a token's logit once it is in the output", ge=-2, le=2)
    repetition_penalty: float = option(
        1.0, "scales the logits of tokens seen so far", ge=0.01, le=2, model_default=True
    )
    logit_bias: Mapping[int, float] = option(dict, "added to the logits of these token ids", parse=_biases)
    logprobs: int | None = option(None, "report logprobs, with this many alternatives", ge=0, le=MAX_TOP_LOGPROBS)
    logprobs_mode: str = option("raw", "scaled is after penalties, grammar and temperature", choices=("raw", "scaled"))
    logprob_start_len: int | None = option(None, "also report the prompt's tokens after this position", ge=0)
    token_ids_logprob: Sequence[int] = option((), "report these tokens too, however unlikely", parse=_listed_ids)
    json_schema: str | Mapping[str, Any] | None = option(None, "a schema for the output", parse=_schema_text)
    regex: str | None = option(None, "a regular expression for the output")
    ebnf: str | None = option(None, "a grammar for the output")
    cache_salt: str | None = option(None, "only requests with the same one share cached prefixes and earlier answers")

    def __post_init__(self) -> None:
        validate(self)
        check_int("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens)
        if len(given := [kind for kind in _CONSTRAINTS if getattr(self, kind)]) > 1:
            raise InputError(f"give either {given[0]} or {given[1]}")
        if self.cache_salt and len(self.cache_salt) > MAX_SALT_LENGTH:
            raise InputError(f"cache_salt has {len(self.cache_salt)} characters, and the limit is {MAX_SALT_LENGTH}")
        if self.logprobs is None and (self.token_ids_logprob or self.logprob_start_len is not None):
            object.__setattr__(self, "logprobs", 0)

    @property
    def constraint(self) -> Constraint | None:
        return next((Constraint(kind, text) for kind in _CONSTRAINTS if (text := getattr(self, kind))), None)

    def samples(self) -> list[Self]:
        """Returns the parameters of each of the `n` samples. With a seed, sample i takes seed + i."""
        samples = [copy.copy(self) for _ in range(self.n)]  # `replace` would check and copy every field again.
        for index, sample in enumerate(samples):
            object.__setattr__(sample, "n", 1)
            object.__setattr__(sample, "seed", None if self.seed is None else (self.seed + index) % 2**64)
        return samples


GENERATION_CONFIG_OPTIONS = tuple(name for name, each in declarations(SamplingParams).items() if each.model_default)


def salt_digest(params: SamplingParams) -> bytes:
    """Returns what stands for `cache_salt` in the engine and on the wire. It is empty without one."""
    # JSON allows half a surrogate pair.
    return hashlib.sha256(params.cache_salt.encode(errors="surrogatepass")).digest() if params.cache_salt else b""


def tenant_of(params: SamplingParams) -> bytes:
    """Returns a `PagedSequence.tenant`. It is longer than a page's digest, so that no salt can pose as a prefix."""
    return b"salt " + digest if (digest := salt_digest(params)) else b""
