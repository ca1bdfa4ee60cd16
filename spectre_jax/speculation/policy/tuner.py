"""How much to draft and to verify, as pure functions of measurements. docs/speculation.md explains the model."""

import bisect
import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SMALLEST_TREE, SchedulerConfig
from spectre_jax.core.draft_messages import MAX_WIDTH, Growth
from spectre_jax.core.tree import MAX_CHAIN, MAX_DRAFT
from spectre_jax.speculation.policy.threshold import CostModel, LocalCost, Mode, better_mode

_MARGIN = 1.03  # by which a change must win, so that noise causes none
_SIZES = (2, 3, 4, 6, 8)  # values of γ that are always compared
_WIDTHS = (2, 4, 8)
_LARGE_TREE_WIDTHS = (4, 8, MAX_WIDTH)
_USUAL_DEPTH = 15  # Nodes of later ranks mostly widen a tree, and so need no more room before a request's end.
_SPARE_TIME = 0.05  # The drafter is asked to finish this share of a pass before the target does.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Overrides:
    """What the user has fixed. None is left to the tuner."""

    mode: Mode | None = None
    draft_tokens: int | None = None
    depth: int | None = None
    fan: int | None = None  # children of a node, as SGLang's top-k; 1 verifies chains
    width: int | None = None
    looks_up: bool = True
    looks_across_prompts: bool = False  # even for requests without a salt

    @classmethod
    def of(cls, options: EngineOptions) -> Self:
        branches, chains = options.speculative_branches, options.speculation.verifies_chains
        return cls(
            mode=None if options.mode == "hybrid" else Mode(options.mode),
            draft_tokens=options.speculation.draft_tokens,
            depth=options.speculative_num_steps,
            fan=1 if chains else options.speculative_eagle_topk,
            width=None if branches is None else 0 if chains and not branches else branches + 1,
            looks_up=branches != 0 or options.speculative_algorithm == "NGRAM",
            looks_across_prompts=options.lookup_across_prompts,
        )


class Shape(NamedTuple):
    draft_tokens: int  # γ: the positions verified for a request
    width: int  # the leaves that the drafter expands in a step. 0 asks for the paper's chains.


@dataclasses.dataclass(frozen=True)
class Measurements:
    batch: int
    probs: Sequence[float]  # as `Acceptance` has them
    branch_odds: float  # as `BranchOdds` has it
    target_step: Callable[[int], float]  # by tokens
    draft_step: Callable[[int], float]  # by width
    round_trip: Callable[[int], float]  # by the tokens drafted for a request: its width times its steps
    host_step: float = 0.0
    plain_host_step: float = 0.0
    usable: Sequence[float] = (1.0,) * MAX_DRAFT  # by rank: the share of requests that have that many tokens left
    local_cost: Callable[[int], LocalCost] | None = None  # by γ, where there is a local drafter


def max_draft_budget(batch: int, config: SchedulerConfig) -> int:
    """Returns the most draft nodes that a step can verify. Each prefill that could end in it keeps a logit row."""
    return config.verified_rows - max(config.max_running, batch)


def accept_length(probs: Sequence[float], usable: Sequence[float]) -> float:
    """Returns L, for a draft whose nodes are accepted with these probabilities."""
    return 1 + sum(map(operator.mul, probs, usable))


