"""Turns the scheduler's batches into calls of the compiled programs."""

import collections
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from spectre_jax.config.scheduler import SMALLEST_TREE
from spectre_jax.core.batch import Batch, Call, CatchUp, LocalDraft, Move, Proposal, RunnerOutput
from spectre_jax.core.grown_tree import GrownTree, GrowthJob
from spectre_jax.core.params import MAX_LISTED_LOGPROBS
from spectre_jax.core.request import PagedSequence, Run
from spectre_jax.core.samplers import Sampler
from spectre_jax.runner.programs import inputs, local, passes, remote, requests, sampling, selection
from spectre_jax.runner.results import PendingStep, grammar_masks, read_output
from spectre_jax.runner.worker import SWAP_WEIGHTS, ModelWorker
from spectre_jax.sampling.masks import mask_chunks
from spectre_jax.sampling.penalties import pack_loads

_TIMED_STEPS = 4  # of the local drafter, in one call
_TIMED_RUNS = 3  # A GPU builds a graph on its first run, or with collectives on its second.
_LARGEST_REPEATED = 16  # tokens, on a CPU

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
        size = config.bucket(batch.num_nodes)
        is_short = config.is_short(size)
        step = PendingStep(batch, size if is_short else config.coarse_bucket(batch.num_rows))
        step.special = [index for index, request in enumerate(batch.sampled) if request.sampling.special]
        special = [batch.sampled[index].sampling for index in step.special]
        step.awaits_masks = any(each.grammar for each in special)
        if proposal.local and proposal.local.timed:
            self._run(calls)
            (step.local_seconds, step.local_steps), calls = self._time_local_draft(batch), []
        elif config.local:
            calls += self._draft_locally(batch)
        if proposal.candidates or proposal.local:
            calls.append(selection.select.call(*selection.pack_proposal(proposal, config)))

        calls += self._pass(batch, size, tells_rows=step.awaits_masks)
        last_of_pass = calls[-1].program
        if batch.sampled and not is_short:
            calls.append(passes.logits.call(step.row_bucket))
        if any(each.penalized for each in special):
            calls.append(sampling.penalize.call(step.row_bucket))
        if not step.awaits_masks:
            calls += self._finish(step)

        start = time.perf_counter()
        results = self._run(calls)
        (step.result,) = results[last_of_pass]
        if step.ready:
            step.blocked_seconds = time.perf_counter() - start
        if step.awaits_masks:
            (step.rows,) = results[inputs.prepare.name] or results[inputs.logit_rows.name]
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

    def _pass(self, batch: Batch, size: int, *, tells_rows: bool = False) -> list[Call]:
        """Lays out a step and runs the model. If it `tells_rows`, the host can read those before the pass ends."""
        config, buffer = self.scheduler_config, inputs.pack_step(batch, size, self.scheduler_config)
        sequences = len(batch.decodes) + len(batch.prefills)
        if not config.prepares_in_pass(size):
            return [inputs.prepare.call(size, buffer), *self._forward(size, sequences)]
        calls = [self._programs.pass_for(size, sequences)[0].call(size, buffer)]
        if tells_rows:
            (largest,) = inputs.logit_rows.buckets(config)
            calls.insert(0, inputs.logit_rows.call(largest, inputs.pack_step(batch, largest, config)))
        return calls

    def _forward(self, size: int, sequences: int) -> list[Call]:
        return [program.call(size) for program in self._programs.pass_for(size, sequences)]

    def _commit(self, size: int) -> list[Call]:
        return [program.call(size) for program in self._programs.commits]

    def _finish(self, step: PendingStep) -> Iterator[Call]:
        """Yields all that follows a step's logits and penalties."""
        config, batch, proposal = self.scheduler_config, step.batch, step.batch.proposal
        if batch.sampled:
            yield from self._sample(step, step.row_bucket)
        if batch.scored:  # It replaces the step's logits, so it comes after all that reads those.
            yield from self._score_prompts(batch)
        size = config.bucket(batch.num_nodes)
        extend = self._programs.short_extend if config.is_short(size) else local.local_extend
        if config.extends_every_step and extend is not local.local_extend:  # It makes the moves itself.
            yield from () if batch.sampled else [passes.set_moves.idle_call(config, size)]
        # An accepted chain lies where plain decoding would have put it already.
        elif proposal.may_branch:
            yield from self._commit(step.row_bucket) if batch.sampled else ()
        # The drafter comes last, so that the step's tokens don't wait for it.
        if config.extends_every_step:
            yield extend.call(size, local.pack_next_token(batch.prefills))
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
        step.sampler = max([request.sampler for request in step.batch.sampled])
        yield sampling.SAMPLE[step.sampler].call(size)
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
        if sampled := results[sampling.SAMPLE[step.sampler].name]:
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
            assert config.local
            depths = config.local.passes(min(draft.steps, config.local_depth(count), batch.proposal.max_depth))
            if depths > 1 and config.drafts_in_a_loop:
                yield local.local_deepen_all.call(count)
            else:
                yield from [local.local_deepen.call(count)] * (depths - 1)

    def _time_local_draft(self, batch: Batch) -> tuple[float, int]:
        """Drafts and waits. Returns the seconds, and the depth at which the trees stopped growing."""
        start, calls, draft = time.perf_counter(), list(self._draft_locally(batch)), batch.proposal.local
        assert draft
        results = self._run(calls)
        results[calls[-1].program][-1].block_until_ready()
        depths = results[local.local_deepen_all.name]
        return time.perf_counter() - start, int(depths[0]) if depths else draft.steps

    # Drafting for remote targets.

    def prefill(self, chunks: dict[PagedSequence, int], runs: Sequence[Run | None], *, waits: bool = True) -> None:
        """Computes so many of the last tokens that each sequence counts as computed."""
        size = self.scheduler_config.bucket(sum(chunks.values()))
        upload = remote.set_inputs.call(size, remote.pack_prefill(chunks, runs, size, self.scheduler_config))
        calls = [upload, *self._forward(size, len(chunks))]
        hidden = self._run(calls)[calls[-1].program][0]
        if waits:
            hidden.block_until_ready()

    def grow(self, jobs: Sequence[GrowthJob]) -> list[tuple[GrownTree, int]]:
        """Queues every step, and reads once. Returns each job's tree, and the steps in which that had a node to run."""
        config = self.scheduler_config
        size = config.coarse_bucket(sum([job.width for job in jobs]))
        step = [*self._forward(size, len(jobs)), *([] if config.is_short(size) else [passes.logits.call(size)])]
        calls = [remote.plant.call(size, remote.pack_jobs(jobs, size, config))]
        calls += [*step, remote.grow.call(size)] * max([job.steps for job in jobs])
        return remote.read_trees(np.asarray(self._run(calls)[remote.grow.name][-1]), len(jobs), size, config)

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
        config, steps = self.scheduler_config, {}
        sizes = [size for size in config.buckets if size <= config.verified_rows]
        for size in (size for size in sizes if size in config.coarse_buckets or size <= SMALLEST_TREE):
            rows = config.coarse_bucket(size)
            calls = self._pass(Batch(), size) + ([] if config.is_short(size) else [passes.logits.call(rows)])
            calls.append(sampling.SAMPLE[Sampler.GREEDY].call(rows))
            if config.extends_every_step:
                extend = self._programs.short_extend if config.is_short(size) else local.local_extend
                calls.append(extend.idle_call(config, size))
            steps[size] = calls
        timed = self._quickest(steps)
        # No pass takes longer than a larger one, so a time that does has met a stall.
        seconds = np.minimum.accumulate(list(timed.values())[::-1])[::-1]
        return dict(zip(sizes, np.interp(sizes, list(timed), seconds).tolist(), strict=True))

    def time_local_passes(self) -> dict[int, float]:
        """Returns the seconds of one pass of the local drafter, by the count of requests. Call it after `warm_up`."""
        config, drafts, passes_in = self.scheduler_config, {}, {}
        assert config.local
        for count in config.local_buckets:
            steps = min(config.local_depth(count), max(_TIMED_STEPS, config.local.block_depth))
            catch_ups = [CatchUp(num_nodes=count)] if config.catches_up else []
            batch = Batch(proposal=Proposal(local=LocalDraft((), steps)), catch_ups=catch_ups)
            drafts[count], passes_in[count] = list(self._draft_locally(batch, count)), config.local.passes(steps)
        return {count: seconds / passes_in[count] for count, seconds in self._quickest(drafts).items()}

    def _seconds_of(self, calls: Sequence[Call]) -> float:
        start = time.perf_counter()
        jax.block_until_ready(list(self._run(calls).values()))
        return time.perf_counter() - start

    def _quickest(self, by_size: dict[int, list[Call]]) -> dict[int, float]:
        """Sizes take turns, so that a slow spell spoils none. A CPU repeats only its small passes, which are quick."""
        on_cpu, seconds = self.worker.model.runtime.platform == "cpu", dict.fromkeys(by_size, math.inf)
        for turn in range(_TIMED_RUNS):
            for size, calls in by_size.items():
                if not (turn and on_cpu and size > _LARGEST_REPEATED):
                    seconds[size] = min(seconds[size], self._seconds_of(calls))
        return seconds
