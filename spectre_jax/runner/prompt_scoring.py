"""The host's side of prompt logprobs.

They are computed a block of rows at a time, by the programs that serve sampled rows. So the logits that the device
holds are never more than a verify's, however long the chunk.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Call, ScoredSpan
from spectre_jax.core.logprob_table import LogprobTable
from spectre_jax.core.request import Request
from spectre_jax.runner.step_inputs import LogitRows
from spectre_jax.runner.warm_up import NO_BUFFER
from spectre_jax.sampling.logprobs import cut_table

_SLOT_ROW = 1 + LogitRows._fields.index("slot")  # in the result of `sample`


def scoring_calls(spans: Sequence[ScoredSpan], nodes: int, config: SchedulerConfig) -> Iterator[Call]:
    """For a pass in the bucket `nodes`. Each block ends with a call of `logprobs`."""
    places = np.concatenate([span.from_last - np.arange(span.end - span.start) for span in spans])
    tokens = np.concatenate([span.request.sequence.tokens[span.start + 1 : span.end + 1] for span in spans])
    slots = np.concatenate([np.full(span.end - span.start, span.slot) for span in spans])
    for first in range(0, len(places), config.verified_rows):
        block = slice(first, first + config.verified_rows)
        count = len(places[block])
        size = config.coarse_bucket(count)
        picked = np.zeros(config.scored_rows, np.int32)
        picked[:count] = places[block]
        result = np.zeros((1 + len(LogitRows._fields), size), np.int32)
        result[0, :count] = tokens[block]
        result[_SLOT_ROW, :count] = slots[block]
        yield Call("pick", config.kept_nodes(nodes), picked)
        yield Call("logits", size, NO_BUFFER)
        yield Call("logprobs", size, result.ravel())


def read_scores(spans: Sequence[ScoredSpan], blocks: list[Any]) -> dict[Request, LogprobTable]:
    """`blocks` has the results of `logprobs`. Only the last can have padding."""
    table = np.concatenate([np.asarray(block) for block in blocks])
    scores: dict[Request, LogprobTable] = {}
    for span in spans:
        own, table = np.split(table, [span.end - span.start])
        scores[span.request] = cut_table(own, span.request.sampling.params)
    return scores
