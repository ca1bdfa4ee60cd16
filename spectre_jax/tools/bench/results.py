"""What a benchmark or a simulation found. A `Report` is the JSON file that they write."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from spectre_jax.tools.bench.method import Method
from spectre_jax.tools.bench.step_table import StepTable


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
