"""A drafter's step for orders that ask for trees: how wide each grows, and when it stops."""

import itertools

from spectre_jax.core.batch import Shoot
from spectre_jax.core.messages import Growth
from spectre_jax.runtime.model_runner import Runner
from spectre_jax.speculation.worker.draft_tree import GrowingTree
from spectre_jax.speculation.worker.request_state import Shadow, Shadows


def grow(runner: Runner, shadows: Shadows, jobs: list[tuple[Shadow, Growth, int]], own_load: int) -> list[Shadow]:
    """Runs one step for jobs, each with the steps that it has had. Returns those that had something to grow.

    Branches are the first thing to go when the drafter is needed: each request of its own users takes a row from
    every job, down to a chain.
    """
    shoots, served = [], []
    for shadow, growth, steps_taken in jobs:
        tree = shadow.tree = shadow.tree or GrowingTree(shadow.sequence.tokens[-1])
        width = max(1, min(growth.width - own_load, runner.limits.scored_rows // len(jobs)))
        if not shadows.reserve_spare(shadow, width - 1):
            width = 1
        buds = tree.choose(width, shadow.depth, growth.floor if steps_taken >= growth.least_steps else 0.0)
        shadow.steps = shadow.steps - 1 if buds else 0
        if buds:
            shoots.append(Shoot(shadow.sequence, shadow.sampler, shadows.sharpness(shadow.target), buds))
            served.append((shadow, tree))
    guesses = iter(runner.grow(shoots) if shoots else ())
    for shoot, (_, tree) in zip(shoots, served, strict=True):
        tree.attach(list(itertools.islice(guesses, len(shoot.buds))))
    return [shadow for shadow, _ in served]


def time_is_up(growth: Growth, steps_taken: int, seconds_after_next: float, own_load: int) -> bool:
    """An order with a time limit takes what time there is, but none that the drafter's own users could have."""
    fills_time = growth.seconds < float("inf")
    return steps_taken >= growth.least_steps and fills_time and (own_load > 0 or seconds_after_next > growth.seconds)
