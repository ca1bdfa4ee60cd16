"""Per-request sampling options."""

import copy
import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from spectre_jax.core.errors import InputError, check_choice, check_int, check_number

MAX_TOP_LOGPROBS = 20
MAX_LISTED_LOGPROBS = 128
MAX_SALT_LENGTH = 1024
LOGPROBS_MODES = ("raw", "scaled")
_CONSTRAINTS = ("json_schema", "regex", "ebnf")


class Constraint(NamedTuple):
    """What the output must follow."""

    kind: str  # the option that gave it
    text: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens, and when to stop. No option behaves differently under speculation.

    Logits pass through the penalties, `logit_bias` and any grammar, then `temperature`, `top_k`, `top_p` and `min_p`.
    """

    n: int = 1  # samples for each prompt
    temperature: float = 1.0  # 0 is greedy
    top_k: int = -1  # -1 or 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None draws a fresh one
    max_new_tokens: int = 128
    min_new_tokens: int = 0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    no_stop_trim: bool = False  # Keep the stop string or token in the text.
    skip_special_tokens: bool = True
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    logprobs: int | None = None  # how many of the likeliest tokens to report at each position; None reports nothing
    logprobs_mode: str = "raw"  # "scaled" reports an output token's after penalties, bias, grammar and temperature.
    logprob_start_len: int | None = None  # Also report the prompt's tokens that come after this index.
    token_ids_logprob: Sequence[int] = ()  # tokens to report at each position, however unlikely
    json_schema: str | Mapping[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    cache_salt: str | None = None  # Only requests with the same one share cached prefixes and earlier answers.

    def __post_init__(self) -> None:
        check_int("n", self.n, 1)
        check_number("temperature", self.temperature, 0, 1_000_000)
        check_int("top_k", self.top_k, -1, 2**31 - 1)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            check_int("seed", self.seed, -(2**63), 2**64 - 1)
        check_int("max_new_tokens", self.max_new_tokens, 0)
        check_int("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 2)
        self._check_logprobs()
        self._check_constraint()
        for name in ("ignore_eos", "no_stop_trim", "skip_special_tokens"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if not (self.cache_salt is None or isinstance(self.cache_salt, str)):
            raise InputError(f"cache_salt must be a string, not {type(self.cache_salt).__name__}")
        if self.cache_salt and len(self.cache_salt) > MAX_SALT_LENGTH:
            raise InputError(f"cache_salt has {len(self.cache_salt)} characters, and the limit is {MAX_SALT_LENGTH}")

        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise InputError(f"stop must be a non-empty string or a list of them, not {self.stop!r}")
        if not isinstance(self.stop_token_ids, Sequence):
            raise InputError(f"stop_token_ids must be a list of token ids, not {self.stop_token_ids!r}")
        if not isinstance(self.logit_bias, Mapping):
            raise InputError(f"logit_bias must map token ids to numbers, not {self.logit_bias!r}")
        for token in (*self.stop_token_ids, *self.logit_bias):
            check_int("a token id in stop_token_ids or logit_bias", token, 0)
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, -100, 100)
        # Copied, so that a caller who reuses a list can't change a running request.
        object.__setattr__(self, "stop", tuple(stop))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))

    @property
    def constraint(self) -> Constraint | None:
        return next((Constraint(kind, text) for kind in _CONSTRAINTS if (text := getattr(self, kind))), None)

    def samples(self) -> list[Self]:
        """The parameters of each of the `n` samples. With a seed, sample i takes seed + i."""
        samples = [copy.copy(self) for _ in range(self.n)]  # `replace` would check and copy every field again.
        for index, sample in enumerate(samples):
            object.__setattr__(sample, "n", 1)
            object.__setattr__(sample, "seed", None if self.seed is None else (int(self.seed) + index) % 2**64)
        return samples

    def _check_constraint(self) -> None:
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", _schema_text(self.json_schema))
        for kind in _CONSTRAINTS:
            if not isinstance(getattr(self, kind), str | None):
                raise InputError(f"{kind} must be a string, not {type(getattr(self, kind)).__name__}")
        if len(given := [kind for kind in _CONSTRAINTS if getattr(self, kind)]) > 1:
            raise InputError(f"give either {given[0]} or {given[1]}")

    def _check_logprobs(self) -> None:
        check_choice("logprobs_mode", self.logprobs_mode, LOGPROBS_MODES)
        listed = self.token_ids_logprob
        if not isinstance(listed, Sequence) or len(listed) > MAX_LISTED_LOGPROBS:
            raise InputError(f"token_ids_logprob must be a list of at most {MAX_LISTED_LOGPROBS} token ids")
        for token in listed:
            check_int("a token id in token_ids_logprob", token, 0)
        object.__setattr__(self, "token_ids_logprob", tuple(map(int, listed)))
        if self.logprob_start_len is not None:
            check_int("logprob_start_len", self.logprob_start_len, 0)
        if self.logprobs is not None:
            check_int("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)
        elif listed or self.logprob_start_len is not None:
            object.__setattr__(self, "logprobs", 0)


def salt_digest(params: SamplingParams) -> bytes:
    """What stands for `cache_salt` in the engine and on the wire. Empty without one."""
    # JSON allows half a surrogate pair.
    return hashlib.sha256(params.cache_salt.encode(errors="surrogatepass")).digest() if params.cache_salt else b""


def tenant_of(params: SamplingParams) -> bytes:
    """For `PagedSequence.tenant`. The label makes it longer than a page's digest, so no salt can pose as a prefix."""
    return b"salt " + digest if (digest := salt_digest(params)) else b""


def _schema_text(schema: object) -> str:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(parsed, Mapping):
            return json.dumps(dict(parsed), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"json_schema is not valid JSON: {error}") from error
    raise InputError("json_schema must be a JSON object")
