"""What an engine is doing, for /metrics and /server_info."""

import dataclasses

from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.remote.session import DrafterStatus
from spectre_jax.speculation.worker.drafter import LendingStatus


@dataclasses.dataclass(frozen=True, kw_only=True)
class Status:
    running: int
    waiting: int
    waiting_tokens: int  # in the prompts of those that wait
    passes: int  # for its own requests, so far
    weight_version: str
    kv_tokens_used: int
    kv_tokens: int
    preemptions: int
    rounds: dict[Mode, int]
    mode: Mode  # of the latest round
    threshold: float | None  # the latest r*
    wanted_drafts: int  # requests in speculative rounds, so far
    rolled_back: int  # those that began the round without a draft
    looked_up: int  # drafts that prompt lookup has given
    undrafted: int  # times that a request went through a speculative round with no draft from any source
    drafted_tokens: dict[str, int]  # by source
    accepted_tokens: dict[str, int]
    draft_tokens: int  # γ, in the latest round
    branches: int  # in the latest round
    waited_seconds: float  # for drafts, so far
    drafters: list[DrafterStatus]
    lending: LendingStatus
