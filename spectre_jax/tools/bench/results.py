"""The load of a benchmark or a simulation, and what it found. A `Report` is the JSON file that they write."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic

from spectre_jax.config.scheduler import LocalDrafterConfig
from spectre_jax.core.errors import InputError, check_int
from spectre_jax.core.tree import MAX_NODES
from spectre_jax.speculation.gain import Gain

WARMUP_TOKENS = 32

_Size = Annotated[int, pydantic.Field(ge=1, le=1 << 20)]
_Seconds = Annotated[float, pydantic.Field(ge=0, le=3600)]
_ByBucket = dict[_Size, Annotated[float, pydantic.Field(gt=0, le=3600)]]
_PROMPT_TOKENS_PER_JOB = 16  # A draft request with more than this is taken to hold a prompt.

_COLUMNS = {
    "tokens/s": ("throughput",),
    "per device": ("throughput_per_device",),
    "speed-up": ("speed_up",),
    "server's estimate": ("estimated_speed_up",),
    "accepted length": ("accept_length",),
    "first token, ms (p50 / p90 / p99)": ("ttft_p50", "ttft_p90", "ttft_p99"),
    "per token, ms (p50 / p90 / p99)": ("tpot_p50", "tpot_p90", "tpot_p99"),
    "drafter's users, ms per token": ("background_tpot_p50",),
    "their requests unfinished": ("background_unfinished",),
    "KV pool, tokens": ("kv_tokens",),
    "preemptions": ("preemptions",),
    "drafter busy": ("drafter_busy",),
    "speed against measured": ("against_measured",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    max_new_tokens: int = 128  # Every answer runs to this length.
    num_prompts: int | None = None  # in a repeat
    repeats: int = 3
    warmup_requests: int = 1
    request_rate: float | None = None  # Poisson arrivals a second. None sends each as soon as the cap allows.
    temperature: float = 0.0

    def __post_init__(self) -> None:
        check_int("max_new_tokens", self.max_new_tokens, 2)
        check_int("num_prompts", 1 if self.num_prompts is None else self.num_prompts, 1)
        check_int("repeats", self.repeats, 1)
        check_int("warmup_requests", self.warmup_requests, 0)
        if self.request_rate is not None and not self.request_rate > 0:
            raise InputError("request_rate must be above 0")
        if not 0 <= self.temperature < math.inf:
            raise InputError("temperature must be 0 or more")

    def describe(self) -> str:
        arrivals = f", {self.request_rate:g} requests a second" if self.request_rate else ""
        return f"{self.max_new_tokens} new tokens each, at temperature {self.temperature:g}{arrivals}"

    @property
    def warmup(self) -> range:
        return range(self.warmup_requests)

    def turns(self, batches: list[int]) -> dict[int, list[range]]:
        """Returns each repeat's prompt numbers, by batch size. They advance through the dataset, so none is cached."""
        turns, first = {}, self.warmup_requests
        for batch in batches:
            count = max(self.num_prompts or max(4, 2 * batch), batch)
            turns[batch] = [range(first + turn * count, first + (turn + 1) * count) for turn in range(self.repeats)]
            first += self.repeats * count
        return turns

    def prompts_needed(self, batches: list[int]) -> int:
        return self.turns(batches)[batches[-1]][-1].stop


def check_batches(batches: list[int]) -> list[int]:
    for batch in batches:
        check_int("a batch size", batch, 1, 1024)
    return list(dict.fromkeys(batches))


class LocalSteps(pydantic.BaseModel):
    """A drafter on the target's devices."""

    drafter: LocalDrafterConfig
    passes: _ByBucket = pydantic.Field(min_length=1)  # by the requests that it drafts for

    @pydantic.model_validator(mode="after")
    def _can_draft(self) -> Self:
        if self.drafter.width < 1 or (self.drafter.drafts_in_one_pass and self.drafter.block_depth < 1):
            raise ValueError("a local drafter's width and depth must be at least 1")
        return self


