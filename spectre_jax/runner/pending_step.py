"""A step on the device, and how its results are read."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from spectre_jax.core.batch import NO_SOURCE, Batch, RunnerOutput, VerifiedNodes
from spectre_jax.core.errors import SpectreError
from spectre_jax.core.tree import ROOT
from spectre_jax.runner.grammar_masks import grammar_failure
from spectre_jax.runner.prompt_scoring import read_scores
from spectre_jax.runner.step_inputs import NOT_FINITE, PADDING, LogitRows
from spectre_jax.sampling.logprobs import cut_table


@dataclasses.dataclass(slots=True)
class PendingStep:
    """A step that the device has been given. Its arrays are the device's, and may not be ready."""

    batch: Batch
    special: list[int]  # the sampled requests with penalties, a grammar or logprobs
    rows: Any
    result: Any  # of `sample`; before that, and for a step that samples nothing, of `forward`
    awaits_masks: bool = False
    logprobs: dict[bool, Any] = dataclasses.field(default_factory=dict)  # a table for each `needs_raw_logits`
    prompt_logprobs: list[Any] = dataclasses.field(default_factory=list)  # a table for each block of rows
    errors: dict[int, SpectreError] = dataclasses.field(default_factory=dict)  # of grammars that gave no masks
    local_seconds: float = 0.0  # for which the host waited, to time the local source

    @property
    def ready(self) -> bool:
        return self.result.is_ready()


def read_output(step: PendingStep) -> RunnerOutput:
    sampled = step.batch.sampled
    scores = read_scores(step.batch.scored, step.prompt_logprobs) if step.batch.scored else {}
    if not sampled:
        return RunnerOutput([], [], [], prompt_logprobs=scores)
    result = np.asarray(step.result)
    chosen, *fields = result[:, : np.count_nonzero(result[1] != PADDING)]
    rows, accepted = LogitRows(*fields), chosen >= 0
    tokens = chosen[accepted].tolist()
    ends = np.bincount(rows.sequence[accepted], minlength=len(sampled)).cumsum().tolist()
    spans = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))
    in_draft = rows.rank != ROOT
    sources = np.full(len(sampled), NO_SOURCE)
    sources[rows.sequence] = rows.source
    drafted = np.bincount(rows.sequence[in_draft], minlength=len(sampled))
    output = RunnerOutput([tokens[span] for span in spans], drafted.tolist(), sources.tolist())
    output.prompt_logprobs = scores
    output.local_seconds = step.local_seconds
    if step.batch.proposal.candidates or step.batch.proposal.local:
        columns = (rows.source, rows.rank, rows.prob.view(np.float32), accepted)
        output.nodes = VerifiedNodes(*(column[in_draft] for column in columns))

    for index in rows.sequence[chosen == NOT_FINITE].tolist():
        output.tokens[index].pop()
        output.not_finite.add(index)

    tables = {anew: np.asarray(table)[np.flatnonzero(accepted)] for anew, table in step.logprobs.items()}
    for index in step.special:
        sampling = sampled[index].sampling
        if sampling.params.logprobs is not None:
            output.logprobs[index] = cut_table(tables[sampling.needs_raw_logits][spans[index]], sampling.params)
        if error := step.errors.get(index) or grammar_failure(sampled[index], output.tokens[index]):
            output.errors[index] = error
    return output
