"""Records of a target's latest passes and draft RPCs, for reports. Times are in seconds, on its own clock."""

from typing import NamedTuple

from spectre_jax.speculation.policy.threshold import Mode

REMEMBERED = 4096  # records of each kind


class Pass(NamedTuple):
    """One forward pass of the target."""

    start: float
    seconds: float
    rows: int  # its tokens, after padding
    prefill: bool  # whether it read part of a prompt
    mode: Mode
    rollback: float | None  # the estimate of r
    threshold: float | None  # r*


class RpcRecord(NamedTuple):
    """One draft request, with the times that its reply reported."""

    start: float
    seconds: float  # until the reply came
    jobs: int
    width: int  # 0 for chains
    steps: int
    drafting_seconds: float
    reading_seconds: float
    tokens_sent: int
