"""A round's drafting on the target's own devices, as one program. Shapes are named as in `tree_growth`.

It runs after `select`, so it knows which requests have a draft already. The trees' KV goes to the slots after each
request's last token, and is never read again.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.tree_attention.batch import RaggedBatch
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Source
from spectre_jax.core.tree import MAX_DEPTH, MAX_DRAFT, MAX_FAN
from spectre_jax.layers.attention import ForwardBatch
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.head_weights import BlockHead, Eagle3Head
from spectre_jax.models.drafters.loading import LocalModel
from spectre_jax.parallel.mesh import TENSOR, spec
from spectre_jax.runner import packing
from spectre_jax.runner.buffers import as_float
from spectre_jax.runner.device_state import RequestState
from spectre_jax.runner.draft_selection import DraftNodes, Drafts, promised_tokens, spend
from spectre_jax.runner.local_extend import LocalState
from spectre_jax.runner.local_inputs import local_draft_layout
from spectre_jax.runner.step_inputs import kv_slots
from spectre_jax.runner.tree_growth import Frontier, TopTokens, TreeLimits, grow_trees
from spectre_jax.sampling.sampler import guesses

Caches = list[Array]
Grown = tuple[DraftNodes, Array, Caches]  # with the trees' sizes


def draft_locally(
    count: int,
    config: SchedulerConfig,
    target: Decoder,
    local: LocalModel,
    state: LocalState,
    requests: RequestState,
    held: Drafts,
    buffer: Array,
) -> tuple[Drafts, LocalState]:
    """Gives each request the better of its `held` draft and a new one, and then spends the batch's budget."""
    parts = local_draft_layout(count).split(buffer)
    budget, max_depth, max_fan, steps, size, max_nodes = parts["bounds"]
    enough, logit_scale = as_float(parts["floats"])
    listed = parts["slots"] < config.max_running
    slots = jnp.minimum(parts["slots"], config.max_running - 1)
    length = requests.length[slots]
    room = requests.max_length[slots] - length - 1  # The last token is the target's own.
    live = listed & (room > 0) & (held.sources[slots] != Source.REMOTE.value)
    promised = promised_tokens(DraftNodes(*held.nodes[:, slots]), jnp.minimum(held.counts[slots], size))
    is_needed = (live & (promised < enough)).any() | ~listed.any()  # A warm-up lists nobody.

    drafting = _Drafting(
        config,
        target,
        TreeLimits(steps, jnp.where(live, jnp.minimum(max_depth, room), 0), max_fan),
        live,
        length=jnp.where(live, length, 2),
        last_tokens=requests.recent[slots, (length - 1) % MAX_DEPTH],
        page_table=requests.page_table[slots],
        settings=jnp.where(live[:, None], requests.settings[slots], packing.GREEDY),
        logit_scale=logit_scale,
    )

    def draft(_: Array, so_far: Grown) -> Grown:
        if isinstance(local, BlockHead):
            return drafting.by_block(local, so_far[2])
        if isinstance(local, Eagle3Head):
            return drafting.by_eagle(local, state.latest[slots], so_far[2])
        return drafting.by_model(local, state.latest[slots], so_far[2])

    # A loop of at most one trip, since XLA updates a loop's caches in place, and may copy a conditional's.
    no_nodes = DraftNodes(*jnp.zeros((len(DraftNodes._fields), count, MAX_DRAFT), jnp.int32))
    nothing = (no_nodes, jnp.zeros(count, jnp.int32), state.caches)
    nodes, sizes, caches = lax.fori_loop(0, is_needed.astype(jnp.int32), draft, nothing)

    sizes = jnp.minimum(sizes, max_nodes)
    winners = jnp.where(promised_tokens(nodes, jnp.minimum(sizes, size)) > promised, slots, config.max_running)
    merged = held.nodes.at[:, winners].set(jnp.stack(nodes), mode="drop")
    offered = held.counts.at[winners].set(sizes, mode="drop")
    counts = spend(budget, as_float(DraftNodes(*merged).probs), offered)
    sources = held.sources.at[winners].set(Source.LOCAL.value, mode="drop")
    return Drafts(counts, sources, merged), state._replace(caches=caches)


