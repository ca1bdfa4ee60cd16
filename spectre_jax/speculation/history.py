"""What a target remembers of its latest rounds, for reports. Times are in seconds, on its own clock."""

from typing import NamedTuple

from spectre_jax.speculation.policy.threshold import Mode

REMEMBERED = 4096  # of each kind


class Pass(NamedTuple):
    start: float
    seconds: float
    rows: int  # after padding
    prefill: bool  # whether it read part of a prompt
    mode: Mode
    rollback: float | None  # r, as the rule estimated it
    threshold: float | None  # r*


class RpcRecord(NamedTuple):
    """An order to a drafter, and what the reply said of it."""

    start: float
    seconds: float  # until the reply came
    jobs: int
    width: int  # 0 for chains
    steps: int
    drafting_seconds: float
    reading_seconds: float
    tokens_sent: int
