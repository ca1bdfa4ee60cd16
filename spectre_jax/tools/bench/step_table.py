"""Step times that a sweep measured, in the form in which a simulation takes them."""

import collections
import statistics
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

import pydantic

_Size = Annotated[int, pydantic.Field(ge=1, le=1 << 20)]
_Seconds = Annotated[float, pydantic.Field(ge=0, le=3600)]
_ByBucket = dict[_Size, Annotated[float, pydantic.Field(gt=0, le=3600)]]
_PROMPT_TOKENS_PER_JOB = 16  # A draft request with more than this is taken to hold a prompt.


class StepTable(pydantic.BaseModel):
    max_running: _Size
    prefill_chunk: _Size
    draft_tokens: int = pydantic.Field(ge=2, le=32)
    buckets: list[_Size] = pydantic.Field(min_length=1)
    decode: _ByBucket = pydantic.Field(min_length=1)  # the target's passes, with drafts or without
    prefill: _ByBucket
    chain: _ByBucket  # the drafter's steps
    tree: _ByBucket
    read_token: _Seconds  # for the drafter to read a token of a prompt
    round_trip: _Seconds

    @pydantic.model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not (self.chain or self.tree):
            raise ValueError("no step of the drafter's was timed")
        self.buckets.sort()
        return self

    @classmethod
    def of(cls, sizes: Mapping[str, Any], histories: Iterable[Mapping[str, Any]]) -> Self | None:
        """Returns the median times in these answers of /round_history, or None if nothing was drafted."""
        seconds = collections.defaultdict[str, dict[int, list[float]]](lambda: collections.defaultdict(list))
        trips, reads = [], []
        for history in histories:
            for each in history["passes"]:
                seconds["prefill" if each["prefill"] else "decode"][each["rows"]].append(each["seconds"])
            for each in history["errands"]:
                trips.append(max(0.0, each["seconds"] - each["drafting_seconds"] - each["reading_seconds"]))
                if each["tokens_sent"] > _PROMPT_TOKENS_PER_JOB * each["jobs"]:
                    reads.append(each["reading_seconds"] / each["tokens_sent"])
                if each["steps"] and each["drafting_seconds"]:
                    wanted = each["jobs"] * (each["width"] or 1)
                    bucket = next((size for size in sizes["buckets"] if size >= wanted), sizes["buckets"][-1])
                    kind = "tree" if each["width"] else "chain"
                    seconds[kind][bucket].append(each["drafting_seconds"] / each["steps"])
        if not (seconds["decode"] and (seconds["chain"] or seconds["tree"])):
            return None
        medians = {
            kind: {bucket: statistics.median(times) for bucket, times in sorted(seconds[kind].items())}
            for kind in ("decode", "prefill", "chain", "tree")
        }
        link = {"read_token": statistics.median(reads or [0.0]), "round_trip": statistics.median(trips)}
        return cls.model_validate({**sizes, **medians, **link})
