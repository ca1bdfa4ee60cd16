"""Turns options into choices for the hardware at hand: dtype, pool size and buckets."""

import bisect
import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from kernels_pallas.grouped_matmul.api import MatmulBackend
from kernels_pallas.tree_attention.api import Backend
from spectre_jax.core.errors import InputError, SpectreError, first_line
from spectre_jax.core.options import EngineOptions
from spectre_jax.core.scheduler_config import LocalSource, SchedulerConfig, buckets_up_to
from spectre_jax.core.tree import MAX_DRAFT, MAX_FAN, MAX_GROWN, MAX_NODES
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.placement import Placement
from spectre_jax.runtime.jax_cache import cache_folder, keep_jax_cache_private
from spectre_jax.runtime.local_model import LocalModel
from spectre_jax.runtime.memory import Footprint, bytes_per_device, reachable_pages, reserve_bytes, rounded_pages

# JAX's own default of 0.75 is too little for a large model. The rest is for CUDA contexts and NCCL.
GPU_MEMORY_SHARE = 0.93
_CPU_POOL_BYTES = 1 << 30
_CPU_PREFILL_CHUNK = 128
_PREFILL_CHUNKS = {35: 2048, 60: 4096, 160: 8192, math.inf: 16384}  # SGLang's, for a device of fewer GiB than the key


class DoesNotFit(InputError):
    """The devices have too little memory."""


@dataclasses.dataclass(frozen=True)
class _Defaults:
    dtype: str
    page_size: int
    max_running: int
    draft_tokens: int
    local_width: int


