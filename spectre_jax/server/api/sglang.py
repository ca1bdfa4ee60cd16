"""SGLang's `/generate`."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import pydantic

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import Logprob
from spectre_jax.frontend.generation import Generation
from spectre_jax.frontend.jobs import PreparedPrompt, encode_prompt, naming_prompt
from spectre_jax.server.api.bodies import (
    UNLIMITED,
    Body,
    Many,
    RequestId,
    SamplingBody,
    TopCount,
    check_choices,
    split_batch,
)
from spectre_jax.server.call import Exchange
from spectre_jax.server.http.wire import Json
from spectre_jax.server.service import Service

_LOGPROB_DEFAULTS = {"logprobs_mode": "scaled"}  # as in SGLang, whose trainers want the sampling policy's logprobs


class _Sampling(SamplingBody):
    ignored = frozenset({"spaces_between_special_tokens", "stream_interval"})

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_unlimited(cls, value: Any) -> Any:
        """Reads `max_new_tokens: null` as no limit. It is SGLang's one `null` that doesn't mean the default."""
        unlimited = isinstance(value, dict) and value.get("max_new_tokens", 0) is None
        return value | {"max_new_tokens": UNLIMITED} if unlimited else value


class _GenerateBody(Body):
    neutral: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(("return_hidden_states", "return_routed_experts", "return_bytes", "return_entropy"), False),
        **{"require_reasoning": False, "background": False, "routed_experts_start_len": 0},
    }
    ignored = frozenset(
        {"model", "log_metrics", "no_logs", "custom_labels", "conversation_id", "routing_key", "priority"}
    )

    text: Any = None
    input_ids: Any = None
    stream: bool = False
    return_text_in_logprobs: bool = False
    # Each of these is one value for all the prompts, or a list with one for each.
    sampling_params: Any = pydantic.Field({})
    rid: RequestId | Many[RequestId] | None = None
    cache_salt: str | Many[str] | None = None
    return_logprob: bool | Many[bool] = False
    top_logprobs_num: TopCount | Many[TopCount] = 0
    logprob_start_len: int | Many[int] = -1
    token_ids_logprob: Many[Any] = pydantic.Field([])


class Generate(Exchange):
    is_cumulative: ClassVar[bool] = True

    def __init__(self, data: bytes, service: Service) -> None:
        self._arrival = time.monotonic()
        served, body = service.loaded(), _GenerateBody.parse(data)
        if (body.text is None) == (body.input_ids is None):
            raise InputError("give either text or input_ids")
        if body.text is not None:
            prompts, batched = split_batch("text", body.text, (str,), "a string")
        else:
            prompts, batched = split_batch("input_ids", body.input_ids, (list,), "a list of ids")
        check_choices(len(prompts), service.options)

        def each(name: str, value: Any) -> list[Any]:
            if isinstance(value, list) and len(value) != len(prompts):
                raise InputError(f"there are {len(prompts)} prompts but {len(value)} {name}")
            return value if isinstance(value, list) else [value] * len(prompts)

        self.id = body.rid if isinstance(body.rid, str) else uuid.uuid4().hex
        rids = [f"{self.id}_{i}" for i in range(len(prompts))] if batched else [self.id]
        if isinstance(body.rid, list):
            rids = each("rid", body.rid)
        listed = body.token_ids_logprob
        is_nested = any(isinstance(ids, list) for ids in listed)
        columns = zip(
            each("sampling_params", body.sampling_params),
            each("cache_salt", body.cache_salt),
            each("return_logprob", body.return_logprob),
            each("top_logprobs_num", body.top_logprobs_num),
            each("logprob_start_len", body.logprob_start_len),
            each("token_ids_logprob", listed) if is_nested else [listed] * len(prompts),
            strict=True,
        )
        self.prompts = []
        self._is_named_by_client = body.rid is not None
        self._ids: list[tuple[str, str]] = []  # of each generation's prompt, and of the generation
        for index, (options, salt, wanted, top, start, ids) in enumerate(columns):
            with naming_prompt(index, len(prompts)):
                sampling = _Sampling.read(options, "sampling_params")
                check_choices(len(self._ids) + sampling.n, service.options)
                own = {"max_new_tokens": sampling.max_new_tokens, "min_new_tokens": sampling.min_new_tokens}
                if wanted:
                    own |= {
                        "logprobs": top,
                        "logprob_start_len": None if start < 0 else start,
                        "token_ids_logprob": ids,
                    }
                params = sampling.params(service.options, _LOGPROB_DEFAULTS if wanted else {}, cache_salt=salt, **own)
                self.prompts.append(PreparedPrompt(encode_prompt(served, prompts[index]), params))
            rid = rids[index]
            self._ids += [(rid, f"{rid}_{i}" if params.n > 1 else rid) for i in range(params.n)]

        self.stream = body.stream
        self._listed = batched or self.size > 1
        self._speculates = served.options.speculation.enabled
        self._tokenizer = served.tokenizer if body.return_text_in_logprobs else None

    def answer(self, generations: Sequence[Generation]) -> Json | list[Json]:
        answers = [self._render(generation) for generation in generations]
        return answers if self._listed else answers[0]

    def events(self, advanced: Generation, generations: Sequence[Generation]) -> Iterator[Json]:
        yield self._render(advanced) | ({"index": advanced.index} if self._listed else {})

    def _names(self, index: int) -> tuple[Sequence[str], Sequence[str]]:
        names = (self.id, *self._ids[index])
        return ((), names) if self._is_named_by_client else (names, ())

    def _render(self, generation: Generation) -> Json:
        """Returns the whole answer so far, which is also what each event of a stream holds."""
        meta: Json = {
            "id": self._ids[generation.index][1],
            "finish_reason": _finish_reason(generation),
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": len(generation.output_ids),
            "cached_tokens": generation.cached_tokens,
            "weight_version": generation.weight_version,
        }
        if generation.finish_reason:
            meta["e2e_latency"] = time.monotonic() - self._arrival
        if generation.params.logprobs is not None:
            meta |= self._logprobs("input", generation.scored_prompt, generation.params)
            meta |= self._logprobs("output", generation.scored_output, generation.params)
        if self._speculates:
            meta |= _speculation(generation)
        return {"text": generation.stream.text, "output_ids": generation.output_ids, "meta_info": meta}

    def _logprobs(
        self, side: str, scored: Callable[[], Iterator[tuple[int, Logprob | None]]], params: SamplingParams
    ) -> Json:
        entry = self._entry
        lists: Json = {f"{side}_token_logprobs": (entry(token, own.value if own else None) for token, own in scored())}
        if params.logprobs:
            lists[f"{side}_top_logprobs"] = (own and [entry(*one) for one in own.top] for _, own in scored())
        if params.token_ids_logprob:
            lists[f"{side}_token_ids_logprobs"] = (own and [entry(*one) for one in own.listed] for _, own in scored())
        return lists

    def _entry(self, token: int, logprob: float | None) -> tuple[float | None, int, str | None]:
        return logprob, token, self._tokenizer.token_bytes(token).decode(errors="replace") if self._tokenizer else None


def _finish_reason(generation: Generation) -> Json | None:
    match generation.finish_reason:
        case "stop":
            return {"type": "stop", "matched": generation.matched}
        case "length":
            return {"type": "length", "length": len(generation.output_ids)}
        case "abort":
            return {"type": "abort", "message": "Aborted"}
    return None


def _speculation(generation: Generation) -> Json:
    accepted = generation.accepted
    return {
        "spec_verify_ct": generation.passes,
        "spec_accept_length": len(generation.output_ids) / max(1, generation.passes),
        "spec_accept_rate": sum(accepted) / max(1, generation.drafted),
        "spec_accept_token_num": sum(accepted),
        "spec_draft_token_num": generation.drafted,
        "spec_accept_histogram": [accepted.count(length) for length in range(max(accepted, default=-1) + 1)],
    }
