"""The target's record of what a drafter has of a request, which may be compressed, and what it has predicted."""

import dataclasses
import math

from spectre_jax.core.draft_messages import DraftJob
from spectre_jax.core.request import Request, common_prefix
from spectre_jax.core.tree import NO_DRAFT, TokenTree

_MIN_KEPT = 64  # A share never keeps fewer, so that a chat template's start and a question's end survive.

# What to ask a drafter for: a request, how many of its tokens to send, draft tokens to assume after those, and steps.
DraftSpec = tuple[Request, int, list[int], int]


@dataclasses.dataclass(frozen=True)
class Cut:
    """The positions from `start` up to `stop` are left out."""

    start: int = 0
    stop: int = 0

    @property
    def skipped(self) -> int:
        return self.stop - self.start

    def kept(self, length: int) -> int:
        """Counts how many of the first `length` tokens the drafter gets."""
        return min(length, self.start) + max(0, length - self.stop)

    def select(self, tokens: list[int], first: int, end: int) -> list[int]:
        """Returns what the drafter gets of `tokens[first:end]`."""
        return tokens[first : min(end, self.start)] + tokens[max(first, self.stop) : end]


@dataclasses.dataclass(frozen=True)
class Compression:
    share: float = 1.0  # of a prompt's tokens to keep
    cap: int | None = None

    def cut(self, prompt_len: int, length: int, room: int) -> Cut:
        """Chooses the cut for a request of `length` tokens, and a drafter that can hold `room` of them."""
        kept = min(prompt_len, max(math.ceil(self.share * prompt_len), _MIN_KEPT), self.cap or prompt_len)
        if kept + length - prompt_len <= room:
            return _middle(prompt_len, kept)
        # A quarter is left to grow into, since each new cut has the drafter read the tail again.
        return _middle(length, room * 3 // 4)


def _middle(length: int, kept: int) -> Cut:
    head = kept // 2
    return Cut(head, length - (kept - head)) if kept < length else Cut()


@dataclasses.dataclass(eq=False, slots=True)
class DraftRequestState:
    """One request as the drafter has it: the context last sent, and the prediction that came back for it.

    Positions are the target's. Only `job` knows that the drafter may get fewer tokens.
    """

    request: Request
    cut: Cut = dataclasses.field(default_factory=Cut)
    sent_at: float = 0.0
    context: list[int] = dataclasses.field(default_factory=list)
    settled: int = 0  # leading tokens of `context` that were committed when it was sent
    prediction: TokenTree = NO_DRAFT
    candidates: TokenTree = NO_DRAFT  # the context after `settled`, followed by the prediction
    probed: bool = False  # whether the prediction is a probe's, and has yet to be scored

    def job(self, committed: int, assumed: list[int], steps: int) -> DraftJob:
        """Returns a job for `steps` draft tokens after the request's first `committed` tokens and then `assumed`."""
        tokens = self.request.sequence.tokens
        keep = min(committed, self.settled)
        if len(self.context) > self.settled:  # Assumed tokens that have since been committed need not be sent again.
            keep = min(committed, common_prefix(self.context, tokens, self.settled))
        new = tokens[keep:committed] + assumed
        self.context[keep:] = new
        self.settled = committed
        self.prediction = self.candidates = NO_DRAFT
        sampling = None if keep else dataclasses.replace(self.request.sampling, skipped=self.cut.skipped)
        if self.cut.stop:
            new = self.cut.select(tokens, keep, committed) + assumed
            keep = self.cut.kept(keep)
        return DraftJob(self.request.id, keep, new, steps, sampling)

    def predict(self, prediction: TokenTree) -> None:
        self.prediction = self.candidates = prediction
        if len(self.context) > self.settled and prediction.tokens:
            self.candidates = prediction.behind(self.context[self.settled :])

    def tip(self) -> int | None:
        """Returns the node of `candidates` that the request has reached, or None if it has rolled back.

        This one rule covers hits, misses, late replies and preemption: a prediction is valid for as long as the
        committed tokens stay inside it.
        """
        return self.candidates.tip(self.request.sequence.tokens[self.settled :])

    def top1_was_right(self) -> bool | None:
        """Tells whether the top-1 token was right. Returns None unless just one token has followed the context."""
        tokens = self.request.sequence.tokens
        if not self.prediction or common_prefix(self.context, tokens, self.settled) != len(self.context):
            return None
        return tokens[-1] == self.prediction.tokens[0] if len(tokens) == len(self.context) + 1 else None

    def score_probe(self, depth: int) -> int | None:
        """Returns how many of a probe's first `depth` tokens were right, once that is known. Otherwise None."""
        if not (self.probed and self.prediction):
            return None
        decoded = self.request.sequence.tokens[len(self.context) :][:depth]
        if len(decoded) < depth:
            return None
        self.probed = False
        return common_prefix(self.prediction.spine(), decoded)
