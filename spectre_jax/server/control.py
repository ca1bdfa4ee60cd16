"""The routes that steer the server. `access` says who may use each."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import pydantic
from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse, Response

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.engine.ipc.messages import CancelUpdate, FlushCache, StartProfile, StopProfile, UpdateWeights
from spectre_jax.server.access import check_admin, is_admin
from spectre_jax.server.bodies import Body, JsonResponse, read_body
from spectre_jax.server.errors import HttpError, error_body, status_of
from spectre_jax.server.exchange import Name
from spectre_jax.server.service import service_of
from spectre_jax.server.stalls import disconnection

router = APIRouter()
_Path = Annotated[str, pydantic.Field(max_length=4096)]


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
async def flush_cache(http: Request) -> Response:
    service = service_of(http)
    service.ready()
    if not await service.ask(FlushCache()):
        raise InputError("the cache can't be flushed while requests are running or waiting")
    return PlainTextResponse("Cache flushed.\n")


@router.post("/abort_request")
async def abort_request(http: Request) -> Response:
    service = service_of(http)
    body = _AbortBody.parse(await read_body(http, service.options))
    if not body.rid and not body.abort_all:
        raise InputError("give rid, or set abort_all")
    if body.abort_all:
        check_admin(http.scope, service.options, "abort_all")
        service.abort(None)
        return Response()
    # Anyone could guess or reuse a rid that a client chose, so its salt must come with it, or else an administrator.
    is_trusted = bool(body.cache_salt) or is_admin(http.scope, service.options)
    if not service.abort(Name(body.rid, body.cache_salt if is_trusted else None)) and not is_trusted:
        raise HttpError(403, "no running request was given that id by the server, and a rid needs its cache_salt here")
    return Response()


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(http: Request) -> Response:
    """SGLang's clients read `success` and `message`, after a failure too."""
    service = service_of(http)
    try:
        service.ready()
        body = _UpdateBody.parse(await read_body(http, service.options))
        version = await _update(http, UpdateWeights(body.model_path, body.weight_version, body.abort_all_requests))
    except SpectreError as error:
        service.metrics.refused(status_of(error))
        failure = error_body(error)
        return JsonResponse({"success": False, "message": failure["error"]["message"], **failure}, status_of(error))
    service.model_path = body.model_path
    message = f"Now serving the weights of {body.model_path}, as version {version}."
    return JsonResponse({"success": True, "message": message, "weight_version": version, "num_paused_requests": 0})


async def _update(http: Request, command: UpdateWeights) -> str:
    """New requests wait behind an update, so one whose sender has left is cancelled."""
    service = service_of(http)

    async def cancel_on_disconnect() -> None:
        await disconnection(http.receive)
        with contextlib.suppress(SpectreError):  # The update gets the same error.
            await service.ask(CancelUpdate(command.id))

    watcher = asyncio.create_task(cancel_on_disconnect())
    try:
        return await service.ask(command)
    finally:
        watcher.cancel()


@router.api_route("/start_profile", methods=["GET", "POST"])
async def start_profile(http: Request) -> Response:
    service = service_of(http)
    service.ready()
    body = _ProfileBody.parse(await read_body(http, service.options) or b"{}")
    folder = await service.ask(StartProfile(body.output_dir, body.with_stack))
    return PlainTextResponse(f"Profiling to {folder}\n")


@router.api_route("/stop_profile", methods=["GET", "POST"])
async def stop_profile(http: Request) -> Response:
    service = service_of(http)
    if not service.deployment:
        raise InputError("no profile is being taken: the model is still loading")
    return PlainTextResponse(f"The profile is in {await service.ask(StopProfile())}\n")
