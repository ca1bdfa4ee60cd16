"""Times the engine's own steps on a model with random weights."""

import dataclasses
import statistics
import time

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.batch import Candidates, Proposal, Source
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import PagedSequence, Request, SamplingMetadata
from spectre_jax.core.tree import TokenTree
from spectre_jax.models.decoder import Decoder
from spectre_jax.platform.defaults import page_size_for
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.runner.sizing import choose_scheduler_config
from spectre_jax.runner.worker import ModelWorker
from spectre_jax.scheduler.scheduler import Scheduler

_GREEDY = SamplingMetadata(SamplingParams(temperature=0), 0)
_REPEATS = 15


def longest_context(batches: tuple[int, ...], context: int, sizes: tuple[int, ...]) -> int:
    """Returns the length that the first request reaches in `step_seconds`, should every draft be accepted."""
    return context + sum(size.bit_length() for size in (1, 1, *sizes)) * (_REPEATS + 1) * len(batches) + max(sizes)


def step_seconds(
    model: Decoder, batches: tuple[int, ...], context: int, sizes: tuple[int, ...]
) -> dict[int, dict[int, float]]:
    """Times steps from dispatch to having the tokens, by batch size and then by the nodes of each request.

    One node is a plain step, and each of `sizes` is the verify of a binary tree. The batch sizes must ascend.
    """
    page_size, longest = (
        page_size_for(EngineOptions(), model.runtime.platform),
        longest_context(batches, context, sizes),
    )
    options = EngineOptions(
        drafter="any:1",
        speculative_num_draft_tokens=max(sizes),
        max_running_requests=max(batches),
        chunked_prefill_size=max(batches),
        max_total_tokens=max(batches) * -(-longest // page_size) * page_size,
        context_length=longest,
    )
    config = choose_scheduler_config(model, options)
    needed = {config.bucket(batch * size) for batch in batches for size in (1, *sizes)}
    config = dataclasses.replace(config, buckets=tuple(sorted(needed)))
    runner = ModelRunner(ModelWorker(ProgramSet(model, config)))
    scheduler = Scheduler(config)

    def timed(nodes: int) -> float:
        tree = TokenTree(tuple(range(1, nodes)), tuple(node // 2 - 1 for node in range(nodes - 1)))
        requests = scheduler.running if tree else []
        trees = [Candidates(each, Source.REMOTE, len(each.sequence.tokens), tree, len(tree), 0.5) for each in requests]
        batch = scheduler.schedule(Proposal(trees, len(trees) * len(tree)), overlapped=False)
        start = time.perf_counter()
        output = runner.collect(runner.dispatch(batch))
        seconds = time.perf_counter() - start
        scheduler.commit(batch, output)
        return seconds

    medians = {}
    for size in batches:
        for index in range(len(scheduler.running), size):  # Their contexts are left as zeros, which take as long.
            scheduler.add(Request(index, PagedSequence([index] * context, context - 1), _GREEDY, longest))
        timed(1)
        turns = [{nodes: timed(nodes) for nodes in (1, *sizes)} for _ in range(_REPEATS)]
        medians[size] = {nodes: statistics.median(turn[nodes] for turn in turns) for nodes in turns[0]}
    return medians
