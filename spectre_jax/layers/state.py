"""What a layer remembers between passes. The runner allocates, sizes and commits state only through this interface."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from spectre_jax.layers import nnx


class Pool(Protocol):
    """The sizes that the cache manager allocates within. A `SchedulerConfig` has them."""

    @property
    def num_pages(self) -> int: ...

    @property
    def page_size(self) -> int: ...

    @property
    def max_running(self) -> int: ...


class PoolSizes(NamedTuple):
    num_pages: int
    page_size: int
    max_running: int = 0


class TokenMixer(nnx.Module):
    """The part of a block through which tokens see each other, and so the only one that has state."""

    def state_spec(self, pool: Pool) -> Any:
        """Declares its state as abstract, sharded arrays, which start as zeros.

        State that goes by token has an axis of `pool.num_pages`. State that goes by request has one of `max_running`.
        """
        raise NotImplementedError

    def __call__(self, x: Array, state: Any, metadata: Any) -> tuple[Array, Any]:
        """Returns the output `[T, hidden]` and the new state. Draft tokens go through it too, and may be rejected."""
        raise NotImplementedError

    def commit(self, states: list[Any], moves: Array) -> list[Any]:
        """Brings the states of several layers of this kind to where plain decoding would have left them.

        `moves [2, R]` has the KV slots in which accepted tokens were computed, above those in which they belong.
        """
        raise NotImplementedError


class StatefulModel(nnx.Module):
    """A target or a drafter. Its state is a list, with an entry for each of its `mixers`."""

    @property
    def mixers(self) -> list[TokenMixer]:
        raise NotImplementedError

    def state_specs(self, pool: Pool) -> list[Any]:
        return [mixer.state_spec(pool) for mixer in self.mixers]

    @property
    def kv_bytes_per_token(self) -> int:
        """Counts the state that goes by token, over all layers and devices."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.state_specs(PoolSizes(1, 1))))


def commit_layers(mixers: Sequence[TokenMixer], states: list[Any], moves: Array) -> list[Any]:
    """Neighbouring layers of one kind commit together, so that they can share a kernel."""
    committed: list[Any] = []
    for _, alike in itertools.groupby(zip(mixers, states, strict=True), key=lambda pair: type(pair[0])):
        own_mixers, own_states = zip(*alike, strict=True)
        committed += own_mixers[0].commit(list(own_states), moves)
    return committed
