"""Chooses the buckets, and divides a device's memory between the weights, the steps and the KV pool."""

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SMALLEST_TREE, LocalDrafterConfig, SchedulerConfig, buckets_up_to, whole_words
from spectre_jax.core.errors import InputError, SpectreError, first_line
from spectre_jax.core.tree import MAX_CHAIN, MAX_GROWN, MAX_NODES
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.layers.state import StatefulModel
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import LocalDrafter, TreeShape
from spectre_jax.platform.defaults import GPU_MEMORY_SHARE, PLATFORM_DEFAULTS, PlatformDefaults, page_size_for
from spectre_jax.platform.devices import Footprint
from spectre_jax.platform.host import host_bytes
from spectre_jax.runner.programs.passes import longest_short_step
from spectre_jax.runner.programs.program_set import ProgramSet

_CPU_POOL_BYTES = 1 << 30
_CPU_PREFILL_CHUNK = 128
_CPU_WIDTH, _CPU_WIDEST_STEP = 2, 4
_PREFILL_CHUNKS = {35: 2048, 60: 4096, 160: 8192, math.inf: 16384}  # SGLang's, for a device of fewer GiB than the key

_SLACK_BYTES = 768 << 20  # for the allocator's gaps, and the small programs
_TPU_SLACK = 0.03  # of a device, if that is more: a TPU keeps the programs' code there too
_POOL_BITS = 6
# Of the memory that the weights and steps leave, the most that a hybrid's recurrent states get by default. For
# Qwen3.5-27B that is about a snapshot for each running request, as conversations need.
_SLOTS_SHARE, _SNAPSHOTS_SHARE = 0.36, 0.24
_SNAPSHOTS_PER_REQUEST = 2
_SHARE_BESIDE_GIVEN_KV = 0.8  # The rest allows for an error in the estimate of the steps' memory.


class DoesNotFit(InputError):
    """The devices have too little memory."""


