"""Turns the scheduler's batches into calls of the compiled programs."""

import collections
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from spectre_jax.core.batch import (
    Batch,
    Call,
    CatchUp,
    DraftNode,
    Expansion,
    LocalDraft,
    Move,
    Proposal,
    RunnerOutput,
    TopTokens,
)
from spectre_jax.core.params import MAX_LISTED_LOGPROBS
from spectre_jax.core.request import PagedSequence, SamplingMetadata
from spectre_jax.runner.programs import inputs, local, passes, remote, requests, sampling, selection
from spectre_jax.runner.results import PendingStep, grammar_masks, read_output
from spectre_jax.runner.worker import SWAP_WEIGHTS, ModelWorker
from spectre_jax.sampling.masks import mask_chunks
from spectre_jax.sampling.penalties import pack_loads

_TIMED_STEPS = 4  # of the local drafter, in one call

Results = dict[str, list[Any]]  # by program, in the order of the calls


class ModelRunner:
    """The device runs calls in the order in which they are made. The caller has reserved the pages."""

    def __init__(self, worker: ModelWorker, announce: Callable[[Sequence[Call]], None] = lambda _: None) -> None:
        """`announce` passes calls on to the other hosts, as one message."""
        self.worker = worker
        self.scheduler_config = config = worker.programs.config
        self._programs = worker.programs
        self._announce = announce
        self._listed = np.zeros((config.max_running, MAX_LISTED_LOGPROBS), np.int32)  # by request index

    def dispatch(self, batch: Batch) -> PendingStep:
        """Queues a step, and waits only if its local draft is to be timed.

        If the step `awaits_masks`, `sample` must be the next to queue anything.
        """
        config, proposal = self.scheduler_config, batch.proposal
        calls = list(self._start_requests(batch)) if batch.admitted or batch.new_pages else []
        if batch.copies.before:
            calls += self._copy(batch.copies.before)
        if proposal.candidates:
            trees = config.candidate_bucket(len(proposal.candidates))
            calls.append(selection.select.call(trees, selection.pack_proposal(proposal, trees, config)))
        step = PendingStep(batch, config.coarse_bucket(batch.num_rows))
        step.special = [index for index, request in enumerate(batch.sampled) if request.sampling.special]
        if proposal.local and proposal.local.timed:
            self._run(calls)
            step.local_seconds, calls = self._time_local_draft(batch), []
        elif config.local:
            calls += self._draft_locally(batch)

        size = config.bucket(batch.num_nodes)
        calls += [inputs.prepare.call(size, inputs.pack_step(batch, size, config)), *self._forward(size)]
        if batch.sampled:
            calls.append(passes.logits.call(step.row_bucket))
        if step.special:
            special = [batch.sampled[index].sampling for index in step.special]
            if any(each.penalized for each in special):
                calls.append(sampling.penalize.call(step.row_bucket))
            step.awaits_masks = any(each.grammar for each in special)
        if not step.awaits_masks:
            calls += self._finish(step)
        results = self._run(calls)
        (step.rows,), (step.result,) = results[inputs.prepare.name], results[self._programs.passes[size][-1].name]
        self._fetch(step, results)
        return step

    def sample(self, step: PendingStep) -> None:
        """Queues the rest of a step. A grammar's masks need the tokens of every earlier step to be committed."""
        self._fetch(step, self._run(list(self._finish(step))))
        step.awaits_masks = False

    def wait(self, step: PendingStep) -> None:
        step.result.block_until_ready()
        if step.prompt_logprobs:
            step.prompt_logprobs[-1].block_until_ready()

    def collect(self, step: PendingStep) -> RunnerOutput:
        return read_output(step)

    def _run(self, calls: Sequence[Call]) -> Results:
        """The other hosts hear of all the calls first, since any of them may wait in a collective."""
        results = collections.defaultdict(list)
        if calls:
            self._announce(calls)
        for call, result in zip(calls, self.worker.run(calls), strict=True):
            if result is not None:
                results[call.program].append(result)
        return results

    def _start_requests(self, batch: Batch) -> Iterator[Call]:
        """Uploads the step's new pages and requests, with the penalties and listed token ids of any that has them."""
        for buffer in requests.pack_updates(batch.admitted, batch.new_pages, self.scheduler_config):
            yield requests.update.call(0, buffer)
        for request in batch.admitted:
            for buffer in pack_loads(request) if request.sampling.penalized else ():
                yield sampling.load_penalties.call(0, buffer)
            if listed := request.sampling.params.token_ids_logprob:
                self._listed[request.index, : len(listed)] = listed
        if any(request.sampling.params.token_ids_logprob for request in batch.admitted):
            yield sampling.set_listed.call(0, self._listed.flatten())

    def _forward(self, size: int) -> list[Call]:
        return [program.call(size) for program in self._programs.passes[size]]

    def _commit(self, size: int) -> list[Call]:
        return [program.call(size) for program in self._programs.commits]

    def _finish(self, step: PendingStep) -> Iterator[Call]:
        """Yields all that follows a step's logits and penalties."""
        config, batch, proposal = self.scheduler_config, step.batch, step.batch.proposal
        if batch.sampled:
            yield from self._sample(step, step.row_bucket)
        if batch.scored:  # It replaces the step's logits, so it comes after all that reads those.
            yield from self._score_prompts(batch)
        # An accepted chain lies where plain decoding would have put it already.
        if proposal.max_fan > 1 and (proposal.local or not all(each.tree.is_chain for each in proposal.candidates)):
            yield from self._commit(step.row_bucket) if batch.sampled else ()
        # The drafter comes last, so that the step's tokens don't wait for it.
        if config.extends_every_step:
            yield local.local_extend.call(config.bucket(batch.num_nodes), local.pack_next_token(batch.prefills))
        elif config.catches_up and (chunks := [chunk for chunk in batch.prefills if chunk.end > chunk.start]):
            size = config.coarse_bucket(sum(chunk.end - chunk.start for chunk in chunks))
            yield local.local_catch_up.call(size, local.pack_chunks(chunks, size, config))
        if batch.copies.after:
            yield from self._copy(batch.copies.after)

    def _sample(self, step: PendingStep, size: int) -> Iterator[Call]:
        if step.awaits_masks:
            special = {index: step.batch.sampled[index] for index in step.special}
            vocab_size = self.scheduler_config.vocab_size
            masks, step.errors = grammar_masks(special, step.rows, vocab_size)
            yield from (sampling.mask.call(size, buffer) for buffer in mask_chunks(masks, size, vocab_size))
        yield sampling.sample.call(size)
        for needs_raw_logits in step.logprob_kinds if step.special else ():
            if needs_raw_logits:
                yield passes.logits.call(size)
            yield sampling.logprobs.call(size)

    def _score_prompts(self, batch: Batch) -> Iterator[Call]:
        """Prompt logprobs go a block at a time, so the device never holds more logits than in a verify."""
        config, spans = self.scheduler_config, batch.scored
        from_last = np.concatenate([span.from_last - np.arange(span.end - span.start) for span in spans])
        tokens = np.concatenate([span.request.sequence.tokens[span.start + 1 : span.end + 1] for span in spans])
        indices = np.concatenate([np.full(span.end - span.start, span.request_index) for span in spans])
        for first in range(0, len(tokens), config.verified_rows):
            block = slice(first, first + config.verified_rows)
            size, picked = config.coarse_bucket(len(tokens[block])), np.zeros(config.scored_rows, np.int32)
            picked[: len(tokens[block])] = from_last[block]
            yield passes.pick.call(config.kept_nodes(config.bucket(batch.num_nodes)), picked)
            yield passes.logits.call(size)
            yield sampling.set_result.call(size, sampling.pack_prompt_rows(tokens[block], indices[block], size))
            yield sampling.logprobs.call(size)

    def _fetch(self, step: PendingStep, results: Results) -> None:
        """Starts to copy to the host what `collect` will read."""
        if sampled := results[sampling.sample.name]:
            step.result = sampled[0]
            step.result.copy_to_host_async()
        if tables := results[sampling.logprobs.name]:
            for table in tables:
                table.copy_to_host_async()
            step.logprobs = dict(zip(step.logprob_kinds, tables, strict=False))
            step.prompt_logprobs = tables[len(step.logprobs) :]

    def _copy(self, moves: list[Move]) -> Iterator[Call]:
        """Copies KV between requests, in the target's cache and in the local drafter's."""
        config, size = self.scheduler_config, self.scheduler_config.most_moves
        for start in range(0, len(moves), size):
            yield passes.set_moves.call(size, passes.pack_moves(moves[start : start + size], size, config))
            yield from self._commit(size)
            if config.local:
                yield local.local_compact.call(size)

    def _draft_locally(self, batch: Batch, count: int = 0) -> Iterator[Call]:
        config = self.scheduler_config
        for catch_up in batch.catch_ups:
            size = config.coarse_bucket(catch_up.num_nodes)
            yield local.local_catch_up.call(size, local.pack_catch_up(catch_up, size, config))
        if draft := batch.proposal.local:
            count = count or config.local_bucket(len(draft.requests))
            yield local.local_draft.call(count, local.pack_local_draft(batch.proposal, draft, count, config))

    def _time_local_draft(self, batch: Batch, count: int = 0) -> float:
        start = time.perf_counter()
        (drafts,) = self._run(list(self._draft_locally(batch, count)))[local.local_draft.name]
        drafts.counts.block_until_ready()
        return time.perf_counter() - start

    # Drafting for remote targets.

    def prefill(self, chunks: dict[PagedSequence, int]) -> None:
        """Computes the KV of so many of each sequence's next tokens."""
        size = self.scheduler_config.bucket(sum(chunks.values()))
        upload = remote.set_inputs.call(size, remote.pack_prefill(chunks, size, self.scheduler_config))
        calls = [upload, *self._forward(size)]
        self._run(calls)[calls[-1].program][0].block_until_ready()

    def grow(self, expansions: list[Expansion]) -> list[TopTokens]:
        """Returns the draft tokens that may follow each node."""
        config, count = self.scheduler_config, sum(len(expansion.nodes) for expansion in expansions)
        size, rows = config.bucket(count), config.coarse_bucket(count)
        calls = [remote.set_inputs.call(size, remote.pack_expansions(expansions, size, config)), *self._forward(size)]
        calls += [passes.logits.call(rows), remote.top_tokens.call(rows, remote.pack_sampling(expansions, rows))]
        tokens, probs = np.asarray(self._run(calls)[remote.top_tokens.name][0])[:, :count]
        pairs = zip(tokens.tolist(), probs.view(np.float32).tolist(), strict=True)
        return [list(zip(*pair, strict=True)) for pair in pairs]

    def draft(self, jobs: list[tuple[PagedSequence, SamplingMetadata, int]]) -> list[list[int]]:
        """Continues each sequence, which has one uncomputed token, by a chain of its number of steps, at least one."""
        config, programs = self.scheduler_config, self._programs
        rows = config.coarse_bucket(len(jobs))
        longest_first = sorted(jobs, key=lambda job: -job[2])  # A ragged batch has its padding at the end.
        roots = [Expansion(each, own, 1.0, [DraftNode(each.tokens[-1], 0, 0, 1)]) for each, own, _ in longest_first]
        calls = [remote.set_inputs.call(rows, remote.pack_expansions(roots, rows, config))]
        lengths, whole, extend = [job[2] for job in longest_first], programs.draft_chains, programs.extend_chains
        if rows in whole.buckets(config):
            calls.append(whole.call(rows, remote.pack_sampling(roots, rows, lengths)))
            by_depth = self._run(calls)[whole.name][0]
        else:
            for depth in range(lengths[0]):
                calls += [*self._forward(rows), passes.logits.call(rows)]
                calls.append(extend.call(rows, remote.pack_sampling(roots, rows, lengths, depth)))
            by_depth = self._run(calls)[extend.name]
        chains = dict(zip((root.sequence for root in roots), np.asarray(by_depth).T.tolist(), strict=False))
        return [chains[sequence][:steps] for sequence, _, steps in jobs]

    def move(self, moves: list[Move]) -> None:
        """Moves KV within the cache. No move may read what an earlier one writes."""
        config, calls = self.scheduler_config, []
        for start in range(0, len(moves), config.scored_rows):
            chunk = moves[start : start + config.scored_rows]
            size = config.coarse_bucket(len(chunk))
            calls += [passes.set_moves.call(size, passes.pack_moves(chunk, size, config)), *self._commit(size)]
        self._run(calls)

    # Start-up and weight updates.

    def swap_weights(self) -> None:
        """Every host's worker must have the new ones staged."""
        self._run([SWAP_WEIGHTS])

    def warm_up(self) -> None:
        """Runs every program, so that a lack of memory shows now, and no request pays for a first call."""
        for call in self._programs.warm_up_calls():
            jax.block_until_ready(self._run([call])[call.program])
        self.worker.wait()

    def time_passes(self) -> dict[int, float]:
        """Returns the seconds of an idle step, for each bucket that a verify can have. Call it after `warm_up`."""
        config, timed = self.scheduler_config, {}
        for size in config.coarse_buckets_for(config.verified_rows):
            start = time.perf_counter()
            calls = [inputs.prepare.idle_call(config, size), *self._forward(size)]
            calls += [local.local_extend.idle_call(config, size)] if config.extends_every_step else []
            calls += [passes.logits.call(size), sampling.sample.call(size)]
            self._run(calls)[sampling.sample.name][0].block_until_ready()
            timed[size] = time.perf_counter() - start
        sizes = [size for size in config.buckets if size <= config.verified_rows]
        return dict(zip(sizes, np.interp(sizes, list(timed), list(timed.values())).tolist(), strict=True))

    def time_local_passes(self) -> dict[int, float]:
        """Returns the seconds of one pass of the local drafter, by the count of requests. Call it after `warm_up`."""
        config, seconds = self.scheduler_config, {}
        assert config.local
        for count in config.local_buckets:
            steps = min(config.local_depth(count), max(_TIMED_STEPS, config.local.block_depth))
            catch_ups = [CatchUp(num_nodes=count)] if config.catches_up else []
            batch = Batch(proposal=Proposal(local=LocalDraft((), steps, 1)), catch_ups=catch_ups)
            seconds[count] = self._time_local_draft(batch, count) / config.local.passes(steps)
        return seconds
