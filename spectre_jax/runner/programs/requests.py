"""The running requests' state on the device. A request's index is its row in each table."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from spectre_jax.compile.options import SMALL_KERNELS
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.request import Request
from spectre_jax.core.tree import MAX_DEPTH
from spectre_jax.runner.buffers import Layout
from spectre_jax.runner.programs.program import Context, Register, program
from spectre_jax.sampling.settings import SETTINGS_WIDTH, pack_settings

_REQUESTS_PER_CALL = 16
_PAGES_PER_CALL = 512


class RequestState(NamedTuple):
    """The tables, for M request indices. All are int32."""

    length: Array  # [M], of prompt and output; 0 until the first token is sampled
    max_length: Array  # [M]
    folded: Array  # [M], the leading tokens that a recurrent state covers: all before the last step's root
    penalized: Array  # [M], whether the request's row of `PenaltyState` applies
    scales_logprobs: Array  # [M], whether they are reported at the sampling temperature
    settings: Array  # [M, SETTINGS_WIDTH], for the sampler
    recent: Array  # [M, MAX_DEPTH], the latest sampled tokens, each at its position modulo MAX_DEPTH
    page_table: Array  # [M, pages]

    def append(self, indices: Array, positions: Array, tokens: Array) -> "RequestState":
        """Commits `tokens [R]` at `positions [R]`. A token of -1 is skipped."""
        indices = jnp.where(tokens < 0, len(self.length), indices)
        return self._replace(
            length=self.length.at[indices].max(positions + 1, mode="drop"),
            recent=self.recent.at[indices, positions % MAX_DEPTH].set(tokens, mode="drop"),
        )


def _state_spec(context: Context, _: int) -> RequestState:
    config = context.config
    rows = (*[()] * 5, (SETTINGS_WIDTH,), (MAX_DEPTH,), (config.pages_per_sequence,))
    return RequestState._make(context.array((config.max_running, *row)) for row in rows)


REQUESTS = Register(_state_spec, persistent=True)


@functools.cache
def _layout() -> Layout:
    per_request = dict.fromkeys(("indices", "max_length", "penalized", "scales_logprobs"), (_REQUESTS_PER_CALL,))
    return Layout({**per_request, "settings": (_REQUESTS_PER_CALL, SETTINGS_WIDTH), "pages": (_PAGES_PER_CALL, 3)})


def _pack(admitted: Sequence[Request], pages: Sequence[tuple[int, int, int]], config: SchedulerConfig) -> np.ndarray:
    """Padding has a request index that is out of range."""
    buffer, parts = _layout().allocate()
    parts["indices"][:] = config.max_running
    parts["pages"][:] = config.max_running
    for row, request in enumerate(admitted):
        sampling = request.sampling
        parts["indices"][row] = request.index
        parts["max_length"][row] = request.max_len
        parts["penalized"][row] = sampling.penalized
        parts["scales_logprobs"][row] = sampling.params.logprobs_mode == "scaled"
        parts["settings"][row] = pack_settings(sampling.params, sampling.seed)
    if pages:
        parts["pages"][: len(pages)] = pages
    return buffer


def pack_updates(
    admitted: Sequence[Request], new_pages: Sequence[tuple[int, int, int]], config: SchedulerConfig
) -> Iterator[np.ndarray]:
    """Packs a step's changes into buffers of one shape."""
    while admitted or new_pages:
        yield _pack(admitted[:_REQUESTS_PER_CALL], new_pages[:_PAGES_PER_CALL], config)
        admitted = admitted[_REQUESTS_PER_CALL:]
        new_pages = new_pages[_PAGES_PER_CALL:]


@program(
    buckets=lambda config: [0] if config.serves else [],
    reads=(REQUESTS,),
    writes=(REQUESTS,),
    donates=(REQUESTS,),
    idle=lambda config, _: _pack((), (), config),
    cpu_options=SMALL_KERNELS,
)
def update(_context: Context, _bucket: int, state: RequestState, buffer: Array) -> RequestState:
    """Starts the newly admitted requests, and extends the page table."""
    parts = _layout().split(buffer)
    indices = parts["indices"]
    owners, columns, pages = parts["pages"].T
    return state._replace(
        length=state.length.at[indices].set(0, mode="drop"),
        max_length=state.max_length.at[indices].set(parts["max_length"], mode="drop"),
        penalized=state.penalized.at[indices].set(parts["penalized"], mode="drop"),
        scales_logprobs=state.scales_logprobs.at[indices].set(parts["scales_logprobs"], mode="drop"),
        settings=state.settings.at[indices].set(parts["settings"], mode="drop"),
        page_table=state.page_table.at[owners, columns].set(pages, mode="drop"),
    )
