"""Counts how often a draft head is right, by running it with its target."""

import collections
import dataclasses
import time
from collections.abc import Callable

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.batch import Batch, RunnerOutput
from spectre_jax.core.tree import MAX_FAN
from spectre_jax.engine.build import RunningEngine
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.speculation.proposer import Round
from spectre_jax.speculation.speculator import Speculator
from spectre_jax.tools.simulate.trace import HeadTallies, Tally

_DEPTH = 8  # of the chains, unless --speculative-num-steps gives it


class _CountingSpeculator(Speculator):
    """Drafts in one fixed shape with the head alone, and counts the verified nodes by their place in their draft."""

    def __init__(self, target: RunningEngine, *, depth: int, fan: int) -> None:
        size = 1 + depth * fan
        target.policy.overrides = Overrides(mode=Mode.ORDINARY, draft_tokens=size, depth=depth, fan=fan, looks_up=False)
        super().__init__([], target.policy, target.scheduler_config, time.monotonic)
        self.accepted = collections.Counter[int]()
        self.reached = collections.Counter[int]()  # those that were first, or followed an accepted node

    def learn(self, round_: Round, batch: Batch, output: RunnerOutput) -> None:
        super().learn(round_, batch, output)
        for nodes in output.nodes.values():
            follows_accepted = True
            for place, (_, _, is_accepted) in enumerate(nodes):
                self.reached[place] += follows_accepted
                self.accepted[place] += is_accepted
                follows_accepted = is_accepted


def options_for_head(options: EngineOptions) -> EngineOptions:
    """Returns options whose verify has room for both of the shapes that `tally_head` drafts."""
    depth = options.speculative_num_steps or _DEPTH
    return dataclasses.replace(
        options,
        mode="ordinary",
        speculative_num_steps=depth,
        speculative_num_draft_tokens=1 + max(depth, MAX_FAN),
        speculative_eagle_topk=2,
    )


def tally_head(target: RunningEngine, answer_all: Callable[[], object]) -> HeadTallies:
    """Has the prompts answered twice: with chains, and then with the head's top tokens for one position."""
    chains = _CountingSpeculator(target, depth=target.options.speculative_num_steps or _DEPTH, fan=1)
    target.loop.engine.speculator = chains
    answer_all()
    target.loop.engine.speculator = fans = _CountingSpeculator(target, depth=1, fan=MAX_FAN)
    answer_all()
    return HeadTallies(
        by_depth=[Tally(accepted=chains.accepted[at], tried=tried) for at, tried in chains.reached.items() if tried],
        by_rank=[Tally(accepted=fans.accepted[rank], tried=fans.reached[0]) for rank in range(MAX_FAN)],
    )
