"""Stands in for the model runner and its device: steps take simulated time, and tokens come from a `Model`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Protocol

from spectre_jax.core.batch import NO_SOURCE, Batch, Move, Proposal, RunnerOutput, TopTokens
from spectre_jax.core.grown_tree import GrownTree, GrowthJob, Node
from spectre_jax.core.request import PagedSequence, Request, SamplingMetadata
from spectre_jax.core.tree import NO_DRAFT, TokenTree
from spectre_jax.tools.simulate.costs import Cost, Step
from spectre_jax.tools.simulate.growth import grow
from spectre_jax.tools.simulate.selection import select_drafts
from spectre_jax.tools.simulate.world import World


class Model(Protocol):
    """The target's token, and a drafter's top tokens, at `position` and after the token `previous`.

    `depth` counts the draft tokens that lead up to that position.
    """

    def next_token(self, sampling: SamplingMetadata, position: int, previous: int) -> int: ...

    def top_tokens(
        self, sampling: SamplingMetadata, position: int, previous: int, depth: int, logit_scale: float
    ) -> TopTokens: ...


@dataclasses.dataclass
class SimulatedStep:
    """Stands in for a `PendingStep`, with the fields that the engine reads."""

    batch: Batch
    output: RunnerOutput
    ends_at: float
    world: World
    awaits_masks: bool = False
    local_seconds: float = 0.0
    blocked_seconds: float = 0.0

    @property
    def ready(self) -> bool:
        return self.world.now >= self.ends_at


class SimulatedRunner:
    """Has `ModelRunner`'s methods. Like a device, it runs ahead of what the host has committed."""

    def __init__(self, model: Model, cost: Cost, world: World) -> None:
        """On a target, the top tokens of `model` are those of its local drafter."""
        self.scheduler_config = cost.scheduler_config
        self.model = model
        self.cost = cost
        self.busy_seconds = 0.0
        self._world = world
        self._free_at = 0.0
        self._tokens: dict[int | None, list[int]] = {}  # by request index

    def dispatch(self, batch: Batch) -> SimulatedStep:
        if self.cost.host_seconds:
            self._world.sleep(self.cost.host_seconds)
        self._tokens |= {request.index: list(request.sequence.tokens) for request in batch.admitted}
        tokens = {request: self._tokens[request.index] for request in batch.sampled}
        contexts = [len(tokens[request]) - 1 for request in batch.decodes] + [chunk.start for chunk in batch.prefills]
        kind = "prefill" if any(chunk.end - chunk.start > 1 for chunk in batch.prefills) else "decode"
        start, local = self._world.now, batch.proposal.local
        for catch_up in batch.catch_ups:
            self._queue_extend(catch_up.starts, catch_up.num_nodes)
        draft_locally = functools.partial(self._draft_locally, batch.proposal, tokens)
        drafts = select_drafts(batch.proposal, tokens, self.scheduler_config, draft_locally)
        if local and local.timed:
            self._world.sleep_until(max(start, self._free_at))
        self._queue(kind, contexts, batch.num_nodes, batch.num_rows)
        ends_at = self._free_at
        if self.scheduler_config.extends_every_step:
            self._queue_extend(contexts, batch.num_nodes)
        elif self.scheduler_config.local and (chunks := batch.prefills):
            self._queue_extend([each.start for each in chunks], sum(each.end - each.start for each in chunks))

        output = RunnerOutput([], [], [], local_seconds=self._world.now - start)
        for index, request in enumerate(batch.sampled):
            source, draft, sources = drafts.get(request, (NO_SOURCE, NO_DRAFT, []))
            new = self.verify(request, tokens[request], draft) if len(tokens[request]) < request.max_len else []
            tokens[request] += new
            output.tokens.append(new)
            output.drafted.append(len(draft))
            output.sources.append(source)
            path = draft.follow(new[:-1])
            if sources:
                output.nodes[index] = [(sources[rank], prob, rank in path) for rank, prob in enumerate(draft.probs)]
        step = SimulatedStep(batch, output, ends_at, self._world, local_seconds=output.local_seconds)
        if self.cost.blocks:
            step.blocked_seconds = ends_at - self._world.now
            self.wait(step)
        return step

    def verify(self, request: Request, tokens: list[int], draft: TokenTree) -> list[int]:
        """Returns the accepted draft tokens and then the bonus token."""
        new = [self.model.next_token(request.sampling, len(tokens), tokens[-1])]
        while len(draft.follow(new)) == len(new):
            new.append(self.model.next_token(request.sampling, len(tokens) + len(new), new[-1]))
        return new

    def wait(self, step: SimulatedStep) -> None:
        if not step.ready:
            self._world.sleep_until(step.ends_at)

    def collect(self, step: SimulatedStep) -> RunnerOutput:
        return step.output

    def prefill(self, chunks: dict[PagedSequence, int], runs: object, *, waits: bool = True) -> None:
        contexts = [sequence.computed - count for sequence, count in chunks.items()]
        self._queue("prefill" if max(chunks.values()) > 1 else "decode", contexts, sum(chunks.values()), 0)
        if waits:
            self._world.sleep_until(self._free_at)

    def grow(self, jobs: Sequence[GrowthJob]) -> list[tuple[GrownTree, int]]:
        size = self.scheduler_config.coarse_bucket(sum(job.width for job in jobs))
        kind = "chain" if all(job.min_prob > 1 for job in jobs) else "tree"
        self._queue(kind, [job.sequence.computed for job in jobs], size, size, times=max(job.steps for job in jobs))
        trees = [grow(job, functools.partial(self.run_node, job)) for job in jobs]
        self._world.sleep_until(self._free_at)
        return trees

    def run_node(self, job: GrowthJob, node: Node) -> TopTokens:
        return self._top_tokens(job, job.fan, node)

    def move(self, moves: list[Move]) -> None:
        """There is no KV to move."""

    def local_pass_seconds(self, requests: int) -> float:
        """Returns the time of the local drafter's pass with no context, as a warm-up would measure it."""
        assert self.cost.local_seconds
        return self.cost.local_seconds(self._local_step([0] * requests, requests))

    def _draft_locally(
        self, proposal: Proposal, tokens: dict[Request, list[int]], requests: list[Request]
    ) -> list[TokenTree]:
        config, local = self.scheduler_config, proposal.local
        assert config.local
        assert local
        assert self.cost.local_seconds
        count = len(local.requests)
        steps = min(local.steps, config.local_depth(count))
        # A draft model's first pass is the one in which it catches up.
        passes = config.local.passes(steps) - config.local.catch_up_passes
        step = self._local_step([len(tokens[request]) for request in local.requests], count)
        self._occupy(passes * self.cost.local_seconds(step))

        width = min(config.local_width(count), local.width)

        def draft(request: Request, known: list[int]) -> TokenTree:
            depth = min(steps, proposal.max_depth, request.max_len - len(known) - 1)
            job = GrowthJob(PagedSequence(known), request.sampling, GrownTree(), steps, depth, width)
            job = job._replace(logit_scale=local.logit_scale)
            return grow(job, functools.partial(self._top_tokens, job, proposal.max_fan))[0].draft

        return [draft(request, tokens[request]) for request in requests]

    def _top_tokens(self, job: GrowthJob, fan: int, node: Node) -> TopTokens:
        token, _, depth, *_ = node
        position = len(job.sequence.tokens) + job.sampling.skipped + depth
        return self.model.top_tokens(job.sampling, position, token, depth, job.logit_scale)[:fan]

    def _local_step(self, contexts: list[int], count: int) -> Step:
        return _step("draft", contexts, *self.scheduler_config.local_pass_size(count))

    def _queue_extend(self, contexts: list[int], size: int) -> None:
        assert self.cost.local_seconds
        self._occupy(self.cost.local_seconds(_step("extend", contexts, self.scheduler_config.bucket(size), 0)))

    def _queue(self, kind: str, contexts: list[int], size: int, logit_rows: int, times: int = 1) -> None:
        self._occupy(times * self.cost.seconds(_step(kind, contexts, self.scheduler_config.bucket(size), logit_rows)))

    def _occupy(self, seconds: float) -> None:
        self.busy_seconds += seconds
        self._free_at = max(self._free_at, self._world.now) + seconds


def _step(kind: str, contexts: list[int], tokens: int, logit_rows: int) -> Step:
    return Step(kind, tokens, logit_rows, len(contexts), sum(contexts) // len(contexts))
