"""What the host reads of a step: its tokens and logprobs, and before those the drafts that its grammars must mask."""

import dataclasses
import logging
from typing import Any

import numpy as np

from spectre_jax.core.batch import NO_SOURCE, Batch, RunnerOutput
from spectre_jax.core.errors import SpectreError, first_line
from spectre_jax.core.logprob_table import LogprobTable
from spectre_jax.core.request import Request
from spectre_jax.core.samplers import Sampler
from spectre_jax.core.tree import ROOT, TokenTree
from spectre_jax.runner.programs.inputs import PADDING, LogitRows
from spectre_jax.sampling.logprobs import cut_table
from spectre_jax.sampling.sampler import NOT_FINITE, UNSETTLED

logger = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class PendingStep:
    """A step that the device has been given. Its arrays are the device's, and may not be ready."""

    batch: Batch
    row_bucket: int  # the count that its logit rows are padded to
    special: list[int] = dataclasses.field(default_factory=list)  # sampled, with penalties, a grammar or logprobs
    sampler: Sampler = Sampler.GREEDY
    rows: Any = None  # only if it `awaits_masks`
    result: Any = None  # of `sample`; before that, and for a step that samples nothing, of the pass
    awaits_masks: bool = False
    logprobs: dict[bool, Any] = dataclasses.field(default_factory=dict)  # a table for each of `logprob_kinds`
    prompt_logprobs: list[Any] = dataclasses.field(default_factory=list)  # a table for each block of rows
    errors: dict[int, SpectreError] = dataclasses.field(default_factory=dict)  # of grammars that gave no masks
    local_seconds: float = 0.0  # for which the host waited, to time the local drafter
    local_steps: int = 0  # the depth that it reached then
    blocked_seconds: float = 0.0  # that queueing it took, if its pass had ended by then

    @property
    def ready(self) -> bool:
        return self.result.is_ready()

    @property
    def logprob_kinds(self) -> list[bool]:
        """Lists the values of `needs_raw_logits` among the requests that ask for logprobs."""
        special = (self.batch.sampled[index].sampling for index in self.special)
        return sorted({each.needs_raw_logits for each in special if each.params.logprobs is not None})


def read_output(step: PendingStep) -> RunnerOutput:
    sampled = step.batch.sampled
    scores = _prompt_logprobs(step) if step.batch.scored else {}
    if not sampled:
        return RunnerOutput([], [], [], prompt_logprobs=scores)
    result = np.asarray(step.result)
    chosen, rows = result[0].tolist(), LogitRows._make(result[1:])
    sequences = rows.sequence.tolist()
    output = RunnerOutput([[] for _ in sampled], [0] * len(sampled), [NO_SOURCE] * len(sampled))
    output.prompt_logprobs = scores
    output.local_seconds, output.local_steps = step.local_seconds, step.local_steps
    # Lists, since after a wait for the device each kind of NumPy call costs as much as a hundred rows.
    for index, token in zip(sequences, chosen, strict=True):
        if token >= UNSETTLED:
            (output.not_finite if token == NOT_FINITE else output.unsettled).add(index)
        elif token >= 0:
            output.tokens[index].append(token)
    if step.batch.proposal.candidates or step.batch.proposal.local:
        columns = (rows.source.tolist(), rows.rank.tolist(), rows.prob.view(np.float32).tolist())
        for index, token, source, rank, prob in zip(sequences, chosen, *columns, strict=True):
            if index == PADDING:
                break
            if rank == ROOT:
                output.sources[index] = source
            else:
                output.drafted[index] = rank + 1
                output.nodes.setdefault(index, []).append((source, prob, token >= 0))
    if not step.special:
        return output

    accepted = np.flatnonzero(result[0] >= 0)
    bounds = np.searchsorted(rows.sequence[accepted], np.arange(len(sampled) + 1)).tolist()
    tables = {kind: np.asarray(table)[accepted] for kind, table in step.logprobs.items()}
    for index in step.special:
        sampling = sampled[index].sampling
        if sampling.params.logprobs is not None:
            own = tables[sampling.needs_raw_logits][bounds[index] : bounds[index + 1]]
            output.logprobs[index] = cut_table(own, sampling.params)
        if error := step.errors.get(index) or _grammar_failure(sampled[index], output.tokens[index]):
            output.errors[index] = error
    return output


def _prompt_logprobs(step: PendingStep) -> dict[Request, LogprobTable]:
    table = np.concatenate([np.asarray(block) for block in step.prompt_logprobs])  # Only the last block has padding.
    scores: dict[Request, LogprobTable] = {}
    for span in step.batch.scored:
        own, table = np.split(table, [span.end - span.start])
        scores[span.request] = cut_table(own, span.request.sampling.params)
    return scores


def grammar_masks(
    requests: dict[int, Request], table: Any, vocab_size: int
) -> tuple[list[tuple[int, np.ndarray]], dict[int, SpectreError]]:
    """Returns the logit rows that a grammar restricts, with their masks, and the error of each grammar that failed.

    Keys are indices into `Batch.sampled`. `table` has the step's `LogitRows`, which are ready before its pass starts.
    """
    rows = LogitRows(*np.asarray(table))
    masks: list[tuple[int, np.ndarray]] = []
    errors: dict[int, SpectreError] = {}
    for index, request in requests.items():
        grammar, own = request.sampling.grammar, np.flatnonzero(rows.sequence == index)
        if not (grammar and own.size) or request.finished:
            continue
        root, draft = own[0], own[1:]
        tree = TokenTree(tuple(rows.token[draft].tolist()), tuple((rows.parent[draft] - root - 1).tolist()))
        try:
            by_node = grammar.masks(request.sequence.tokens[request.sampling.prompt_len :], tree)
            if any(32 * len(mask) < vocab_size for mask in by_node.values()):
                raise ValueError("a mask is shorter than the vocabulary")
            masks += [(root + 1 + node, mask) for node, mask in by_node.items()]
        except BaseException as cause:  # A panic in a Rust library is not an `Exception`.
            errors[index] = _explained(cause)
    return masks, errors


def _grammar_failure(request: Request, tokens: list[int]) -> SpectreError | None:
    """Returns why a step's `tokens` can't be trusted to follow the request's grammar, if they can't."""
    try:
        return request.sampling.grammar.failure(tokens) if request.sampling.grammar else None
    except BaseException as cause:
        return _explained(cause)


def _explained(cause: BaseException) -> SpectreError:
    if isinstance(cause, KeyboardInterrupt | SystemExit):
        raise cause
    if isinstance(cause, SpectreError):
        return cause
    logger.error("a request's grammar failed", exc_info=cause)
    return SpectreError(f"the request's grammar failed: {first_line(cause)}")