def sizes(batch: int, config: SchedulerConfig, overrides: Overrides) -> list[int]:
    """Returns the values of γ worth comparing, ascending: small ones, and the ones that fill a bucket."""
    most = min(config.most_nodes(batch), max_draft_budget(batch, config) // batch + 1)
    if overrides.fan == 1 or overrides.width == 0:
        most = min(most, 1 + (overrides.depth if overrides.fan == 1 and overrides.depth else MAX_CHAIN))
    filling = {bucket // batch for bucket in config.buckets if bucket <= SMALLEST_TREE * batch}
    filling |= {min(bucket // batch, most) for bucket in config.coarse_buckets if most > SMALLEST_TREE}
    fitting = {size for size in (*_SIZES, *filling) if 2 <= size <= most}
    return [overrides.draft_tokens] if overrides.draft_tokens else sorted(fitting) or [2]


def shapes(batch: int, config: SchedulerConfig, overrides: Overrides) -> list[Shape]:
    """Returns the shapes worth comparing, simplest first, so that the simplest wins a tie."""

    def widths(size: int) -> tuple[int, ...]:
        if overrides.width is not None:
            return (overrides.width,)
        return _LARGE_TREE_WIDTHS if size > SMALLEST_TREE else (int((overrides.fan or 1) > 1), *_WIDTHS)

    return [Shape(size, width) for size in sizes(batch, config, overrides) for width in widths(size)]


def cost_model(shape: Shape, measured: Measurements, overrides: Overrides) -> CostModel:
    """Returns a shape's cost model. A local drafter fills in if that pays, or if the mode is pinned."""
    size, width = shape
    length = accept_length(measured.probs[: size - 1], measured.usable)
    waited_steps, ahead_steps = size - 1, size
    if width and overrides.depth:
        waited_steps, ahead_steps = overrides.depth, overrides.depth + 1
    elif width:  # A tree stops where it gets unlikely, and is kept from round to round.
        waited_steps = min(waited_steps, math.ceil(length) + measured.batch.bit_length())
        ahead_steps = min(ahead_steps, math.ceil(length) + 2)
    odds = measured.branch_odds * math.log2(width or 1)
    costs = CostModel(
        batch=measured.batch,
        draft_tokens=size,
        accept_length=length,
        top1_rate=measured.probs[0],
        full_accept_rate=measured.probs[size - 2],
        target_step=measured.target_step,
        draft_step=measured.draft_step(_waited_width(shape)),
        round_trip=measured.round_trip((width or 1) * ahead_steps),
        host_step=measured.host_step,
        plain_host_step=measured.plain_host_step,
        fixed_size=overrides.draft_tokens is not None,
        width=width,
        waited_steps=waited_steps,
        ahead_steps=ahead_steps,
        ahead_step=measured.draft_step(width),
        branch_hit_rate=odds / (1 + odds),
    )
    if not measured.local_cost:
        return costs
    filled = dataclasses.replace(costs, fill=measured.local_cost(size))
    return filled if overrides.mode or filled.speed_up(Mode.PARALLEL) >= costs.speed_up(Mode.PARALLEL) else costs


def tune(measured: Measurements, config: SchedulerConfig, overrides: Overrides, current: Shape | None) -> CostModel:
    """Returns the cost model of the fastest shape. The `current` shape stays unless another is clearly faster."""

    def merit(costs: CostModel) -> float:
        speed_up = costs.speed_up(overrides.mode) if overrides.mode else better_mode(costs)[1]
        return speed_up * _MARGIN if (costs.draft_tokens, costs.width) == current else speed_up

    models = (cost_model(shape, measured, overrides) for shape in shapes(measured.batch, config, overrides))
    return max(models, key=merit)


def usable_shares(remaining: Sequence[int]) -> list[float]:
    """Returns, for each rank of a draft, the share of requests that have room for it before their last token."""
    if min(remaining, default=MAX_DRAFT) > _USUAL_DEPTH:
        return [1.0] * MAX_DRAFT
    ordered = sorted(remaining)
    shares = [1 - bisect.bisect_right(ordered, rank + 1) / len(ordered) for rank in range(_USUAL_DEPTH)]
    return shares + shares[-1:] * (MAX_DRAFT - _USUAL_DEPTH)


def growth_ahead(costs: CostModel, pass_seconds: float, mode: Mode) -> Growth:
    """Asks for as much drafting as fits in before the next step must be queued."""
    host = costs.host_step if mode is Mode.PARALLEL and costs.overlaps else 0.0
    seconds = max(0.0, (1 - _SPARE_TIME) * pass_seconds - costs.round_trip - host)
    return Growth(costs.width, costs.ahead_steps or 1, seconds)


def depth_ahead(costs: CostModel, overrides: Overrides) -> int:
    """Returns how deep a draft may be. Under a shared budget, a predictable request can use more than the mean."""
    share = 1 if costs.fixed_size or costs.batch == 1 else 4
    return min(overrides.depth or MAX_CHAIN, share * (costs.draft_tokens - 1))


def growth_waited(costs: CostModel, overrides: Overrides) -> Growth | None:
    """Asks for only the draft steps that are worth an idle target's wait.

    A step must gain twice what the target would commit in its time, since its node displaces another, and could be
    grown for nothing during the verify.
    """
    floor = min(0.5, 2 * costs.draft_step * costs.accept_length / max(costs.verify_step, 1e-9))
    width = _waited_width(Shape(costs.draft_tokens, costs.width))
    return Growth(width, overrides.depth or 2, floor=floor) if width else None


def depths_to_verify(
    offers: Sequence[tuple[int, Sequence[float]]], size: int, tokens: float, room: int, seconds: Callable[[int], float]
) -> list[int]:
    """Returns how many nodes to verify of each kind of ready-made draft, for the most tokens a second.

    An offer is a number of requests and their nodes' probabilities. So far the pass has `size` nodes, from which it
    expects `tokens`, and it has `room` for more.
    """
    nodes = sorted((-prob, kind) for kind, (count, probs) in enumerate(offers) if count for prob in probs)
    depths, best_depths = [0] * len(offers), [0] * len(offers)
    first_seconds, most = max(seconds(size), 1e-9), size + room
    best = tokens / first_seconds
    for minus_prob, kind in nodes:
        count = offers[kind][0]
        size, tokens = size + count, tokens - minus_prob * count
        if size > most:
            break
        depths[kind] += 1
        rate = tokens / max(seconds(size), first_seconds) / _MARGIN
        if rate > best:
            best, best_depths = rate, list(depths)
    return best_depths


def _waited_width(shape: Shape) -> int:
    """Returns the width to use while the target waits. Siblings come free, so a small tree needs only one path run."""
    return min(shape.width, -(-shape.draft_tokens // 8))