_DEFAULTS = {
    "cpu": _Defaults("float32", page_size=16, max_running=16, draft_tokens=8, local_width=1),
    "gpu": _Defaults("bfloat16", page_size=64, max_running=128, draft_tokens=4, local_width=4),
    # Large pages make few, long DMAs, and keep the page table within a TPU's scalar memory.
    "tpu": _Defaults("bfloat16", page_size=128, max_running=128, draft_tokens=4, local_width=4),
}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def enable_compile_cache() -> None:
    """Keeps compiled steps across runs, unless JAX's cache is configured already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    keep_jax_cache_private()


def place(options: EngineOptions, mesh: Mesh | AbstractMesh, platform: str | None = None) -> Placement:
    """With the portable back ends, which `autotuning` may replace. An abstract mesh needs its `platform`."""
    platform = platform or mesh.devices.flat[0].platform
    dtype = jnp.dtype(_DEFAULTS[platform].dtype if options.dtype == "auto" else options.dtype)
    # XLA widens 8-bit weights on a CPU in several times as long as a step. `cpu_kernels` may keep int8 as it is.
    widens = platform == "cpu" and options.moe_runner_backend == "auto"
    return Placement(
        mesh,
        platform,
        dtype,
        Backend("xla"),
        MatmulBackend("xla"),
        widens,
        fp8_kv=options.kv_cache_dtype == "fp8_e4m3",
        ep_size=options.ep_size,
        max_running=options.max_running_requests or _DEFAULTS[platform].max_running,
        graph_collectives=options.cuda_graph_collectives,
    )


def page_size_for(options: EngineOptions, platform: str) -> int:
    return options.page_size or _DEFAULTS[platform].page_size


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def choose_scheduler_config(
    model: Decoder,
    options: EngineOptions,
    device_bytes: float | None = None,
    *,
    drafts: bool = False,
    local: LocalModel | None = None,
) -> SchedulerConfig:
    """`device_bytes` is what JAX may use of each device, for hardware that isn't here to be asked.

    A `local` source shares that memory, and its KV pool holds as many tokens as the target's. The steps' memory is an
    estimate, which `step_memory` replaces with the compiler's figure.
    """
    steps = _without_pool(model, options, device_bytes, drafts, local)
    return with_pool(steps, model, options, local, device_bytes)


def with_pool(
    steps: SchedulerConfig,
    model: Decoder,
    options: EngineOptions,
    local: LocalModel | None,
    device_bytes: float | None,
    temporary_bytes: int | None = None,
) -> SchedulerConfig:
    """Fills in the pool's size, and the context length that it allows."""
    config, placement, shards = model.config, model.placement, model.placement.mesh.size
    page_size, context = steps.page_size, options.context_length or config.max_positions
    if placement.platform == "cpu":
        memory = host_bytes() * jax.process_count()
    else:
        limit = device_bytes or _bytes_limit(placement)
        if options.mem_fraction_static is not None:
            memory = int(shards * limit * options.mem_fraction_static)
        else:  # A pool of a given size isn't refused on an estimate: warm-up will tell.
            temporary_bytes = 0 if options.max_total_tokens else temporary_bytes
            memory = int(shards * (limit - reserve_bytes(model, steps, local, limit, temporary_bytes)))

    token_bytes = model.kv_bytes_per_token + (0 if local is None else local.kv_bytes_per_token)
    weight_bytes = shards * bytes_per_device((model, local))
    spare, asked = memory - weight_bytes, (options.max_total_tokens or page_size) * token_bytes
    if asked > spare:
        unquantized = "bfloat16" if placement.packs_bfloat16 else placement.dtype
        dtype = config.quantization.dtype if config.quantization else unquantized
        pool = f" and a KV pool of {asked / 1e9:.1f} GB" if options.max_total_tokens else ""
        raise DoesNotFit(
            f"the weights ({weight_bytes / 1e9:.1f} GB in {dtype}){pool} don't fit in the "
            f"{memory / 1e9:.1f} GB that {shards} device(s) have for weights and KV"
        )
    if options.max_total_tokens:
        fitting = options.max_total_tokens // page_size
    elif placement.platform == "cpu":  # The host's memory isn't ours alone.
        fitting = min(max(token_bytes * (context + page_size), _CPU_POOL_BYTES), spare // 4) // token_bytes // page_size
    else:
        fitting = rounded_pages(spare // token_bytes // page_size, needed=-(-context // page_size))
    num_pages = reachable_pages(min(fitting, _most_pages(steps, options, context)), page_size, model, local)
    capacity = num_pages * page_size
    if capacity < (options.context_length or 2):
        raise DoesNotFit(
            f"the KV pool holds {capacity} tokens, too few for a context of {context}: lower --context-length, "
            "or raise --max-total-tokens or --mem-fraction-static"
        )
    return dataclasses.replace(steps, num_pages=num_pages, context_length=min(context, capacity))


def static_share(model: Decoder, local: LocalModel | None, config: SchedulerConfig) -> float:
    """The `mem_fraction_static` that the weights and the pool come to, rounded up. On a CPU, of the hosts' memory."""
    placement, shards = model.placement, model.placement.mesh.size
    memory = host_bytes() * jax.process_count() if placement.platform == "cpu" else shards * _bytes_limit(placement)
    token_bytes = sum(each.kv_bytes_per_token for each in (model, local) if each is not None)
    taken = shards * bytes_per_device((model, local)) + config.num_pages * config.page_size * token_bytes
    return min(1.0, math.ceil(1000 * taken / memory) / 1000)


def footprint(model: Decoder, options: EngineOptions, card_bytes: float, *, drafts: bool) -> Footprint:
    """For dividing a card before JAX has started, and so before the compiler can be asked."""
    steps = _without_pool(model, options, card_bytes * GPU_MEMORY_SHARE, drafts, None)
    weight_bytes, token_bytes = bytes_per_device(model), model.kv_bytes_per_token / model.placement.mesh.size
    most_tokens = _most_pages(steps, options, steps.context_length) * steps.page_size
    if fraction := options.mem_fraction_static:
        return Footprint(weight_bytes / fraction, token_bytes / fraction, most_tokens)
    return Footprint(weight_bytes + reserve_bytes(model, steps, None, card_bytes, None), token_bytes, most_tokens)


def _without_pool(
    model: Decoder, options: EngineOptions, device_bytes: float | None, drafts: bool, local: LocalModel | None
) -> SchedulerConfig:
    config, placement = model.config, model.placement
    defaults = _DEFAULTS[placement.platform]
    max_running = options.max_running_requests or defaults.max_running
    prefill_chunk = options.chunked_prefill_size or _prefill_chunk(placement, device_bytes)
    draft_tokens = (options.draft_tokens or defaults.draft_tokens) if options.speculates else 1
    source = None if local is None else _local_source(local, options, defaults)
    if source and source.block_depth and not options.draft_tokens:
        # Room for a whole block: for every request if all rounds speculate, and otherwise for one.
        sharing = 1 if options.mode == "ordinary" else max_running
        draft_tokens = max(draft_tokens, min(MAX_NODES, 1 + -(-source.block_depth // sharing)))
    context = options.context_length or config.max_positions
    if context > config.max_positions:
        raise InputError(f"context_length {context} is more than the model's {config.max_positions} positions")
    return SchedulerConfig(
        vocab_size=config.vocab_size,
        context_length=context,
        page_size=page_size_for(options, placement.platform),
        num_pages=1,
        max_running=max_running,
        prefill_chunk=prefill_chunk,
        draft_tokens=draft_tokens,
        buckets=_buckets(max(prefill_chunk, max_running * draft_tokens), placement, verifies=draft_tokens > 1),
        drafts=drafts,
        local=source,
        # The CPU's kernels leave the host no core to work on meanwhile. And two steps overflow JAX's queue, whose wait
        # the tuner would take for the host's work.
        overlaps=not (placement.packs and options.speculates),
    )


def _prefill_chunk(placement: Placement, device_bytes: float | None) -> int:
    if placement.platform == "cpu":
        return _CPU_PREFILL_CHUNK
    gibibytes = (device_bytes or _bytes_limit(placement)) / GPU_MEMORY_SHARE / 2**30
    return next(chunk for below, chunk in _PREFILL_CHUNKS.items() if gibibytes < below)


def _most_pages(steps: SchedulerConfig, options: EngineOptions, context: int) -> int:
    """Those that were asked for, or else all that the running requests could fill."""
    if options.max_total_tokens:
        return options.max_total_tokens // steps.page_size
    longest = context + (MAX_GROWN if steps.drafts else MAX_NODES if steps.local else steps.draft_tokens)
    return steps.max_running * -(-longest // steps.page_size)


def _local_source(local: LocalModel, options: EngineOptions, defaults: _Defaults) -> LocalSource:
    branches, steps = options.speculative_branches, options.speculative_num_steps
    width = 1 if options.verifies_chains else options.speculative_eagle_topk or (branches and branches + 1)
    if not isinstance(local, Decoder) and (head := local.config).block_size:
        return LocalSource(head.algorithm, min(width or MAX_FAN, MAX_FAN), head.block_size, head.depth)
    fits = MAX_DRAFT // max(1, (steps or 1) - 1)  # Each node that is run takes a bit of a mask.
    algorithm = "STANDALONE" if isinstance(local, Decoder) else local.config.algorithm
    return LocalSource(algorithm, min(width or defaults.local_width, fits))


def _bytes_limit(placement: Placement) -> int:
    return min(device.memory_stats()["bytes_limit"] for device in placement.mesh.local_devices)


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


def _buckets(most_nodes: int, placement: Placement, *, verifies: bool) -> tuple[int, ...]:
    """From the smallest that is worth a program of its own."""
    if placement.platform != "cpu":
        return buckets_up_to(most_nodes, [8])
    if placement.packs:  # Past two rows, each may cost the kernel its arithmetic. So a verify gets finer sizes.
        sizes = sorted({*buckets_up_to(most_nodes, [1]), *((3, 6) if verifies else ())})
        return tuple(sizes[: bisect.bisect_left(sizes, most_nodes) + 1])
    if placement.dtype == jnp.float32:
        return buckets_up_to(most_nodes, [1, 4] if most_nodes > 1 else [1])  # 2 rows take as long as 4.
    return buckets_up_to(most_nodes, [4])  # XLA has no fast bfloat16 product with a single row.
