"""Asks a step's grammars for their masks. One that fails takes down only its own request."""

import logging
from typing import Any

import numpy as np

from spectre_jax.core.errors import SpectreError, first_line
from spectre_jax.core.request import Request
from spectre_jax.core.tree import TokenTree
from spectre_jax.runner.step_inputs import LogitRows

logger = logging.getLogger(__name__)


def grammar_masks(
    requests: dict[int, Request], table: Any, vocab_size: int
) -> tuple[list[tuple[int, np.ndarray]], dict[int, SpectreError]]:
    """The rows that a grammar restricts, with their masks; and the failures. Keys are indices into `Batch.sampled`.

    `table` has the step's `LogitRows`: the device has chosen the drafts before its pass starts.
    """
    rows = LogitRows(*np.asarray(table))
    masks: list[tuple[int, np.ndarray]] = []
    errors: dict[int, SpectreError] = {}
    for index, request in requests.items():
        grammar, own = request.sampling.grammar, np.flatnonzero(rows.sequence == index)
        if not (grammar and own.size) or request.finished:
            continue
        root, draft = own[0], own[1:]
        tree = TokenTree(tuple(rows.token[draft].tolist()), tuple((rows.parent[draft] - root - 1).tolist()))
        try:
            by_node = grammar.masks(request.sequence.tokens[request.sampling.prompt_len :], tree)
            if any(32 * len(mask) < vocab_size for mask in by_node.values()):
                raise ValueError("a mask is shorter than the vocabulary")
            masks += [(root + 1 + node, mask) for node, mask in by_node.items()]
        except BaseException as cause:  # A panic in a Rust library is not an `Exception`.
            errors[index] = _explained(cause)
    return masks, errors


def grammar_failure(request: Request, tokens: list[int]) -> SpectreError | None:
    """Why a step's `tokens` can't be trusted to follow the request's grammar, if they can't."""
    try:
        return request.sampling.grammar.failure(tokens) if request.sampling.grammar else None
    except BaseException as cause:
        return _explained(cause)


def _explained(cause: BaseException) -> SpectreError:
    if isinstance(cause, KeyboardInterrupt | SystemExit):
        raise cause
    if isinstance(cause, SpectreError):
        return cause
    logger.error("a request's grammar failed", exc_info=cause)
    return SpectreError(f"the request's grammar failed: {first_line(cause)}")