class StepTable(pydantic.BaseModel):
    max_running: _Size
    prefill_chunk: _Size
    draft_tokens: int = pydantic.Field(ge=1, le=MAX_NODES)  # 1 if the target didn't speculate
    buckets: list[_Size] = pydantic.Field(min_length=1)
    decode: _ByBucket = pydantic.Field(min_length=1)  # the target's passes, with drafts or without
    prefill: _ByBucket
    chain: _ByBucket  # a remote drafter's steps
    tree: _ByBucket
    read_token: _Seconds  # for the drafter to read a token of a prompt
    round_trip: _Seconds
    local: LocalSteps | None = None
    tree_nodes: Literal[32, 64, 96, 128] = 32
    least_rows: _Size = 1

    @pydantic.model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.draft_tokens == 1 and (self.has_remote or self.local):
            raise ValueError("with a drafter, draft_tokens must be at least 2")
        self.buckets.sort()
        return self

    @property
    def has_remote(self) -> bool:
        return bool(self.chain or self.tree)

    @classmethod
    def of(cls, known: Mapping[str, Any], histories: Iterable[Mapping[str, Any]]) -> Self | None:
        """Returns the median times in these answers of /round_history, or None if nothing was decoded.

        `known` has the table's sizes, and any times of `Contenders.tuned_times`.
        """
        seconds = collections.defaultdict[str, dict[int, list[float]]](lambda: collections.defaultdict(list))
        trips, reads = [], []
        for history in histories:
            for each in history["passes"]:
                if each["mode"] == "plain" or "local" not in known:  # Or it may include the local drafter's time.
                    seconds["prefill" if each["prefill"] else "decode"][each["rows"]].append(each["seconds"])
            for each in history["errands"]:
                trips.append(max(0.0, each["seconds"] - each["drafting_seconds"] - each["reading_seconds"]))
                if each["tokens_sent"] > _PROMPT_TOKENS_PER_JOB * each["jobs"]:
                    reads.append(each["reading_seconds"] / each["tokens_sent"])
                if each["steps"] and each["drafting_seconds"]:
                    wanted = each["jobs"] * (each["width"] or 1)
                    bucket = next((size for size in known["buckets"] if size >= wanted), known["buckets"][-1])
                    kind = "tree" if each["width"] else "chain"
                    seconds[kind][bucket].append(each["drafting_seconds"] / each["steps"])
        medians = {
            kind: {bucket: statistics.median(times) for bucket, times in sorted(seconds[kind].items())}
            for kind in ("decode", "prefill", "chain", "tree")
        }
        medians["decode"] = known.get("decode", {}) | medians["decode"]
        link = {"read_token": statistics.median(reads or [0.0]), "round_trip": statistics.median(trips or [0.0])}
        return cls.model_validate({**known, **medians, **link}) if medians["decode"] else None


@dataclasses.dataclass
class Sample:
    """The times and the output of one request."""

    start: float
    first: float = 0.0  # when its first token came
    end: float = 0.0
    tokens: int = 0
    passes: int | None = None  # the target's forward passes after prefill
    text: str = ""
    error: str | None = None

    def advance(self, now: float, tokens: int) -> None:
        if not self.tokens:
            self.first = now
        self.end, self.tokens = now, tokens


def figures(samples: Sequence[Sample], background: Sequence[Sample] = ()) -> dict[str, float]:
    """Returns the figures of one repeat, in which some request must have succeeded. Times are in milliseconds."""
    good = [sample for sample in samples if not sample.error]
    seconds = max(sample.end for sample in good) - min(sample.start for sample in samples)
    found = {"throughput": sum(sample.tokens for sample in good) / seconds, "failed": len(samples) - len(good)}
    for name, times in (
        ("ttft", [sample.first - sample.start for sample in good]),
        ("tpot", _token_times(good)),
        ("background_tpot", _token_times(background)),
    ):
        found |= {f"{name}_p{rank}": 1e3 * float(np.percentile(times, rank)) for rank in (50, 90, 99) if times}
    if verified := [sample for sample in good if sample.passes]:
        # SGLang's `spec_accept_length` also counts the token that prefill gives, and so is a little higher.
        found["accept_length"] = sum(each.tokens - 1 for each in verified) / sum(each.passes or 0 for each in verified)
    if background:
        found["background_failed"] = sum(1 for sample in background if sample.error)
    return found


