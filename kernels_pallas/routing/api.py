"""The op's entry point, its input checks and its XLA back end. Shapes are named in `grouped_matmul/groups.py`."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.grouped_matmul.groups import Groups, make_groups
from kernels_pallas.kernel import Kernel
from kernels_pallas.routing.sizes import RoutingSizes


def route(scores: Array, live: Array, first: Array, sizes: RoutingSizes, kernel: Kernel) -> tuple[Groups, Array]:
    """Groups the tokens for this device's experts, which start at `first []`. Also returns their shares `[T, C]`.

    A token takes the experts with its highest `scores [T, all experts]`, the lower one in a tie. Their shares are the
    softmax of the scores. A token that isn't `live [T]` joins no group, whatever its scores hold.
    """
    if scores.dtype != jnp.float32 or live.shape != scores.shape[:1]:
        raise ValueError(f"cannot route {live.shape} tokens by {scores.dtype} scores of {scores.shape}")
    if sizes.per_token > scores.shape[1]:
        raise ValueError(f"a token cannot choose {sizes.per_token} of {scores.shape[1]} experts")
    if kernel.name == "xla":
        return _route_in_xla(scores, live, first, sizes)
    if kernel.name != "gpu":
        raise ValueError(f"routing has no {kernel.name} kernel")
    from kernels_pallas.routing import gpu  # on use, since it is slow to load

    return gpu.route(scores, live, first, sizes, kernel.interpret)


def _route_in_xla(scores: Array, live: Array, first: Array, sizes: RoutingSizes) -> tuple[Groups, Array]:
    """Routes on any platform. On a GPU this takes a dozen launches."""
    shares, chosen = lax.top_k(jax.nn.softmax(scores), sizes.per_token)
    if sizes.normalise:
        shares /= shares.sum(axis=1, keepdims=True)
    chosen = jnp.where(live[:, None], chosen - first, -1)
    return make_groups(chosen, sizes.experts_here, sizes.tile_rows), shares