def choose_scheduler_config(
    model: Decoder,
    options: EngineOptions,
    device_bytes: float | None = None,
    *,
    drafts: bool = False,
    local: LocalDrafter | None = None,
) -> SchedulerConfig:
    """`device_bytes` is what JAX may use of each device, for hardware that isn't here to be asked.

    A `local` drafter shares that memory, and its KV pool holds as many tokens as the target's. The steps' memory is an
    estimate, which `fit_pool_to_steps` replaces with the compiler's figure.
    """
    steps = _without_pool(model, options, device_bytes, drafts, local)
    if steps.is_hybrid:
        models = [each for each in (model, local) if each is not None]
        spare = max(0, _memory(steps, model, options, local, device_bytes) - _weight_bytes(model, local))
        if model.runtime.platform == "cpu":  # The host's memory isn't ours alone.
            spare //= 2
        # The states give way to a pool or a context that was asked for.
        tokens = options.max_total_tokens or options.context_length or 0
        left = max(0, spare - tokens * sum(each.kv_bytes_per_token for each in models))
        spare = min(spare, int(_SHARE_BESIDE_GIVEN_KV * left / (_SLOTS_SHARE + _SNAPSHOTS_SHARE)))

        def slots_that_fit() -> int:
            return max(1, int(_SLOTS_SHARE * spare) // sum(each.slot_bytes(steps) for each in models))

        # A slot logs a whole tree, so large trees give way to running requests. A TPU reads every log in full.
        nodes = steps.tree_nodes
        while nodes > SMALLEST_TREE and (slots_that_fit() < steps.max_running or model.runtime.platform == "tpu"):
            nodes //= 2
            steps = _without_pool(model, options, device_bytes, drafts, local, nodes)
        if not options.max_running_requests and slots_that_fit() < steps.max_running:
            options = dataclasses.replace(options, max_running_requests=slots_that_fit())
            steps = _without_pool(model, options, device_bytes, drafts, local, nodes)
        fitting = int(_SNAPSHOTS_SHARE * spare) // sum(each.snapshot_bytes for each in models)
        usual = 0 if options.disable_radix_cache else min(fitting, _SNAPSHOTS_PER_REQUEST * steps.max_running)
        steps = dataclasses.replace(steps, snapshots=usual if options.max_snapshots is None else options.max_snapshots)
    return with_pool(steps, model, options, local, device_bytes)


def with_pool(
    steps: SchedulerConfig,
    model: Decoder,
    options: EngineOptions,
    local: LocalDrafter | None,
    device_bytes: float | None,
    temporary_bytes: int | None = None,
) -> SchedulerConfig:
    """Fills in the pool's size, and the context length that it allows."""
    config, runtime, shards = model.config, model.runtime, model.runtime.mesh.size
    page_size, context = steps.page_size, options.context_length or config.max_positions
    memory = _memory(steps, model, options, local, device_bytes, temporary_bytes)
    token_bytes = model.kv_bytes_per_token + (0 if local is None else local.kv_bytes_per_token)
    weight_bytes, states = _weight_bytes(model, local), shards * recurrent_bytes(steps, model, local)
    spare, asked = memory - weight_bytes - states, (options.max_total_tokens or page_size) * token_bytes
    if asked > spare:
        unquantized = "bfloat16" if runtime.packs_bfloat16 else runtime.dtype
        dtype = config.quantization.dtype if config.quantization else unquantized
        pool = f" and a KV pool of {asked / 1e9:.1f} GB" if options.max_total_tokens else ""
        if memory > weight_bytes and states:
            pool += (
                f" and {states / 1e9:.1f} GB of recurrent states (--max-running-requests {steps.max_running}, "
                f"--max-snapshots {steps.snapshots})"
            )
        raise DoesNotFit(
            f"the weights ({weight_bytes / 1e9:.1f} GB in {dtype}){pool} don't fit in the "
            f"{memory / 1e9:.1f} GB that {shards} device(s) have for weights and KV"
        )
    if options.max_total_tokens:
        fitting = options.max_total_tokens // page_size
    elif runtime.platform == "cpu":  # The host's memory isn't ours alone.
        fitting = min(max(token_bytes * (context + page_size), _CPU_POOL_BYTES), spare // 4) // token_bytes // page_size
    else:
        fitting = rounded_pages(spare // token_bytes // page_size, needed=-(-context // page_size))
    num_pages = min(fitting, _most_pages(steps, options, context))
    capacity = num_pages * page_size
    if capacity < (options.context_length or 2):
        raise DoesNotFit(
            f"the KV pool holds {capacity} tokens, too few for a context of {context}: lower --context-length, "
            "or raise --max-total-tokens or --mem-fraction-static"
        )
    return dataclasses.replace(steps, num_pages=num_pages, context_length=min(context, capacity))


def _memory(
    steps: SchedulerConfig,
    model: Decoder,
    options: EngineOptions,
    local: LocalDrafter | None,
    device_bytes: float | None,
    temporary_bytes: int | None = None,
) -> int:
    """Returns what all the devices have for the weights, the KV pool and any recurrent states."""
    runtime, shards = model.runtime, model.runtime.mesh.size
    if runtime.platform == "cpu":
        return host_bytes() * jax.process_count()
    limit = device_bytes or _bytes_limit(runtime)
    if options.mem_fraction_static is not None:
        return int(shards * limit * options.mem_fraction_static)
    # A pool of a given size isn't refused on an estimate: warm-up will tell.
    temporary_bytes = 0 if options.max_total_tokens else temporary_bytes
    return int(shards * (limit - reserve_bytes(model, steps, local, limit, temporary_bytes)))


def _weight_bytes(model: Decoder, local: LocalDrafter | None) -> int:
    return model.runtime.mesh.size * bytes_per_device((model, local))


def fit_pool_to_steps(
    model: Decoder,
    options: EngineOptions,
    estimated: SchedulerConfig,
    local: LocalDrafter | None = None,
    device_bytes: float | None = None,
) -> SchedulerConfig:
    """Sizes the pool by what the compiler says that the largest steps need.

    The estimate from `choose_scheduler_config` stands on a CPU, and where an option sizes the pool.
    """
    if model.runtime.platform == "cpu" or options.max_total_tokens or options.mem_fraction_static is not None:
        return estimated
    programs = ProgramSet(model, estimated, local)
    keys = [key for key, lowering in programs.largest().items() if lowering.program.sizes_pool]
    analyses = [program.memory_analysis() for program in programs.compile(keys).result().values()]
    temporary_bytes = max((each.temp_size_in_bytes for each in analyses if each), default=None)
    return with_pool(estimated, model, options, local, device_bytes, temporary_bytes)


def static_share(model: Decoder, local: LocalDrafter | None, config: SchedulerConfig) -> float:
    """Returns the `mem_fraction_static` that the weights and the pool come to. A CPU's memory is its host's."""
    runtime, shards = model.runtime, model.runtime.mesh.size
    memory = host_bytes() * jax.process_count() if runtime.platform == "cpu" else shards * _bytes_limit(runtime)
    states = [each.state_specs(config) for each in (model, local) if each is not None]
    taken = shards * bytes_per_device((model, local, states))
    return min(1.0, math.ceil(1000 * taken / memory) / 1000)


def footprint(model: Decoder, options: EngineOptions, card_bytes: float, *, drafts: bool) -> Footprint:
    """Estimates a process's needs, for dividing a card before JAX has started and the compiler can be asked."""
    steps = _without_pool(model, options, card_bytes * GPU_MEMORY_SHARE, drafts, None)
    weight_bytes, token_bytes = bytes_per_device(model), model.kv_bytes_per_token / model.runtime.mesh.size
    most_tokens = _most_pages(steps, options, steps.context_length) * steps.page_size
    if steps.is_hybrid:  # Its recurrent states take their share of what it is given.
        token_bytes /= 1 - _SLOTS_SHARE - _SNAPSHOTS_SHARE
        most_tokens = max(most_tokens, math.ceil(recurrent_bytes(steps, model) / _SLOTS_SHARE / token_bytes))
    if fraction := options.mem_fraction_static:
        return Footprint(weight_bytes / fraction, token_bytes / fraction, most_tokens)
    return Footprint(weight_bytes + reserve_bytes(model, steps, None, card_bytes, None), token_bytes, most_tokens)


def _without_pool(
    model: Decoder,
    options: EngineOptions,
    device_bytes: float | None,
    drafts: bool,
    local: LocalDrafter | None,
    tuned_nodes: int = MAX_NODES,
) -> SchedulerConfig:
    """Trees have room for what the flags pin, and otherwise for at most `tuned_nodes`."""
    config, runtime = model.config, model.runtime
    defaults = PLATFORM_DEFAULTS[runtime.platform]
    max_running = options.max_running_requests or defaults.max_running
    prefill_chunk = options.chunked_prefill_size or _prefill_chunk(runtime, device_bytes)
    draft_tokens = (options.speculation.draft_tokens or defaults.draft_tokens) if options.speculation.enabled else 1
    shape = _tree_shape(options, defaults, min(tuned_nodes, defaults.tree_nodes))
    source = None if local is None else _plan(local, shape)
    is_tuned = options.speculation.enabled and not options.speculation.draft_tokens
    least_rows = min(defaults.least_rows, shape.nodes) if is_tuned else 1
    if source and source.block_depth and not options.speculation.draft_tokens:
        # Room for a whole block: for every request if all rounds speculate, and otherwise for one.
        sharing = 1 if options.mode == "ordinary" else max_running
        draft_tokens = max(draft_tokens, min(1 + MAX_CHAIN, 1 + -(-source.block_depth // sharing)))
    context = options.context_length or config.max_positions
    if context > config.max_positions:
        raise InputError(f"context_length {context} is more than the model's {config.max_positions} positions")
    return SchedulerConfig(
        vocab_size=config.vocab_size,
        context_length=context,
        page_size=page_size_for(options, runtime.platform),
        num_pages=1,
        max_running=max_running,
        prefill_chunk=prefill_chunk,
        draft_tokens=draft_tokens,
        buckets=_buckets(
            max(prefill_chunk, max_running * draft_tokens, least_rows), runtime, verifies=draft_tokens > 1
        ),
        drafts=drafts,
        local=source,
        longest_short_step=longest_short_step(model),
        # The CPU's kernels leave the host no core to work on meanwhile. And two steps overflow JAX's queue, whose wait
        # the tuner would take for the host's work.
        overlaps=not (runtime.packs and options.speculation.enabled),
        is_hybrid=any(each is not None and each.snapshot_bytes for each in (model, local)),
        tree_nodes=shape.nodes,
        least_rows=least_rows,
        has_remote=bool(options.speculation.drafters) or (local is None and options.speculation.algorithm != "NGRAM"),
    )


def _plan(local: LocalDrafter, shape: TreeShape) -> LocalDrafterConfig:
    if shape.width:
        return local.plan(shape)
    # On the CPU's kernels, a pass of 8-bit weights takes as long for a few tokens as for one.
    has_spare_rows = local.runtime.packs and local.runtime.int8_layers
    plan = local.plan(shape._replace(default_width=_CPU_WIDTH) if has_spare_rows else shape)
    widest_step = _CPU_WIDEST_STEP if has_spare_rows and not plan.drafts_in_one_pass else plan.widest_step
    return dataclasses.replace(plan, widest_step=widest_step, narrows=True)


def _prefill_chunk(runtime: RuntimeConfig, device_bytes: float | None) -> int:
    if runtime.platform == "cpu":
        return _CPU_PREFILL_CHUNK
    gibibytes = (device_bytes or _bytes_limit(runtime)) / GPU_MEMORY_SHARE / 2**30
    return next(chunk for below, chunk in _PREFILL_CHUNKS.items() if gibibytes < below)


def _most_pages(steps: SchedulerConfig, options: EngineOptions, context: int) -> int:
    """Returns the pages that were asked for, or else all that the running requests could fill."""
    if options.max_total_tokens:
        return options.max_total_tokens // steps.page_size
    longest = context + (MAX_GROWN if steps.drafts else steps.tree_nodes if steps.local else steps.draft_tokens)
    return steps.max_running * -(-longest // steps.page_size)


def _tree_shape(options: EngineOptions, defaults: PlatformDefaults, tuned_nodes: int) -> TreeShape:
    branches, speculation, steps = options.speculative_branches, options.speculation, options.speculative_num_steps
    width = 1 if speculation.verifies_chains else options.speculative_eagle_topk or (branches and branches + 1)
    is_small = not speculation.enabled or speculation.verifies_chains or speculation.algorithm == "NGRAM"
    nodes = max(speculation.draft_tokens or (1 if is_small else tuned_nodes), 1 + ((steps or 1) - 1) * (width or 1))
    return TreeShape(width, defaults.local_width, steps, min(whole_words(nodes), MAX_NODES))


def _bytes_limit(runtime: RuntimeConfig) -> int:
    return min(device.memory_stats()["bytes_limit"] for device in runtime.mesh.local_devices)


@contextlib.contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise SpectreError(
            "out of memory: lower --mem-fraction-static, --max-total-tokens, --max-running-requests or "
            f"--chunked-prefill-size ({first_line(error)})"
        ) from error


def _buckets(most_nodes: int, runtime: RuntimeConfig, *, verifies: bool) -> tuple[int, ...]:
    """They start from the smallest that is worth a program of its own."""
    if runtime.platform != "cpu":
        return buckets_up_to(most_nodes, [8])
    if runtime.packs:  # Past two tokens, each may cost the kernel its arithmetic. So a verify gets finer sizes.
        sizes = sorted({*buckets_up_to(most_nodes, [1]), *((3, 6, 12, 24) if verifies else ())})
        return tuple(sizes[: bisect.bisect_left(sizes, most_nodes) + 1])
    if runtime.dtype == jnp.float32:
        return buckets_up_to(most_nodes, [1, 4] if most_nodes > 1 else [1])  # 2 tokens take as long as 4.
    return buckets_up_to(most_nodes, [4])  # XLA has no fast bfloat16 product with a single row.


def bytes_per_device(arrays: Any) -> int:
    """Takes a tree of sharded arrays, which may be abstract."""
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def request_state_bytes(model: Decoder, config: SchedulerConfig, local: LocalDrafter | None = None) -> int:
    """Counts a device's state that is no layer's."""
    no_pool = dataclasses.replace(config, num_pages=0, local=None if local is None else config.local)
    held = bytes_per_device(list(ProgramSet(model, no_pool, local).state_specs().values()))
    return held - recurrent_bytes(config, model, local)


def recurrent_bytes(config: SchedulerConfig, *models: StatefulModel | None) -> int:
    """Counts a device's recurrent states: the running requests', and the prefix cache's snapshots."""
    no_pool = dataclasses.replace(config, num_pages=0)
    return bytes_per_device([each.state_specs(no_pool) for each in models if each is not None])


def reserve_bytes(
    model: Decoder,
    config: SchedulerConfig,
    local: LocalDrafter | None,
    device_bytes: float,
    temporary_bytes: int | None,
) -> int:
    """Returns what steps need beside the weights and KV.

    Programs run in turn, so only the largest `temporary_bytes` count. Without that figure, it takes an estimate.
    """
    if temporary_bytes is None:
        temporary_bytes = _estimated_temporary_bytes(model, config)
    stream = config.step_nodes * model.config.hidden_size * model.runtime.dtype.itemsize
    # The last step's logits and features live until this one has its own. Features are in parts before they are joined.
    # The stream's two parts are freed by the end of a pass, and the states kept for prompt logprobs take their place.
    results = 2 * _logit_bytes(model, config) + (2 + 3 * (0 if local is None else len(local.feature_layers))) * stream
    slack = max(_SLACK_BYTES, int(_TPU_SLACK * device_bytes) if model.runtime.platform == "tpu" else 0)
    return request_state_bytes(model, config, local) + results + temporary_bytes + slack


def rounded_pages(pages: int, needed: int) -> int:
    """Rounds down by at most 3%, so that a small change in the memory at hand finds the same programs in the cache.

    It doesn't go below the pages that are `needed`, unless it starts there.
    """
    dropped = max(0, pages.bit_length() - _POOL_BITS)
    rounded = pages >> dropped << dropped
    return max(rounded, needed) if pages >= needed else rounded


def _logit_bytes(model: Decoder, config: SchedulerConfig) -> int:
    return 4 * config.scored_rows * model.sharded.vocab_size // model.runtime.mesh.size


def _estimated_temporary_bytes(model: Decoder, config: SchedulerConfig) -> int:
    """Returns the larger of the sampler's copies of the logits, and a layer's activations."""
    shape, shards = model.config, model.runtime.mesh.size
    width = 4 * shape.hidden_size + 3 * model.sharded.mlp_width // shards
    if shape.mixture:
        width = 4 * shape.hidden_size + shape.mixture.per_token * (2 * shape.hidden_size + 3 * shape.mixture.width)
    return max(3 * _logit_bytes(model, config), config.step_nodes * width * model.runtime.dtype.itemsize)
