"""What a target and a drafter say to each other. `transport/drafter.proto` documents each field."""

import dataclasses
import math

from spectre_jax.core.request import SamplingMetadata
from spectre_jax.core.tree import TokenTree

MAX_DRAFT_STEPS = 64
MAX_WIDTH = 16  # leaves of one tree that a draft step expands
IDLE_SECONDS = 60.0  # after which a drafter forgets a request that it has heard nothing of


@dataclasses.dataclass(slots=True)  # Frozen, it would take three times as long to make.
class DraftJob:
    """One request's part of a draft request: the change to its context, and how many steps to draft."""

    request_id: int
    keep: int
    tokens: list[int]
    steps: int
    sampling: SamplingMetadata | None  # sent when `keep` is 0


@dataclasses.dataclass(frozen=True)
class Growth:
    """Asks a drafter for trees, and says how wide to grow them and when to stop."""

    width: int
    least_steps: int = 1
    seconds: float = math.inf
    floor: float = 0.0


@dataclasses.dataclass(frozen=True)
class DraftRequest:
    """One round's jobs for one drafter. The proto calls it `Order`."""

    round_id: int
    jobs: list[DraftJob]
    released: list[int]
    growth: Growth | None = None  # None asks for chains


@dataclasses.dataclass(frozen=True)
class DraftReply:
    round_id: int
    drafts: dict[int, TokenTree] = dataclasses.field(default_factory=dict)
    lost: frozenset[int] = frozenset()
    steps: int = 0
    drafting_seconds: float = 0.0
    reading_seconds: float = 0.0
    refused: bool = False
    load: int = 0
