"""What a layer remembers between passes. The runner allocates, sizes and commits state only through this interface."""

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

    @property
    def snapshots(self) -> int: ...

    @property
    def log_size(self) -> int: ...


class PoolSizes(NamedTuple):
    num_pages: int
    page_size: int
    max_running: int = 0
    snapshots: int = 0  # of a recurrent state, for the prefix cache
    log_size: int = 1  # tokens past a request's recurrent state that can be taken back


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

        `moves` has the KV slots `[R]` in which accepted tokens were computed, above those in which they belong. With
        recurrent layers, two more rows say the same of the cells of their logs.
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
        return self._state_bytes(PoolSizes(1, 1))

    def slot_bytes(self, pool: Pool) -> int:
        """Counts the state that goes by request, with its log."""
        return self._state_bytes(PoolSizes(0, 1, 1, 0, pool.log_size))

    @property
    def snapshot_bytes(self) -> int:
        return self._state_bytes(PoolSizes(0, 1, snapshots=1))

    def _state_bytes(self, pool: Pool) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.state_specs(pool)))


def commit_layers(mixers: Sequence[TokenMixer], states: list[Any], moves: Array) -> list[Any]:
    """The layers of one kind commit together, so that they can share a kernel."""
    committed: dict[int, Any] = {}
    for kind in dict.fromkeys(map(type, mixers)):
        layers = [layer for layer, mixer in enumerate(mixers) if type(mixer) is kind]
        committed |= zip(layers, mixers[layers[0]].commit([states[layer] for layer in layers], moves), strict=True)
    return [committed[layer] for layer in range(len(states))]
