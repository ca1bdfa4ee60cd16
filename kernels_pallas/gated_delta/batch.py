"""What a step asks of the op. Shapes are those of `tree_attention/batch.py`, and:

    K  key heads        R  value heads for each key head        Dk, Dv  the sizes of a key and of a value
    M  slots            L  cells in a slot's log                C  = 2 * Dk + R * Dv, channels of the conv

A sequence has a *slot*. It holds one float32 state, which covers the sequence's leading tokens, and a *log* of the
inputs of the tokens after those, which may yet be taken back. A log is a ring: position p lies in cell `p % L`. To
*fold* tokens is to run the plain recurrence over them, so that the state covers them too. A *snapshot* is a slot
without a log, from which any number of sequences may start.
"""

from typing import NamedTuple

from jax import Array

MAX_SAVES = 4  # snapshots that one sequence writes in a step


class Runs(NamedTuple):
    """Where each sequence's state stands. With a `RaggedBatch`, which says what each node sees, it describes a step.

    A sequence's nodes have consecutive positions, from `start` to its *end*. Its tokens from `folded` to `start` are in
    its log. The step folds the tokens below `settled`, from the log and then from its nodes, which are a chain up to
    there. Its other nodes are only logged. Neither `start - folded` nor `end - settled` is over L.

    A sequence without nodes changes nothing. No sequence reads a slot that another writes. All fields are int32.
    """

    slot: Array  # [S], which is left with the state at `settled`
    source: Array  # [S], the slot that has the state at `folded`: its own, or a snapshot
    folded: Array  # [S]; at 0 the state is zeros, whatever `source` holds
    settled: Array  # [S], from `folded` to the end
    start: Array  # [S]
    saves: Array  # [T], the snapshot that gets the state after this settled node, or -1
