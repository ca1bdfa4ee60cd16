"""Turns batches into calls of the compiled programs, and their results into tokens."""

import time
from collections.abc import Callable, Sequence
from typing import Any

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
from spectre_jax.core.request import PagedSequence, Request, SamplingMetadata
from spectre_jax.core.tree import MAX_DRAFT
from spectre_jax.runner import local_inputs, packing, warm_up
from spectre_jax.runner.device_state import pack_updates
from spectre_jax.runner.draft_selection import pack_proposal
from spectre_jax.runner.grammar_masks import grammar_masks
from spectre_jax.runner.pending_step import PendingStep, read_output
from spectre_jax.runner.prompt_scoring import scoring_calls
from spectre_jax.runner.step_inputs import pack_step
from spectre_jax.runner.warm_up import NO_BUFFER
from spectre_jax.runner.worker import ModelWorker
from spectre_jax.sampling.masks import mask_chunks
from spectre_jax.sampling.penalties import pack_loads

_TIMED_STEPS = 4  # of the local source, in one call


class ModelRunner:
    """The device runs calls in the order in which they are made. The caller has reserved the pages."""

    def __init__(self, worker: ModelWorker, announce: Callable[[Call], None] = lambda _: None) -> None:
        """`announce` passes each call on to the other hosts."""
        self.worker = worker
        self.scheduler_config = worker.scheduler_config
        self._announce = announce
        self._has_draft_model = self.scheduler_config.catches_up
        self._listed = np.zeros((self.scheduler_config.max_running, MAX_LISTED_LOGPROBS), np.int32)  # by slot

    def dispatch(self, batch: Batch) -> PendingStep:
        """Queues a step, and waits for nothing. If it `awaits_masks`, `sample` must be the next to queue anything."""
        config = self.scheduler_config
        for buffer in pack_updates(batch.admitted, batch.new_pages, config):
            self._call("update", 0, buffer)
        self._load_options(batch.admitted)
        self._copy(batch.copies.before)
        if batch.proposal.candidates:
            trees = config.candidate_bucket(len(batch.proposal.candidates))
            self._call("select", trees, pack_proposal(batch.proposal, trees, config))
        local_seconds = self._draft_locally(batch) if config.local else 0.0

        special = [index for index, request in enumerate(batch.sampled) if request.sampling.special]
        step = PendingStep(batch, special, *self._forward(batch, config.bucket(batch.num_nodes)))
        step.local_seconds = local_seconds
        if batch.sampled:
            self._call("logits", config.coarse_bucket(batch.num_rows))
            step.awaits_masks = any(batch.sampled[index].sampling.grammar for index in special)
            if not step.awaits_masks:
                self.sample(step)
        else:
            self._score_prompts(step)
            self._extend_local(batch)
        return step

    def sample(self, step: PendingStep) -> None:
        """Queues the rest of a step. A grammar's masks need the tokens of every earlier step to be committed."""
        batch, size = step.batch, self.scheduler_config.coarse_bucket(step.batch.num_rows)
        special = [batch.sampled[index].sampling for index in step.special]
        if any(sampling.penalized for sampling in special):
            self._call("penalize", size)
        if step.awaits_masks:
            requests = {index: batch.sampled[index] for index in step.special}
            masks, step.errors = grammar_masks(requests, step.rows, self.scheduler_config.vocab_size)
            for buffer in mask_chunks(masks, size, self.scheduler_config.vocab_size):
                self._call("mask", size, buffer)
        step.result = self._call("sample", size)
        step.result.copy_to_host_async()
        for anew in sorted({each.needs_raw_logits for each in special if each.params.logprobs is not None}):
            if anew:
                self._call("logits", size)
            step.logprobs[anew] = self._call("logprobs", size)
            step.logprobs[anew].copy_to_host_async()
        self._score_prompts(step)
        # An accepted chain lies where plain decoding would have put it already.
        proposal = batch.proposal
        if proposal.max_fan > 1 and (proposal.local or not all(each.tree.is_chain for each in proposal.candidates)):
            self._call("compact", size)
        self._extend_local(batch)
        self._copy(batch.copies.after)
        step.awaits_masks = False

    def wait(self, step: PendingStep) -> None:
        step.result.block_until_ready()
        if step.prompt_logprobs:
            step.prompt_logprobs[-1].block_until_ready()

    def collect(self, step: PendingStep) -> RunnerOutput:
        return read_output(step)

    def prefill(self, chunks: dict[PagedSequence, int]) -> None:
        """For a drafter: computes the KV of each sequence's next tokens."""
        nodes = self.scheduler_config.bucket(sum(chunks.values()))
        self._call("forward", nodes, packing.pack_prefill(chunks, nodes, self.scheduler_config)).block_until_ready()

    def grow(self, expansions: list[Expansion]) -> list[TopTokens]:
        """For a drafter: what may follow each node."""
        count = sum(len(expansion.nodes) for expansion in expansions)
        nodes, rows = self.scheduler_config.bucket(count), self.scheduler_config.coarse_bucket(count)
        self._call("forward", nodes, packing.pack_expansions(expansions, nodes, self.scheduler_config))
        self._call("logits", rows)
        tokens, probs = np.asarray(self._call("guess", rows, packing.pack_guess(expansions, rows)))[:, :count]
        pairs = zip(tokens.tolist(), probs.view(np.float32).tolist(), strict=True)
        return [list(zip(*pair, strict=True)) for pair in pairs]

    def move(self, moves: list[Move]) -> None:
        """For a drafter. No move may read what an earlier one writes."""
        config = self.scheduler_config
        for start in range(0, len(moves), config.scored_rows):
            chunk = moves[start : start + config.scored_rows]
            size = config.coarse_bucket(len(chunk))
            self._call("compact", size, packing.pack_moves(chunk, size, config))

    def draft(self, jobs: list[tuple[PagedSequence, SamplingMetadata, int]]) -> list[list[int]]:
        """For a drafter: continues each sequence, which has one uncomputed token, by its number of steps."""
        rows = self.scheduler_config.coarse_bucket(len(jobs))
        if ("draft", rows) not in self.worker.programs:
            return self._draft_by_passes(jobs)
        order = sorted(range(len(jobs)), key=lambda index: -jobs[index][2])
        buffer = packing.pack_draft([jobs[index] for index in order], rows, self.scheduler_config)
        by_job = np.asarray(self._call("draft", rows, buffer)).T[np.argsort(order)]
        return [tokens[:steps].tolist() for tokens, (_, _, steps) in zip(by_job, jobs, strict=True)]

    def _draft_by_passes(self, jobs: list[tuple[PagedSequence, SamplingMetadata, int]]) -> list[list[int]]:
        """Where a pass is several programs, the host has to loop. A chain is a tree with one node at each depth."""
        chains = [sequence.tokens[-1:] for sequence, _, _ in jobs]
        for depth in range(max(steps for _, _, steps in jobs)):
            growing = [(job, chain) for job, chain in zip(jobs, chains, strict=True) if depth < job[2]]
            expansions = [
                Expansion(sequence, sampling, 1.0, [DraftNode(chain[-1], depth, depth, (2 << depth) - 1)])
                for (sequence, sampling, _), chain in growing
            ]
            for (_, chain), guesses in zip(growing, self.grow(expansions), strict=True):
                chain.append(guesses[0][0])
        return [chain[1:] for chain in chains]

    def swap_weights(self) -> None:
        """Every host's worker has the new ones staged."""
        self._call("swap_weights", 0)

    def warm_up(self) -> None:
        """Runs every program once, so that a lack of memory shows now, and first calls' set-up is done with."""
        for call in warm_up.every_program(self.scheduler_config, self.worker.programs):
            if (result := self._call(*call)) is not None:
                result.block_until_ready()
        self.worker.wait()

    def time_passes(self) -> dict[int, float]:
        """After `warm_up`: the seconds of a step with no live node, for each bucket that a verify can have."""
        config, timed = self.scheduler_config, {}
        for size in (size for size in config.coarse_buckets if size <= config.verified_rows):
            start = time.perf_counter()
            for call in warm_up.idle_pass(size, config):
                self._call(*call)
            self._call("logits", size)
            self._call("sample", size).block_until_ready()
            timed[size] = time.perf_counter() - start
        sizes = [size for size in config.buckets if size <= config.verified_rows]
        return dict(zip(sizes, np.interp(sizes, list(timed), list(timed.values())).tolist(), strict=True))

    def time_local_passes(self) -> dict[int, float]:
        """After `warm_up`: the seconds of one of the local source's passes, by the count of requests."""
        config, seconds = self.scheduler_config, {}
        for count in config.local_buckets if config.local else ():
            is_block = config.local and config.local.block_size
            steps = min(config.local_depth(count), MAX_DRAFT if is_block else _TIMED_STEPS)
            local = LocalDraft((), steps, 1, timed=True)
            catch_ups = [CatchUp(num_nodes=count)] if self._has_draft_model else []
            elapsed = self._draft_locally(Batch(proposal=Proposal(local=local), catch_ups=catch_ups), count)
            seconds[count] = elapsed if is_block else elapsed / steps
        return seconds

    def _load_options(self, admitted: Sequence[Request]) -> None:
        """Those that only some requests have."""
        for request in admitted:
            for buffer in pack_loads(request) if request.sampling.penalized else ():
                self._call("load_penalties", 0, buffer)
            if listed := request.sampling.params.token_ids_logprob:
                self._listed[request.index, : len(listed)] = listed
        if any(request.sampling.params.token_ids_logprob for request in admitted):
            self._call("list_tokens", 0, self._listed.flatten())

    def _score_prompts(self, step: PendingStep) -> None:
        """It replaces the step's logits, so it comes after all that reads those."""
        batch, config = step.batch, self.scheduler_config
        for call in scoring_calls(batch.scored, config.bucket(batch.num_nodes), config) if batch.scored else ():
            result = self._call(*call)
            if call.program == "logprobs":
                result.copy_to_host_async()
                step.prompt_logprobs.append(result)

    def _draft_locally(self, batch: Batch, count: int = 0) -> float:
        """Returns the seconds that it took, if it is to be timed. Otherwise it waits for nothing."""
        config, local, start = self.scheduler_config, batch.proposal.local, time.perf_counter()
        for catch_up in batch.catch_ups:
            nodes = config.coarse_bucket(catch_up.num_nodes)
            self._call("local_extend", nodes, local_inputs.pack_catch_up(catch_up, nodes, config))
        if not local:
            return 0.0
        count = count or config.local_bucket(len(local.requests))
        drafted = self._call("local_draft", count, local_inputs.pack_local_draft(batch.proposal, local, count, config))
        if not local.timed:
            return 0.0
        drafted.block_until_ready()
        return time.perf_counter() - start

    def _extend_local(self, batch: Batch) -> None:
        """Comes last in a step, so that its tokens don't wait for it."""
        config = self.scheduler_config
        if config.extends_every_step:
            self._call("local_extend", config.bucket(batch.num_nodes), local_inputs.pack_next_token(batch.prefills))
        elif self._has_draft_model and (chunks := [chunk for chunk in batch.prefills if chunk.end > chunk.start]):
            nodes = config.coarse_bucket(sum(chunk.end - chunk.start for chunk in chunks))
            self._call("local_extend", nodes, local_inputs.pack_chunks(chunks, nodes, config))

    def _copy(self, moves: list[Move]) -> None:
        """In the target's cache and in the local source's."""
        config = self.scheduler_config
        for start in range(0, len(moves), config.most_moves):
            buffer = packing.pack_moves(moves[start : start + config.most_moves], config.most_moves, config)
            self._call("compact", config.most_moves, buffer)
            if config.local:
                self._call("local_compact", config.most_moves, buffer)

    def _forward(self, batch: Batch, nodes: int) -> tuple[Any, Any]:
        """Returns the step's `LogitRows` and its hidden states."""
        rows = self._call("prepare", nodes, pack_step(batch, nodes, self.scheduler_config))
        return rows, self._call("forward", nodes)

    def _call(self, program: str, bucket: int, buffer: np.ndarray = NO_BUFFER) -> Any:
        call = Call(program, bucket, buffer)
        self._announce(call)
        return self.worker.call(call)