def speculation_figures(before: Mapping[str, Any], after: Mapping[str, Any], tokens: int) -> dict[str, float]:
    """Returns the figures that an engine's `Status` gives, from before and after it produced a repeat's `tokens`."""
    if not (before.get("accepted_tokens") and after.get("estimated_speed_up")):  # It isn't ours, or doesn't speculate.
        return {}
    gained = {name: count - before["accepted_tokens"][name] for name, count in after["accepted_tokens"].items()}
    found = {f"accepted_from_{name}": count / tokens for name, count in gained.items()}
    earlier, later = (Gain(each["decode_seconds"], each["plain_decode_seconds"]) for each in (before, after))
    speed_up = later.since(earlier).speed_up
    return found | ({"estimated_speed_up": speed_up} if speed_up else {})


def _token_times(samples: Sequence[Sample]) -> list[float]:
    return [(each.end - each.first) / (each.tokens - 1) for each in samples if each.tokens > 1 and not each.error]


class Figure(pydantic.BaseModel):
    repeats: list[float] = pydantic.Field(min_length=1)

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def mean(self) -> float:
        return statistics.fmean(self.repeats)

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def stdev(self) -> float | None:
        return statistics.stdev(self.repeats) if len(self.repeats) > 1 else None


class Run(pydantic.BaseModel):
    """The figures of one mode at one batch size."""

    mode: str
    batch: int = pydantic.Field(ge=1)
    figures: dict[str, Figure] = {}
    history: dict[str, Any] | None = None  # of the last repeat, as /round_history gives it
    example: tuple[str, str] | None = None  # a prompt and its output
    errors: list[str] = []
    warnings: list[str] = []  # for figures that are complete, but may not measure what was meant

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def add(self, found: Mapping[str, float], history: dict[str, Any] | None = None) -> None:
        for name, value in found.items():
            self.figures[name] = Figure(repeats=[*(self.figures[name].repeats if name in self.figures else ()), value])
        self.history = history


class Report(pydantic.BaseModel):
    format: Literal[1]
    kind: Literal["measured", "simulated"]
    about: dict[str, str]
    method: Method
    settings: dict[str, Annotated[int | float, pydantic.Field(ge=0)]] = {}  # the flags that a simulation must share
    runs: list[Run] = []
    step_times: StepTable | None = None

    def find(self, mode: str, batch: int) -> Run | None:
        return next((run for run in self.runs if (run.mode, run.batch) == (mode, batch) and run.figures), None)

    def add_speed_ups(self) -> None:
        """Adds each run's speed-up over plain decoding, repeat by repeat, since a repeat's prompts are the same."""
        for run in self.runs:
            if run.figures and (plain := self.find("plain", run.batch)):
                pairs = zip(run.figures["throughput"].repeats, plain.figures["throughput"].repeats, strict=False)
                run.figures["speed_up"] = Figure(repeats=[ours / theirs for ours, theirs in pairs])


def table(report: Report) -> list[list[str]]:
    """Returns a heading, and a row for each run. A figure is the mean of its repeats ± their standard deviation."""
    runs = [run for run in report.runs if run.figures]
    columns = {title: names for title, names in _COLUMNS.items() if any(names[0] in run.figures for run in runs)}
    rows = [[str(run.batch), run.mode, *(_cell(run, names) for names in columns.values())] for run in runs]
    return [["batch", "mode", *columns], *rows]


def as_text(report: Report) -> str:
    rows = table(report)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    about = [f"{name}: {value}" for name, value in report.about.items()]
    return "\n".join([*about, "", *lines, "", footnote(report), *warnings(report)])


def warnings(report: Report) -> list[str]:
    return [f"WARNING: {run.mode}, batch {run.batch}: {each}" for run in report.runs for each in run.warnings]


def footnote(report: Report) -> str:
    if report.kind == "simulated":
        return "All of these figures are SIMULATED. No model ran."
    fewest = min(len(run.figures["throughput"].repeats) if run.figures else 0 for run in report.runs)
    if fewest < report.method.repeats:
        return f"Measured, but CUT SHORT: some rows are missing, or have fewer than {report.method.repeats} repeats."
    return f"Measured: the mean ± the standard deviation of {fewest} repeat(s)."


def _cell(run: Run, names: tuple[str, ...]) -> str:
    return " / ".join(_figure(run.figures[name]) for name in names) if names[0] in run.figures else "-"


def _figure(figure: Figure) -> str:
    digits = 2 if figure.mean < 10 else 1 if figure.mean < 100 else 0
    return f"{figure.mean:.{digits}f}" + (f"±{figure.stdev:.{digits}f}" if figure.stdev else "")
