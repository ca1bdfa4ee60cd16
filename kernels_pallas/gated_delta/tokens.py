"""The work on each token before and after the recurrence, in XLA. The TPU's back end shares it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.gated_delta import rule
from kernels_pallas.gated_delta.batch import MAX_SAVES
from kernels_pallas.gated_delta.plan import Plan
from kernels_pallas.gated_delta.state import L2_EPS, Log, Sizes, State, Weights

Loop = Callable[[Array, int, Callable[[Array, Any], Any], Any], Any]  # takes the trips, their bound, a body and a carry


class Tokens(NamedTuple):
    """The recurrence's inputs, in float32."""

    k: Array  # [..., K, 1, Dk]
    v: Array  # [..., K, R, Dv]
    g: Array  # [..., K, R, 1]
    beta: Array  # [..., K, R, 1]


def prepare(nodes: Array, qkvz: Array, ba: Array, weights: Weights, state: State, plan: Plan) -> tuple[Array, Tokens]:
    """Runs the conv, the norms and the gates of some `nodes [N]`. Returns the queries `[N, K, 1, Dk]` and the rest."""
    sizes, conv = state.sizes, weights.conv.astype(jnp.float32)
    earlier = _inputs_at(
        qkvz, state, plan, rows(plan.sequence, nodes)[:, None], rows(plan.lineage, nodes)[:, sizes.taps - 1 : 0 : -1]
    )
    inputs = [*jnp.unstack(earlier, axis=1), rows(qkvz, nodes)[..., : sizes.channels]]
    mixed = jnp.asarray(sum(each.astype(jnp.float32) * conv[:, tap] for tap, each in enumerate(inputs)))
    mixed = _rounded(jax.nn.silu(_rounded(mixed, qkvz.dtype)), qkvz.dtype)
    q, k, v = jnp.split(mixed[:, :, None], [sizes.key_dim, 2 * sizes.key_dim], axis=-1)
    q, k = (each * lax.rsqrt((each * each).sum(axis=-1, keepdims=True) + L2_EPS) for each in (q, k))
    b, a = jnp.split(rows(ba, nodes).astype(jnp.float32), 2, axis=-1)
    g, beta = -jnp.exp(weights.a_log) * jax.nn.softplus(a + weights.dt_bias), _rounded(jax.nn.sigmoid(b), ba.dtype)
    return q * sizes.key_dim**-0.5, Tokens(k, v.reshape(*g.shape, -1), g[..., None], beta[..., None])


def logged(log: Log, sizes: Sizes, slots: Array, positions: Array) -> Tokens:
    keys = _read(log.keys, slots, positions)
    k, g, beta, _ = jnp.split(keys, [sizes.key_dim + each * sizes.group for each in range(3)], axis=-1)
    v = _read(log.values, slots, positions)[..., : sizes.values].astype(jnp.float32)
    return Tokens(k[..., None, :], v.reshape(*g.shape, -1), g[..., None], beta[..., None])


def packed_keys(tokens: Tokens, sizes: Sizes) -> Array:
    """Returns the keys and gates `[N, K, Dk + gates]`, as a log holds them."""
    packed = jnp.concatenate([tokens.k[:, :, 0], tokens.g[..., 0], tokens.beta[..., 0]], axis=-1)
    return jnp.pad(packed, ((0, 0), (0, 0), (0, sizes.gates - 2 * sizes.group)))


