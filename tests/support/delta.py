"""Drives the gated delta op as the engine does, and checks each step against the reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.gated_delta import reference
from kernels_pallas.gated_delta.api import Weights, gated_delta, make_plan, move_log, state_shapes
from kernels_pallas.gated_delta.batch import MAX_SAVES, Runs
from kernels_pallas.tree_attention.batch import RaggedBatch

EPS = 1e-6
# Shares of the largest value, for outputs and for states. A conv's output may round to either neighbour.
TOLERANCES = {"float32": (1e-4, 1e-5), "bfloat16": (3e-2, 1e-2)}


def op(kernel, qkvz, ba, weights, state, ragged, runs):
    return gated_delta(qkvz, ba, weights, state, make_plan(ragged, runs, kernel), eps=EPS, kernel=kernel)


def joined_op(kernel, qkvz, ba, weights, state, ragged, runs):
    """Passes b and a as columns of `qkvz`."""
    padding = np.full((*ba.shape[:2], state.sizes.joined - state.sizes.projected - ba.shape[2]), np.nan, ba.dtype)
    return jitted_op(kernel, np.concatenate([qkvz, ba, padding], axis=2), None, weights, state, ragged, runs)


jitted_op = jax.jit(op, static_argnums=0, donate_argnums=4)
jitted_move = jax.jit(move_log, static_argnums=3, donate_argnums=0)


def abstract_step(sizes, dtype, nodes, sequences, log_size, slots=3):
    """Returns the shapes of `op`'s arguments, after its kernel."""
    shape, heads = jax.ShapeDtypeStruct, sizes.key_heads
    gate, rows, each_node = shape(sizes[:2], "float32"), shape((sequences,), "int32"), shape((nodes,), "int32")
    return (
        shape((nodes, heads, sizes.channels + sizes.values), dtype),
        shape((nodes, heads, 2 * sizes.group), dtype),
        Weights(shape((heads, sizes.taps, sizes.channels), dtype), gate, gate, shape((sizes.value_dim,), dtype)),
        state_shapes(sizes, dtype, slots, 6, log_size),
        RaggedBatch(rows, shape((sequences, 1), "int32"), each_node, each_node),
        Runs(*[rows] * 5, each_node),
    )


@dataclasses.dataclass
class Sequence:
    slot: int
    source: int
    pasts: list  # after each number of positions: the reference's past at the last of them
    folded: int = 0
    parents: dict = dataclasses.field(default_factory=dict)  # of the positions that are in a tree

    @property
    def length(self):
        return len(self.pasts) - 1

    @property
    def prefix(self):
        return min(self.parents, default=self.length)

    def path(self, position):
        """Returns the positions in the tree that lead to this one."""
        return [*self.path(self.parents[position]), position] if position in self.parents else []


@dataclasses.dataclass
class Run:
    """A sequence's nodes in a step: a `chain` of so many, and then tree nodes with these `parents`."""

    sequence: Sequence
    settled: int
    chain: int = 0
    parents: tuple = ()
    saves: dict = dataclasses.field(default_factory=dict)  # from a position to a snapshot
    spoilt: tuple = ()  # positions whose inputs are not finite


