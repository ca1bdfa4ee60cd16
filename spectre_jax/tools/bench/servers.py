"""Reads what a server says of itself. Ours and SGLang have /server_info, and other servers say less."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import SpectreError
from spectre_jax.tools.bench.client import Client

NOT_REPORTED = "not reported"
_POLL_SECONDS = 1.0  # less than a drafter takes to restart
# Only these are copied, because SGLang's /server_info also holds its API key.
_FLAGS = (
    *("revision", "json_model_override_args", "quantization", "kv_cache_dtype", "tp_size", "ep_size", "dp_size"),
    *("pp_size", "nnodes", "attention_backend", "moe_runner_backend", "cuda_graph_collectives", "disable_cuda_graph"),
    *("disable_radix_cache", "disable_overlap_schedule", "context_length", "max_running_requests", "page_size"),
    *("chunked_prefill_size", "max_total_tokens", "mem_fraction_static", "mode", "draft_placement"),
    *("draft_prompt_share", "draft_prompt_cap", "speculative_algorithm", "speculative_num_steps"),
    *("speculative_num_draft_tokens", "speculative_eagle_topk", "speculative_branches"),
)
# Where no flag sets one of these, our /server_info gives the value that was chosen at start-up.
_SIZES = (
    *("context_length", "max_running_requests", "page_size", "chunked_prefill_size", "mem_fraction_static"),
    "speculative_num_draft_tokens",
)
# SGLang may also choose these, from the hardware and the other flags.
_SGLANG_CHOOSES = (
    *("attention_backend", "moe_runner_backend", "ep_size", "disable_cuda_graph", "disable_overlap_schedule"),
    *("quantization", "speculative_num_steps", "speculative_eagle_topk"),
)


async def describe(client: Client) -> dict[str, str]:
    """Returns the lines of a report that say what was measured."""
    info = await _info(client)
    devices = info.get("num_devices") or info.get("tp_size") or 1
    flags, settings = _flags_and_settings(info)
    return {
        "model": str(info.get("model_path") or NOT_REPORTED),
        "drafter": _drafter(info) if "model_path" in info else NOT_REPORTED,
        # `spectre simulate` reads the number of devices from the start of this.
        "hardware": f"{devices} {info['device']} device(s)" if info.get("device") else NOT_REPORTED,
        "dtype": str(info.get("compute_dtype") or info.get("dtype") or NOT_REPORTED),
        "server flags": flags,
        "server settings, given or chosen at start-up": settings,
        "server version": str(info.get("version") or NOT_REPORTED),
    }


def _flags_and_settings(info: Mapping[str, Any]) -> tuple[str, str]:
    """Returns the flags that the server must have been given, and the values that it may have chosen itself."""
    defaults, is_ours = EngineOptions().public() | {"dp_size": 1, "pp_size": 1}, "mode" in info
    chosen = (*_SIZES, "max_total_num_tokens", *(() if is_ours else _SGLANG_CHOOSES))
    values = {
        name: value
        for name in (*_FLAGS, "max_total_num_tokens")
        if (value := info.get(name)) is not False and value not in (None, "auto", "{}", defaults.get(name))
    }
    if is_ours and values.get("speculative_num_draft_tokens") == 1:  # It does not speculate.
        del values["speculative_num_draft_tokens"]
    given = {name: value for name, value in values.items() if name not in chosen}
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}") for name, value in given.items()]
    settings = [f"{name} {value}" for name, value in values.items() if name not in given]
    no_flags = "none, or only for the settings below" if settings else NOT_REPORTED
    return " ".join(flags) or no_flags, ", ".join(settings) or NOT_REPORTED


async def context_length(client: Client) -> int | None:
    """Returns the longest input that the server takes. SGLang's is less than its context if its pool is small."""
    limits = [(await _info(client)).get("max_req_input_len")]
    match await client.offered("/v1/models"):
        case {"data": [{"max_model_len": length}, *_]}:
            limits.append(length)
    return min((limit for limit in limits if isinstance(limit, int)), default=None)


async def engine_status(client: Client) -> dict[str, Any]:
    """Returns what a server says of its engine, which for one of ours has the fields of `Status`."""
    match await client.offered("/server_info"):
        case {"internal_states": [dict(status), *_]}:
            return status
    return {}


async def pool_status(client: Client) -> tuple[int, int]:
    """Returns the tokens that the KV pool of a server of ours holds, and its preemptions so far."""
    match await engine_status(client):
        case {"kv_tokens": int(tokens), "preemptions": int(preemptions)}:
            return tokens, preemptions
    raise SpectreError("the server does not report its KV pool")


@contextlib.asynccontextmanager
async def watching_drafters(client: Client) -> AsyncIterator[set[str]]:
    """Yields a set, which at the end has the address of each drafter that was seen out of use."""
    absent: set[str] = set()

    async def look() -> None:
        match await engine_status(client):
            case {"drafters": list(drafters)}:
                absent.update(each["address"] for each in drafters if not _is_in_use(each))

    async def poll() -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await look()

    if not (await client.offered("/server_info")).get("mode"):  # Not ours. SGLang's scheduler would pay for each poll.
        yield absent
        return
    polling = asyncio.create_task(poll())
    try:
        yield absent
    finally:
        polling.cancel()
    await look()


def absence_warning(address: str) -> str:
    return f"the drafter at {address} was down or not answering, so some or all of this ran without it"


def _is_in_use(drafter: Mapping[str, Any]) -> bool:
    return drafter["connected"] and drafter["breaker"] == "closed"


async def _info(client: Client) -> dict[str, Any]:
    return await client.offered("/server_info") or await client.offered("/get_server_info")


def _drafter(info: Mapping[str, Any]) -> str:
    own = info.get("draft_model") or info.get("speculative_draft_model_path")
    remote = info.get("drafter") or []
    addresses = remote if isinstance(remote, list) else [remote]
    sources = [*([str(own)] if own else []), *(f"the one at {address}" for address in addresses)]
    return ", ".join(sources) or str(info.get("speculative_algorithm") or "none")
