"""How much load a benchmark applies. A simulation applies the same."""

import dataclasses
import math

from spectre_jax.core.errors import InputError, check_int

WARMUP_TOKENS = 32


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
