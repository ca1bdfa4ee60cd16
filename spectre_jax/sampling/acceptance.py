"""Tree acceptance. With shared noise it needs no probabilities: follow the child that matches."""

import jax.numpy as jnp
from jax import Array

from spectre_jax.core.tree import MAX_NODES


def accepted_rows(sampled: Array, tokens: Array, parents: Array) -> Array:
    """Tells which logit rows lie on the path that plain decoding would have taken. All arguments are `[R]`.

    Row `i` holds `tokens[i]`, and the target sampled `sampled[i]` to follow it. A root is its own parent.
    """
    accepted = (parents == jnp.arange(len(parents))) | (tokens == sampled[parents])
    # Each pass doubles how far up its path a row has checked.
    for _ in range(MAX_NODES.bit_length()):
        accepted, parents = accepted & accepted[parents], parents[parents]
    return accepted
