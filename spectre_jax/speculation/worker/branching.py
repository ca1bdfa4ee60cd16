"""A drafter's step for orders that ask for trees: how wide each grows, and when it stops."""

import itertools

from spectre_jax.core.batch import Expansion
from spectre_jax.core.draft_messages import Growth
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.speculation.worker.draft_tree import GrowingTree
from spectre_jax.speculation.worker.request_state import DraftState, DraftStates


def grow(
    runner: ModelRunner, requests: DraftStates, jobs: list[tuple[DraftState, Growth, int]], own_load: int
) -> list[DraftState]:
    """Runs one step for jobs, each with the steps that it has had. Returns those that had something to grow.

    Branches are the first thing to go when the drafter is needed: each request of its own users takes a row from
    every job, down to a chain.
    """
    expansions, served = [], []
    for request, growth, steps_taken in jobs:
        tree = request.tree = request.tree or GrowingTree(request.sequence.tokens[-1])
        width = max(1, min(growth.width - own_load, runner.scheduler_config.scored_rows // len(jobs)))
        if not requests.reserve_spare(request, width - 1):
            width = 1
        nodes = tree.choose(width, request.depth, growth.floor if steps_taken >= growth.least_steps else 0.0)
        request.steps = request.steps - 1 if nodes else 0
        if nodes:
            expansions.append(
                Expansion(request.sequence, request.sampling, requests.logit_scale(request.target), nodes)
            )
            served.append((request, tree))
    guesses = iter(runner.grow(expansions) if expansions else ())
    for expansion, (_, tree) in zip(expansions, served, strict=True):
        tree.attach(list(itertools.islice(guesses, len(expansion.nodes))))
    return [request for request, _ in served]


def time_is_up(growth: Growth, steps_taken: int, seconds_after_next: float, own_load: int) -> bool:
    """An order with a time limit takes what time there is, but none that the drafter's own users could have."""
    fills_time = growth.seconds < float("inf")
    return steps_taken >= growth.least_steps and fills_time and (own_load > 0 or seconds_after_next > growth.seconds)
