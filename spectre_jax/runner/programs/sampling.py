"""From a step's logits to its tokens: penalties, grammar masks, sampling with acceptance, and logprobs.

They are programs of their own so that a step runs only those that its requests need.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from spectre_jax.compile.options import SMALL_KERNELS, WIDE_VECTORS
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.params import MAX_LISTED_LOGPROBS
from spectre_jax.core.samplers import Sampler
from spectre_jax.parallel.mesh import TENSOR, spec
from spectre_jax.runner.programs.inputs import PADDING, ROWS, LogitRows
from spectre_jax.runner.programs.passes import LOGITS, MOVES
from spectre_jax.runner.programs.program import Context, Program, Register, program
from spectre_jax.runner.programs.requests import REQUESTS, RequestState
from spectre_jax.sampling import penalties
from spectre_jax.sampling.acceptance import accepted_rows, path_tokens
from spectre_jax.sampling.candidates import by_vocab
from spectre_jax.sampling.logprobs import logprob_table
from spectre_jax.sampling.masks import apply_masks, pack_masks
from spectre_jax.sampling.penalties import PenaltyState
from spectre_jax.sampling.sampler import NOT_FINITE, SAMPLERS, UNSETTLED
from spectre_jax.sampling.settings import GREEDY, unpack_settings

RESULT_HEIGHT = 1 + len(LogitRows._fields)
_PENALTY_SPECS = PenaltyState._make([spec(None, "vocab"), spec(None, "vocab"), spec(), spec()])


def _penalties_spec(context: Context, _: int) -> PenaltyState:
    requests, vocab_size = context.config.max_running, context.model.sharded.vocab_size
    counts, biases = (context.array((requests, vocab_size), kind, (None, "vocab")) for kind in (jnp.int32, jnp.float32))
    settings = context.array((requests, penalties.PENALTY_SETTINGS_WIDTH))
    return PenaltyState(counts, biases, context.array((requests,)), settings)


_PENALTIES = Register(_penalties_spec, persistent=True)
# Each request's `token_ids_logprob`.
_LISTED = Register(lambda context, _: context.array((context.config.max_running, MAX_LISTED_LOGPROBS)), persistent=True)
# The token after each logit row on an accepted path, and -1 for the other rows, above the `LogitRows` themselves.
_RESULT = Register(lambda context, rows: context.array((RESULT_HEIGHT, rows)))
_LOGPROBS = Register(lambda context, rows: None)  # Only the host reads it.


def _once(config: SchedulerConfig) -> Sequence[int]:
    return [0] if config.serves else []


def _row_buckets(config: SchedulerConfig) -> Sequence[int]:
    return config.coarse_buckets_for(config.verified_rows) if config.serves else ()


@program(
    buckets=_once,
    reads=(_PENALTIES,),
    writes=(_PENALTIES,),
    donates=(_PENALTIES,),
    idle=lambda *_: np.zeros(penalties.LOAD_SIZE, np.int32),  # Admitting a request clears the row again.
)
def load_penalties(context: Context, _bucket: int, state: PenaltyState, buffer: Array) -> PenaltyState:
    load = functools.partial(penalties.load_penalties, axis=TENSOR)
    return context.runtime.on_each_device(load, (_PENALTY_SPECS, spec()), _PENALTY_SPECS)(state, buffer)


@program(
    buckets=_row_buckets,
    reads=(LOGITS, _PENALTIES, REQUESTS, ROWS),
    writes=(LOGITS, _PENALTIES),
    donates=(LOGITS, _PENALTIES),
    sizes_pool=True,
    cpu_options=SMALL_KERNELS,
)
def penalize(
    context: Context, size: int, logits: Array, state: PenaltyState, requests: RequestState, table: Array
) -> tuple[Array, PenaltyState]:
    def on_shard(
        logits: Array, state: PenaltyState, requests: RequestState, rows: LogitRows
    ) -> tuple[Array, PenaltyState]:
        state = penalties.count_tokens(state, requests.length * requests.penalized, requests.recent, TENSOR)
        indices, paths = rows.request_index, path_tokens(rows.token, rows.parent)
        applies = requests.penalized[indices] > 0
        return penalties.apply_penalties(logits, state, indices, applies, rows.position, paths, TENSOR), state

    specs = (spec(None, "vocab"), _PENALTY_SPECS)
    on_each = context.runtime.on_each_device(on_shard, (*specs, spec(), spec()), specs)
    return on_each(logits, state, requests, LogitRows(*table[:, :size]))


@program(
    buckets=_row_buckets,
    reads=(LOGITS,),
    writes=(LOGITS,),
    donates=(LOGITS,),
    idle=lambda config, size: pack_masks([], size, config.vocab_size),
)
def mask(_context: Context, _size: int, logits: Array, buffer: Array) -> Array:
    return apply_masks(logits, buffer)


def _sample(
    sampler: Sampler, context: Context, size: int, logits: Array, requests: RequestState, table: Array
) -> tuple[RequestState, Array, Array]:
    """Samples after every row, accepts the matching paths, and commits their tokens.

    A path ends in NOT_FINITE at a row whose logits are unsound, and in UNSETTLED at one that needs the bisection.
    """
    table, config = table[:, :size], context.config
    rows = LogitRows(*table)
    accepted = rows.sequence != PADDING
    settings = unpack_settings(jnp.where(accepted[:, None], requests.settings[rows.request_index], GREEDY))
    sampled = by_vocab(context.runtime.mesh, SAMPLERS[sampler], logits, rows.position, settings)
    sampled = lax.optimization_barrier(sampled)  # Or XLA would repeat the sampler's last steps in each that follows.
    if config.draft_tokens > 1:
        accepted &= accepted_rows(sampled, rows.token, rows.parent)
    chosen = jnp.where(accepted, sampled, -1)
    misplaced = accepted & (rows.kv_slot != rows.accepted_kv_slot)
    places = [rows.kv_slot, rows.accepted_kv_slot]
    if config.is_hybrid:
        root = rows.position - 1 - rows.depth
        places += [config.log_cell(rows.request_index, each) for each in (root + 1 + rows.rank, rows.position - 1)]
        indices = jnp.where(accepted, rows.request_index, config.max_running)
        requests = requests._replace(folded=requests.folded.at[indices].set(root, mode="drop"))
    moves = jnp.where(misplaced, jnp.stack(places), np.array(config.no_move)[:, None])

    # The next step may be queued before the host hears of either. Any token will do for a request that has failed.
    committed = jnp.where(chosen == NOT_FINITE, 0, jnp.where(chosen == UNSETTLED, -1, chosen))
    if sampler in (Sampler.TOP_K, Sampler.GENERAL):  # A prefill that gives no token leaves nothing to decode from.
        restarts = (chosen == UNSETTLED) & (requests.length[rows.request_index] == 0)
        indices = jnp.where(restarts, rows.request_index, config.max_running)
        requests = requests._replace(max_length=requests.max_length.at[indices].set(0, mode="drop"))
    return requests.append(rows.request_index, rows.position, committed), jnp.vstack([chosen, table]), moves.ravel()


SAMPLE = {
    sampler: Program(
        f"sample_{sampler.name.lower()}",
        functools.partial(_sample, sampler),
        _row_buckets,
        reads=(LOGITS, REQUESTS, ROWS),
        writes=(REQUESTS, _RESULT, MOVES),
        donates=(REQUESTS,),
        result=_RESULT,
        sizes_pool=sampler >= Sampler.GENERAL,
        cpu_options=SMALL_KERNELS | (WIDE_VECTORS if sampler == Sampler.GENERAL else {}),  # It hashes every token.
    )
    for sampler in Sampler
}


def pack_prompt_rows(tokens: np.ndarray, request_indices: np.ndarray, size: int) -> np.ndarray:
    """Returns a result as from `sample`, in which these prompt tokens were chosen."""
    result = np.zeros((RESULT_HEIGHT, size), np.int32)
    result[0, : len(tokens)] = tokens
    LogitRows(*result[1:]).request_index[: len(tokens)] = request_indices
    return result.ravel()


set_result = Program(
    "set_result", None, _row_buckets, writes=(_RESULT,), idle=lambda _, size: np.zeros(RESULT_HEIGHT * size, np.int32)
)
set_listed = Program(
    "set_listed",
    None,
    _once,
    writes=(_LISTED,),
    idle=lambda config, _: np.zeros(config.max_running * MAX_LISTED_LOGPROBS, np.int32),
)


@program(
    buckets=_row_buckets,
    reads=(LOGITS, REQUESTS, _RESULT, _LISTED),
    writes=(_LOGPROBS,),
    result=_LOGPROBS,
    sizes_pool=True,
    cpu_options=SMALL_KERNELS,
)
def logprobs(
    context: Context, _size: int, logits: Array, requests: RequestState, result: Array, listed: Array
) -> Array:
    """A prompt's rows come with position 0, and are never scaled."""
    rows = LogitRows(*result[1:])
    indices = rows.request_index
    scales = (requests.scales_logprobs[indices] > 0) & (rows.position > 0)
    temperatures = jnp.where(scales, unpack_settings(requests.settings[indices]).divisor, 1.0)
    return by_vocab(context.runtime.mesh, logprob_table, logits, result[0], listed[indices], temperatures)
