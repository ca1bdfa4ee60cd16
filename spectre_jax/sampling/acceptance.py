"""Tree acceptance. With shared noise it needs no probabilities: follow the child that matches."""

import jax.numpy as jnp
from jax import Array

from spectre_jax.core.tree import MAX_CHAIN


def accepted_rows(sampled: Array, tokens: Array, parents: Array) -> Array:
    """Tells which logit rows lie on the path that plain decoding would have taken. All arguments are `[R]`.

    Row `i` holds `tokens[i]`, and the target sampled `sampled[i]` to follow it. A root is its own parent.
    """
    accepted = (parents == jnp.arange(len(parents))) | (tokens == sampled[parents])
    # Each pass doubles how far up its path a row has checked.
    for _ in range(MAX_CHAIN.bit_length()):
        accepted, parents = accepted & accepted[parents], parents[parents]
    return accepted


def path_tokens(tokens: Array, parents: Array) -> Array:
    """Returns the draft tokens `[R, 1 + MAX_CHAIN]` on each row's path, from its own upwards, and then -1s."""
    paths = jnp.where(parents == jnp.arange(len(parents)), -1, tokens)[:, None]
    for _ in range(MAX_CHAIN.bit_length()):
        paths, parents = jnp.hstack([paths, paths[parents]]), parents[parents]
    return paths