class Layer:
    """Every slot, cell and padding node starts as NaN."""

    def __init__(self, kernel, sizes, dtype, *, log_size, nodes, slots=3, snapshots=MAX_SAVES, seed=0, step=jitted_op):
        self.kernel, self.sizes, self.dtype, self.run_op = kernel, sizes, jnp.dtype(dtype), step
        self.log_size, self.nodes, self.slots, self.rng = log_size, nodes, slots, np.random.default_rng(seed)
        shapes = state_shapes(sizes, dtype, slots, snapshots, log_size)
        self.state = jax.tree.map(lambda like: jnp.asarray(np.full(like.shape, np.nan, like.dtype)), shapes)
        self.snapshots = {}
        self.weights = Weights(
            self.rng.normal(0, 0.5, (sizes.key_heads, sizes.taps, sizes.channels)).astype(self.dtype),
            self.rng.uniform(-4, 1, sizes[:2]).astype(np.float32),
            self.rng.normal(size=sizes[:2]).astype(np.float32),
            self.rng.uniform(0.5, 1.5, sizes.value_dim).astype(self.dtype),
        )

    def token(self):
        widths = self.sizes.channels + self.sizes.values, 2 * self.sizes.group
        return [self.rng.normal(size=(self.sizes.key_heads, width)).astype(self.dtype) for width in widths]

    def begin(self, slot, snapshot=None):
        if snapshot is None:
            return Sequence(slot, 99, [reference.empty(self.sizes)])  # Its source is never read.
        length, past = self.snapshots[snapshot]
        return Sequence(slot, snapshot, [None] * length + [past], length)

    def step(self, runs):
        """Runs a step, whose unused rows are None, and checks the outputs and all of the state."""
        fields, nodes = np.zeros((6, self.slots), np.int32), []
        fields[:5] = self.rng.integers(0, 40, (5, self.slots))  # An unused row may hold anything.
        for row, run in enumerate(runs):
            if run:
                own, start = run.sequence, run.sequence.length
                nodes += self._nodes(run)
                fields[:, row] = own.slot, own.source, own.folded, run.settled, start, own.length - start
        like = *self.token(), 0, 0, 0, np.zeros((self.sizes.key_heads, self.sizes.values))  # for a step without nodes
        qkvz, ba, prefix, masks, saves, expected = zip(*nodes, like, strict=True)

        def padded(rows, value):
            rows = np.stack(rows)[:-1]
            return np.concatenate([rows, np.full((self.nodes - len(rows), *rows.shape[1:]), value, rows.dtype)])

        words = [[mask >> low & 0xFFFFFFFF for low in range(0, min(self.log_size, 128), 32)] for mask in masks]
        ancestors = padded(np.array(words, np.uint32).view(np.int32), -1)
        ragged = RaggedBatch(fields[5], fields[5][:, None], padded(np.int32(prefix), 0), ancestors)
        inputs = padded(qkvz, np.nan), padded(ba, np.nan), self.weights
        before = np.array(self.state.matrices)
        out, self.state = self.run_op(
            self.kernel, *inputs, self.state, ragged, Runs(*fields[:5], padded(np.int32(saves), -1))
        )
        assert_close(out, padded(expected, 0), TOLERANCES[self.dtype.name][0])
        self._check_states([run for run in runs if run], before)

    def keep(self, leaves):
        """Keeps the path to a position of each sequence's tree, from pairs of those, and drops the other nodes."""
        moves, size = [], self.log_size
        for own, leaf in leaves:
            path, prefix = own.path(leaf), own.prefix
            moves += [[own.slot * size + each % size for each in pair] for pair in enumerate(path, prefix)]
            own.pasts, own.parents = own.pasts[: prefix + 1] + [own.pasts[each + 1] for each in path], {}
        moves = [(source, destination) for destination, source in moves if source != destination]
        moves += [(self.slots * size,) * 2] * (self.slots * size - len(moves))
        (self.state,) = jitted_move([self.state], *np.int32(moves).T, self.kernel)

    def _nodes(self, run):
        own = run.sequence
        for parent in [None] * run.chain + list(run.parents):
            position, (qkvz, ba) = own.length, self.token()
            if position in run.spoilt:
                qkvz[:], ba[:] = np.inf, np.nan
            if parent is not None:
                own.parents[position] = parent
            past = own.pasts[position if parent is None else parent + 1]
            expected, past = jax.device_get(reference.step(past, qkvz, ba, self.weights, EPS))
            own.pasts.append(past)
            if position in run.saves:
                self.snapshots[run.saves[position]] = position + 1, past
            mask = sum(1 << each - own.prefix for each in own.path(position))
            yield qkvz, ba, own.prefix, mask, run.saves.get(position, -1), expected

    def _check_states(self, runs, before):
        matrices, windows, written = np.asarray(self.state.matrices), np.asarray(self.state.windows), {}
        for run in runs:
            own = run.sequence
            own.folded, own.source = run.settled, own.slot
            written |= {own.slot: own.pasts[run.settled], **{to: own.pasts[at + 1] for at, to in run.saves.items()}}
        for slot, past in written.items():
            assert_close(matrices[slot], past.matrices, TOLERANCES[self.dtype.name][1])
            np.testing.assert_array_equal(np.float64(windows[slot]), past.window)
        others = [slot for slot in range(len(before)) if slot not in written]
        np.testing.assert_array_equal(matrices[others], before[others])


def assert_close(actual, expected, tolerance):
    actual, expected = (np.asarray(each).astype(np.float64) for each in (actual, expected))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(actual), finite)
    np.testing.assert_allclose(actual[finite], expected[finite], atol=tolerance * abs(expected[finite]).max(initial=0))


def random_steps(layer, steps, *, drafter):
    """Runs a random mix of a target's passes, or of a drafter's, with arrivals in used slots and from snapshots."""
    rng, running = layer.rng, {}
    for _ in range(steps):
        runs, room, free = [], layer.nodes, set(range(layer.slots, len(layer.state.matrices)))
        for slot in range(layer.slots):
            if slot not in running or rng.random() < 0.15:
                running[slot] = layer.begin(slot, rng.choice([None, *layer.snapshots]))
        free -= {own.source for own in running.values()}
        for slot in rng.permutation(layer.slots):
            idle = not room or (rng.random() < 0.15 and any(runs))
            runs.append(None if idle else _random_run(layer, running[slot], room, free, drafter))
            room -= 0 if idle else runs[-1].chain + len(runs[-1].parents)
        layer.step(runs)
        trees = [own for own in running.values() if own.parents]
        ended = [own for own in trees if not drafter or _is_full(layer, own) or rng.random() < 0.3]
        layer.keep([(own, rng.choice(list(own.parents))) for own in ended])
        for own in running.values():
            if drafter and not own.parents and rng.random() < 0.3:
                del own.pasts[rng.integers(own.folded, own.length + 1) + 1 :]


def _is_full(layer, own):
    return len(own.parents) >= min(layer.log_size, 128)


def _random_run(layer, own, room, free, drafter):
    rng, start, size = layer.rng, own.length, layer.log_size
    if not own.parents and (own.source != own.slot or not start or rng.random() < 0.25):
        count = int(rng.integers(1, room + 1))
        settled = int(rng.integers(max(own.folded, start + count - (size if drafter else 1)), start + count + 1))
        positions = rng.permutation(np.arange(start, settled))[: rng.integers(MAX_SAVES + 1)]
        return Run(own, settled, count, saves={int(each): free.pop() for each in positions[: len(free)]})
    count = int(rng.integers(1, min(room, min(size, 128) - len(own.parents)) + 1))
    settled = int(rng.integers(max(own.folded, start + count - size), own.prefix + 1)) if drafter else start
    lowest = own.prefix if own.parents or not drafter else own.prefix - 1
    parents = [
        each - 1 if each == own.prefix or rng.random() < 0.5 else int(rng.integers(lowest, each))
        for each in range(start, start + count)
    ]
    return Run(own, settled, parents=tuple(parents))
