"""The routes that describe the server: its health, its load and its settings."""

import asyncio
import contextlib
import importlib.metadata
import time

import prometheus_client
from fastapi import APIRouter, Request
from fastapi.responses import Response

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.core.params import SamplingParams
from spectre_jax.engine.ipc.messages import GetHistory
from spectre_jax.frontend.generation import Submission
from spectre_jax.frontend.jobs import make_job
from spectre_jax.server.bodies import JsonResponse
from spectre_jax.server.errors import HttpError
from spectre_jax.server.exchange import Json
from spectre_jax.server.service import Service, service_of

PROBE_SECONDS = 20  # that /health_generate waits for a step to end
_POLL_SECONDS = 0.1
router = APIRouter()


@router.get("/health")
async def health(http: Request) -> Response:
    service = service_of(http)
    service.ready()
    await service.status()  # This process can be well while the engine's is frozen.
    return Response()


@router.get("/health_generate")
async def health_generate(http: Request) -> Response:
    """Any request's pass will do, a prefill's too, since on a busy server the probe may wait in the queue."""
    service, answered = service_of(http), asyncio.Event()
    deployment = service.ready()
    before, deadline = (await service.status())["passes"], time.monotonic() + PROBE_SECONDS
    job = make_job(deployment, [0], SamplingParams(max_new_tokens=1))
    probe = Submission(deployment.client, [job], lambda *_: answered.set(), asyncio.get_running_loop())
    try:
        while not answered.is_set() and (await service.status())["passes"] == before:
            if time.monotonic() > deadline:
                raise SpectreError(f"the engine has finished no step in {PROBE_SECONDS} seconds")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), _POLL_SECONDS)
    finally:
        probe.close()
    return await health(http)  # The answer may have been the engine's failure.


@router.get("/metrics")
def metrics(http: Request) -> Response:
    text = prometheus_client.generate_latest(service_of(http).metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


@router.get("/v1/models")
async def models(http: Request) -> Response:
    return JsonResponse({"object": "list", "data": [_model_card(service_of(http))]})


@router.get("/v1/models/{name:path}")
async def model(http: Request, name: str) -> Response:
    card = _model_card(service_of(http))
    if name != card["id"]:
        raise HttpError(404, f"the model {name} is not served here")
    return JsonResponse(card)


def _model_card(service: Service) -> Json:
    deployment = service.loaded()  # Benchmarks poll this route to learn that the server is up.
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "spectre-jax",
        "root": deployment.checkpoint.name,
        "max_model_len": deployment.scheduler_config.context_length,
    }


@router.get("/model_info")
@router.get("/get_model_info")
async def model_info(http: Request) -> Response:
    service = service_of(http)
    checkpoint, state = service.loaded().checkpoint, await service.status()
    return JsonResponse(
        {
            "model_path": service.model_path or checkpoint.name,
            "weight_version": state["weight_version"],
            "tokenizer_path": checkpoint.name,
            "is_generation": True,
            "model_type": checkpoint.raw_config.get("model_type"),
            "architectures": checkpoint.raw_config.get("architectures"),
        }
    )


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(http: Request) -> Response:
    service = service_of(http)
    deployment = service.loaded()
    config = deployment.scheduler_config
    state = await service.status()
    if deployment.options.speculation.enabled and service.metrics.accept_length:
        state["avg_spec_accept_length"] = service.metrics.accept_length
    return JsonResponse(
        {
            **deployment.options.public(),
            **service.options.public(),
            **deployment.hardware._asdict(),
            "model_path": service.model_path or deployment.checkpoint.name,
            "weight_version": state["weight_version"],
            "tokenizer_path": deployment.checkpoint.name,
            "served_model_name": service.model_name,
            # As chosen at start-up, where the options leave them open.
            "context_length": config.context_length,
            "max_req_input_len": config.context_length - 1,
            "max_running_requests": config.max_running,
            "max_total_num_tokens": state["kv_tokens"],
            "chunked_prefill_size": config.prefill_chunk,
            "page_size": config.page_size,
            "speculative_num_draft_tokens": config.draft_tokens,
            "internal_states": [state],
            "version": importlib.metadata.version("spectre-jax"),
        }
    )


@router.get("/get_load")
async def get_load(http: Request) -> Response:
    """SGLang's router sends a request to the replica with the fewest tokens."""
    state = await service_of(http).status()
    load = {
        "dp_rank": None,
        "num_reqs": state["running"] + state["waiting"],
        "num_waiting_reqs": state["waiting"],
        "num_tokens": state["kv_tokens_used"] + state["waiting_tokens"],
    }
    return JsonResponse([load])


@router.get("/round_history")
async def round_history(http: Request) -> Response:
    try:
        since = float(http.query_params.get("since", 0))
    except ValueError as error:
        raise InputError("since must be a number: the `now` of an earlier answer") from error
    history = await service_of(http).ask(GetHistory(since))
    return await asyncio.to_thread(JsonResponse, history)