def counted_loop(trips: Array, _: int, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    return lax.fori_loop(0, trips, body, carry)


def walk(nodes: Array, q: Array, tokens: Tokens, state: State, plan: Plan, loop: Loop) -> tuple[Array, Array]:
    """Pulls the queries of some tail `nodes [N]` back to their settled states.

    Returns those queries `[N, K, R, Dk]`, and what the unsettled tokens add to the outputs, `[N, K, R, Dv]`.
    """
    sizes, sequence, depth = state.sizes, rows(plan.sequence, nodes), rows(plan.depth, nodes)
    slot, start, first = (rows(each, sequence) for each in (plan.runs.slot, plan.runs.start, plan.first))

    def climb(steps: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        position = plan.ancestor(nodes, steps)
        token = jax.tree.map(
            lambda new, old: select(position >= start, rows(new, first + position - start), old),
            tokens,
            logged(state.log, sizes, slot, position),
        )
        earlier, share = rule.pull_back(carry[0], *token)
        return select(steps < depth, earlier, carry[0]), carry[1] + select(steps < depth, share, 0)

    queries = jnp.broadcast_to(rows(q, nodes), (len(nodes), *sizes[:3]))
    nothing = jnp.zeros((len(nodes), *tokens.v.shape[1:]))
    if state.log_size == 1:  # The only unsettled token is the node itself.
        return rule.pull_back(queries, *(rows(each, nodes) for each in tokens))
    queries, shares = loop(depth.max(), state.log_size, climb, (queries, nothing))
    return queries, shares


def walk_tails(q: Array, tokens: Tokens, state: State, plan: Plan, loop: Loop) -> tuple[Array, Array, Array]:
    """Walks from all tail nodes, which are few in a prefill. Also returns each node's row `[T]` in the results."""
    most, in_tail = len(plan.first) * state.log_size, plan.depth > 0
    nodes = places = jnp.arange(len(q))
    if most < len(q):
        nodes, places = _nodes_where(in_tail, most), jnp.cumsum(in_tail) - 1
    return *walk(nodes, q, tokens, state, plan, loop), places


def gated_norm(o: Array, qkvz: Array, weights: Weights, plan: Plan, eps: float) -> Array:
    """Norms and gates `o [T, K, R, Dv]`, giving `[T, K, R * Dv]` with zeros for padding."""
    o, dtype = _rounded(o, qkvz.dtype), qkvz.dtype
    normed = _rounded(o * lax.rsqrt((o * o).mean(axis=-1, keepdims=True) + eps), dtype)
    scaled = _rounded(normed * weights.norm.astype(jnp.float32), dtype).reshape(*o.shape[:2], -1)
    gated = scaled * jax.nn.silu(qkvz[..., -scaled.shape[2] :].astype(jnp.float32))
    return select(plan.sequence < len(plan.first), gated, 0).astype(dtype)


def remember(qkvz: Array, tokens: Tokens, o: Array, state: State, plan: Plan) -> State:
    """Stores the windows of the states that the step has stored, and logs the tails. `o` is the recurrence's output."""
    runs, sizes, size = plan.runs, state.sizes, state.log_size
    sequences, slots, nowhere = len(plan.first), len(state.log.keys), len(state.windows)
    saving = _nodes_where(runs.saves >= 0, min(sequences * MAX_SAVES, nowhere - slots), least=1)
    owners = jnp.concatenate([jnp.arange(sequences), rows(plan.sequence, saving)])
    ends = jnp.concatenate([runs.settled, rows(plan.lineage[:, 0], saving) + 1])
    saves = jnp.where(saving < len(qkvz), rows(runs.saves, saving), -1)
    targets = jnp.concatenate([jnp.where(plan.live, runs.slot, -1), saves])
    windows = _inputs_at(qkvz, state, plan, owners[:, None], ends[:, None] + jnp.arange(1 - sizes.taps, 0)).swapaxes(
        1, 2
    )

    nodes = _nodes_where(plan.depth > 0, sequences * size)
    is_logged, positions = (nodes < len(qkvz)) & (rows(plan.depth, nodes) > 0), rows(plan.lineage[:, 0], nodes)
    logs = jnp.where(is_logged, rows(runs.slot, rows(plan.sequence, nodes)), slots)
    own = Tokens(*(rows(each, nodes) for each in tokens))
    v, keys = own.v.reshape(len(nodes), sizes.key_heads, -1).astype(qkvz.dtype), packed_keys(own, sizes)
    values = jnp.concatenate([v, rows(qkvz, nodes)[..., : sizes.channels]], axis=-1)

    targets, logs = (_after(each, windows, o) for each in (jnp.where(targets < 0, nowhere, targets), logs))
    log = Log(
        *(
            _cells(old, logs, positions).set(new, mode="drop")
            for old, new in zip(state.log, (values, keys), strict=True)
        )
    )
    return State(state.matrices, state.windows.at[targets].set(windows, mode="drop"), log)


def rows(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


def select(condition: Array, chosen: Array, other: Array | float) -> Array:
    """Chooses along the leading axes."""
    return jnp.where(condition.reshape(condition.shape + (1,) * (chosen.ndim - condition.ndim)), chosen, other)


def _rounded(values: Array, dtype: Any) -> Array:
    """Rounds float32 values to a narrower type's precision. XLA may drop a pair of conversions."""
    return jnp.asarray(lax.reduce_precision(values, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant))


def _cells(array: Array, slots: Array, positions: Array) -> Any:
    """Indexes `[..., K, width]` in a log or the windows. With a slice for the heads, XLA would transpose it."""
    return array.at[slots[..., None], jnp.arange(array.shape[1]), positions[..., None] % array.shape[2]]


def _read(array: Array, slots: Array, positions: Array) -> Array:
    return jnp.asarray(_cells(array, slots, positions).get(mode="clip", wrap_negative_indices=False))


def _inputs_at(qkvz: Array, state: State, plan: Plan, sequence: Array, position: Array) -> Array:
    """Returns the conv's inputs `[..., K, C]` at some positions of some sequences, wherever they are kept."""
    sizes, runs = state.sizes, plan.runs
    slot, source, folded, start, first = (
        rows(each, sequence) for each in (runs.slot, runs.source, runs.folded, runs.start, plan.first)
    )
    new = rows(qkvz, first + position - start)[..., : sizes.channels]
    in_log = _read(state.log.values, slot, position)[..., sizes.values :]
    in_window = _read(state.windows, source, position - folded)
    return select(position >= start, new, select(position >= folded, in_log, select(position >= 0, in_window, 0)))


def _nodes_where(chosen: Array, most: int, least: int = 2) -> Array:
    """Returns nodes that include the `chosen [T]`, of which there are at `most` so many. Padding is T."""
    # XLA would make slices of a single write, fuse them with the reads, and copy the array. So there must be two.
    if most >= len(chosen):
        return jnp.arange(max(len(chosen), least))
    return (jnp.cumsum(chosen) <= jnp.arange(max(most, least))[:, None]).sum(axis=1)


def _after(indices: Array, *reads: Array) -> Array:
    """Makes a write's indices depend on the results of reads. Unless it must follow them, XLA copies the array."""
    anything = sum(jnp.isnan(each.ravel()[0]).astype(jnp.int32) for each in lax.optimization_barrier(reads))
    return jnp.maximum(indices, -anything)
