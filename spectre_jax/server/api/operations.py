"""The routes that describe the server and steer it. `http.access` says who may use each."""

import asyncio
import contextlib
import importlib.metadata
import time
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import prometheus_client
import pydantic
from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse, Response

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.core.params import SamplingParams
from spectre_jax.engine.ipc.messages import (
    CancelUpdate,
    FlushCache,
    GetHistory,
    StartProfile,
    StopProfile,
    UpdateWeights,
)
from spectre_jax.frontend.generation import Submission
from spectre_jax.frontend.jobs import make_job
from spectre_jax.server.api.bodies import Body
from spectre_jax.server.call import Name
from spectre_jax.server.http.access import check_admin, is_admin
from spectre_jax.server.http.errors import HttpError, error_body, status_of
from spectre_jax.server.http.wire import Json, JsonResponse, on_disconnect, read_body
from spectre_jax.server.service import CurrentService, Service

PROBE_SECONDS = 20  # how long /health_generate waits for a step to end
_POLL_SECONDS = 0.1

router = APIRouter()
_Path = Annotated[str, pydantic.Field(max_length=4096)]


@router.get("/health")
async def health(service: CurrentService) -> Response:
    service.ready()
    await service.status()  # This process can be well while the engine's is frozen.
    return Response()


@router.get("/health_generate")
async def health_generate(service: CurrentService) -> Response:
    """Checks that the engine finishes a step. Any step counts, since on a busy server the probe waits its turn."""
    answered = asyncio.Event()
    served = service.ready()
    before, deadline = (await service.status())["passes"], time.monotonic() + PROBE_SECONDS
    job = make_job(served, [0], SamplingParams(max_new_tokens=1))
    probe = Submission(served.client, [job], lambda *_: answered.set(), asyncio.get_running_loop())
    try:
        while not answered.is_set() and (await service.status())["passes"] == before:
            if time.monotonic() > deadline:
                raise SpectreError(f"the engine has finished no step in {PROBE_SECONDS} seconds")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), _POLL_SECONDS)
    finally:
        probe.close()
    return await health(service)  # The answer may have been the engine's failure.


@router.get("/metrics")
def metrics(service: CurrentService) -> Response:
    text = prometheus_client.generate_latest(service.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


@router.get("/v1/models")
async def models(service: CurrentService) -> Response:
    return JsonResponse({"object": "list", "data": [_model_card(service)]})


@router.get("/v1/models/{name:path}")
async def model(service: CurrentService, name: str) -> Response:
    card = _model_card(service)
    if name != card["id"]:
        raise HttpError(404, f"the model {name} is not served here")
    return JsonResponse(card)


def _model_card(service: Service) -> Json:
    served = service.loaded()  # Benchmarks poll this route to learn that the server is up.
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "spectre-jax",
        "root": served.checkpoint.name,
        "max_model_len": served.scheduler_config.context_length,
    }


@router.get("/model_info")
@router.get("/get_model_info")
async def model_info(service: CurrentService) -> Response:
    config = service.loaded().checkpoint.raw_config
    kind = {"is_generation": True, "model_type": config.get("model_type"), "architectures": config.get("architectures")}
    return JsonResponse(_weights(service, await service.status()) | kind)


