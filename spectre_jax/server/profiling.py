"""SGLang's /start_profile and /stop_profile."""

from collections.abc import Mapping
from typing import ClassVar

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse, Response

from spectre_jax.core.errors import InputError
from spectre_jax.engine.messages import StartProfile, StopProfile
from spectre_jax.server.bodies import Body, read_body
from spectre_jax.server.service import Service


class _StartBody(Body):
    ignored = frozenset({"activities", "record_shapes", "merge_profiles", "profile_prefix"})
    neutral: ClassVar[Mapping[str, object]] = {"profile_by_stage": False}

    output_dir: str = ""
    with_stack: bool = False


def make_router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.api_route("/start_profile", methods=["GET", "POST"])
    async def start_profile(http: Request) -> Response:
        service.ready()
        body = _StartBody.parse(await read_body(http, service.options) or b"{}")
        folder = await service.ask(StartProfile(body.output_dir, body.with_stack))
        return PlainTextResponse(f"Profiling to {folder}\n")

    @router.api_route("/stop_profile", methods=["GET", "POST"])
    async def stop_profile() -> Response:
        if not service.deployment:
            raise InputError("no profile is being taken: the model is still loading")
        return PlainTextResponse(f"The profile is in {await service.ask(StopProfile())}\n")

    return router