@dataclasses.dataclass(frozen=True)
class _Drafting:
    """The requests to draft for. Those that are not `live` run along, and write nothing."""

    config: SchedulerConfig
    target: Decoder
    limits: TreeLimits
    live: Array  # [R]
    length: Array  # [R]
    last_tokens: Array  # [R]
    page_table: Array  # [R, pages]
    settings: Array  # [R, SETTINGS_WIDTH]
    logit_scale: Array  # []

    @property
    def width(self) -> int:
        return self.config.local_width(len(self.live))

    def by_model(self, model: Decoder, latest: Array, caches: Caches) -> Grown:
        def expand(frontier: Frontier, state: tuple[Array, Caches]) -> tuple[TopTokens, Any]:
            nodes, masks = self._nodes(frontier, state[0], self.length)
            hidden, caches = model(nodes, state[1], decode_only=self.width == 1)
            return self._guess(model.logits(hidden), frontier.depth), (masks, caches)

        return self._grow(self._guess(model.logits(latest), 0), expand, (self._no_masks(), caches))

    def by_eagle(self, head: Eagle3Head, features: Array, caches: Caches) -> Grown:
        """A row of its cache pairs a position's feature with the next token, so it lies one behind the target's."""
        requests, rows = len(self.live), self.length - 1

        def guess(carry: Array, depth: Array | int) -> TopTokens:
            return self._guess(head.logits(self.target, carry), depth, head.token_ids())

        def expand(frontier: Frontier, state: tuple[Array, Array, Caches]) -> tuple[TopTokens, Any]:
            nodes, masks = self._nodes(frontier, state[0], rows)
            above = jnp.take_along_axis(state[1], frontier.parents[:, :, None], axis=1)
            carry, caches = head(self.target, above.reshape(len(nodes.tokens), -1), nodes, state[2])
            return guess(carry, frontier.depth), (masks, carry.reshape(above.shape), caches)

        # `local_extend` has written the root's row.
        batch = RaggedBatch(jnp.ones(requests, jnp.int32), self.page_table, rows, jnp.zeros_like(rows))
        root = ForwardBatch(self.last_tokens, rows - 1, jnp.full(requests, self.config.no_kv_slot), batch)
        carry, caches = head(self.target, features, root, caches)
        carries = jnp.repeat(carry[:, None], self.width, axis=1)
        return self._grow(guess(carry, 0), expand, (self._no_masks(), carries, caches))

    def by_block(self, head: BlockHead, caches: Caches) -> Grown:
        """One pass gives every depth. Only a Markov head makes a depth's guesses depend on their parent."""
        requests, deepest = len(self.live), self.config.local_depth(len(self.live))
        hidden, caches = head(self.target, self.last_tokens, self.length - 1, self.page_table, self.live, caches)
        hidden = hidden[:, :deepest]
        logits = head.logits(self.target, hidden.reshape(requests * deepest, -1))
        if not head.config.markov_rank:
            every_depth = self._guess(logits, jnp.tile(jnp.arange(deepest), requests), head.token_ids())

        def guess(depth: Array | int, previous: Array) -> TopTokens:
            """After the tokens `previous [R, N]`, which stand at `depth`."""
            copies = previous.shape[1]

            def at_depth(values: Array) -> Array:
                return jnp.repeat(values.reshape(requests, deepest, -1)[:, depth], copies, axis=0)

            if head.config.markov_rank:
                biased = at_depth(logits) + head.markov_bias(previous.ravel())
                tokens, probs = (part.reshape(-1, MAX_FAN) for part in self._guess(biased, depth, head.token_ids()))
            else:
                tokens, probs = map(at_depth, every_depth)
            if head.config.has_confidence:
                # The confidence head has learnt how far the target agrees, and only the scores know the noise.
                first = (probs[:, 0] + head.confidence(at_depth(hidden), previous.ravel())) / 2
                probs = jnp.minimum(probs, first[:, None]).at[:, 0].set(first)
            return TopTokens(tokens.reshape(requests, copies, -1), probs.reshape(requests, copies, -1))

        def expand(frontier: Frontier, state: tuple[()]) -> tuple[TopTokens, Any]:
            return guess(frontier.depth, frontier.tokens), state

        nodes, sizes, _ = self._trees(guess(0, self.last_tokens[:, None]), expand, ())
        return nodes, sizes, caches

    def _grow(self, first: TopTokens, expand: Callable[..., Any], state: tuple[Any, ...]) -> Grown:
        """The last part of `state` is the caches."""
        nodes, sizes, state = self._trees(first, expand, state)
        return nodes, sizes, state[-1]

    def _trees(self, first: TopTokens, expand: Callable[..., Any], state: Any) -> tuple[DraftNodes, Array, Any]:
        sizes = {"width": self.width, "deepest": self.config.local_depth(len(self.live))}
        roots = TopTokens(first.tokens[:, 0], first.probs[:, 0])
        return grow_trees(roots, expand, state, self.limits, **sizes, vocab_size=self.config.vocab_size)

    def _no_masks(self) -> Array:
        return jnp.zeros((len(self.live), self.width), jnp.int32)

    def _nodes(self, frontier: Frontier, masks: Array, prefix: Array) -> tuple[ForwardBatch, Array]:
        """A frontier as a model's input, and its masks `[R, W]`. `prefix [R]` counts the slots before the trees."""
        requests, width = frontier.tokens.shape
        places = (frontier.depth - 1) * width + jnp.arange(width)
        masks = jnp.take_along_axis(masks, frontier.parents, axis=1) | 1 << places
        sequence = jnp.repeat(jnp.arange(requests), width)
        prefix, live = prefix[sequence], self.live[sequence]
        slot_mapping = kv_slots(self.page_table, sequence, prefix + jnp.tile(places, requests), live, self.config)
        batch = RaggedBatch(jnp.full(requests, width), self.page_table, prefix, jnp.where(live, masks.ravel(), 0))
        return ForwardBatch(frontier.tokens.ravel(), prefix - 1 + frontier.depth, slot_mapping, batch), masks

    def _guess(self, logits: Array, depth: Array | int, token_ids: Array | None = None) -> TopTokens:
        """`[R, N, F]`, from `logits [R * N, vocab]` of nodes at `depth`, with the noise that the target will draw."""
        requests, rows = len(self.live), len(logits)
        sequence = jnp.repeat(jnp.arange(requests), rows // requests)
        settings = packing.unpack_settings(self.settings[sequence])
        best = functools.partial(guesses, axis=TENSOR, count=MAX_FAN)
        tokens, probs = jax.shard_map(
            lambda logits, others, ids: best(logits, *others, token_ids=ids),
            mesh=self.target.runtime.mesh,
            in_specs=(spec(None, "vocab"), spec(), spec()),
            out_specs=spec(),
            check_vma=False,
        )(logits, (self.length[sequence] + depth, settings, jnp.full(rows, self.logit_scale)), token_ids)
        return TopTokens(tokens.reshape(requests, -1, MAX_FAN), probs.reshape(requests, -1, MAX_FAN))