def _weights(service: Service, state: Json) -> Json:
    name = service.loaded().checkpoint.name
    return {"model_path": service.model_path or name, "weight_version": state["weight_version"], "tokenizer_path": name}


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(service: CurrentService) -> Response:
    served = service.loaded()
    config = served.scheduler_config
    state = await service.status()
    if served.options.speculation.enabled and service.metrics.accept_length:
        state["avg_spec_accept_length"] = service.metrics.accept_length
    return JsonResponse(
        {
            **served.options.public(),
            **service.options.public(),
            **served.hardware._asdict(),
            **_weights(service, state),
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
async def get_load(service: CurrentService) -> Response:
    """Reports the load to SGLang's router, which picks the replica with the fewest tokens."""
    state = await service.status()
    load = {
        "dp_rank": None,
        "num_reqs": state["running"] + state["waiting"],
        "num_waiting_reqs": state["waiting"],
        "num_tokens": state["kv_tokens_used"] + state["waiting_tokens"],
    }
    return JsonResponse([load])


@router.get("/round_history")
async def round_history(service: CurrentService, http: Request) -> Response:
    try:
        since = float(http.query_params.get("since", 0))
    except ValueError as error:
        raise InputError("since must be a number: the `now` of an earlier answer") from error
    history = await service.ask(GetHistory(since))
    return await asyncio.to_thread(JsonResponse, history)


class _AbortBody(Body):
    ignored = frozenset({"abort_message"})

    rid: str = ""
    cache_salt: str = ""
    abort_all: bool = False


class _ProfileBody(Body):
    ignored = frozenset({"activities", "record_shapes", "merge_profiles", "profile_prefix"})
    neutral: ClassVar[Mapping[str, object]] = {"profile_by_stage": False}

    output_dir: _Path = ""
    with_stack: bool = False


class _UpdateBody(Body):
    # Caches are always flushed: KV from the old weights would mix two versions in one answer.
    ignored = frozenset({"flush_cache", "torch_empty_cache", "recapture_cuda_graph", "token_step"})
    neutral: ClassVar[Mapping[str, object]] = {"is_async": False, "keep_pause": False}

    model_path: _Path = pydantic.Field(min_length=1)
    weight_version: str | None = pydantic.Field(None, min_length=1, max_length=256)
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False


@router.api_route("/flush_cache", methods=["GET", "POST"])
async def flush_cache(service: CurrentService) -> Response:
    service.ready()
    if not await service.ask(FlushCache()):
        raise InputError("the cache can't be flushed while requests are running or waiting")
    return PlainTextResponse("Cache flushed.\n")


@router.post("/abort_request")
async def abort_request(service: CurrentService, http: Request) -> Response:
    body = _AbortBody.parse(await read_body(http, service.options))
    if not body.rid and not body.abort_all:
        raise InputError("give rid, or set abort_all")
    if body.abort_all:
        check_admin(http.scope, service.options, "abort_all")
        service.abort(None)
        return Response()
    # Anyone could guess a rid that a client chose, so aborting by one takes its salt or an administrator.
    is_trusted = bool(body.cache_salt) or is_admin(http.scope, service.options)
    if not service.abort(Name(body.rid, body.cache_salt if is_trusted else None)) and not is_trusted:
        raise HttpError(403, "no running request was given that id by the server, and a rid needs its cache_salt here")
    return Response()


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(service: CurrentService, http: Request) -> Response:
    """Updates the weights. Even a failure has `success` and `message`, which SGLang's clients read."""
    try:
        service.ready()
        body = _UpdateBody.parse(await read_body(http, service.options))
        update = UpdateWeights(body.model_path, body.weight_version, body.abort_all_requests)
        with on_disconnect(http.receive, lambda: _cancel(service, update)):  # New requests wait behind an update.
            version = await service.ask(update)
    except SpectreError as error:
        service.metrics.refused(status_of(error))
        failure = error_body(error)
        return JsonResponse({"success": False, "message": failure["error"]["message"], **failure}, status_of(error))
    service.model_path = body.model_path
    message = f"Now serving the weights of {body.model_path}, as version {version}."
    return JsonResponse({"success": True, "message": message, "weight_version": version, "num_paused_requests": 0})


def _cancel(service: Service, update: UpdateWeights) -> None:
    with contextlib.suppress(SpectreError):  # The engine has stopped, and the update gets the same error.
        service.loaded().client.ask(CancelUpdate(update.id))


@router.api_route("/start_profile", methods=["GET", "POST"])
async def start_profile(service: CurrentService, http: Request) -> Response:
    service.ready()
    body = _ProfileBody.parse(await read_body(http, service.options) or b"{}")
    folder = await service.ask(StartProfile(body.output_dir, body.with_stack))
    return PlainTextResponse(f"Profiling to {folder}\n")


@router.api_route("/stop_profile", methods=["GET", "POST"])
async def stop_profile(service: CurrentService) -> Response:
    if not service.served:
        raise InputError("no profile is being taken: the model is still loading")
    return PlainTextResponse(f"The profile is in {await service.ask(StopProfile())}\n")
