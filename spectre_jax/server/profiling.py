"""SGLang's /start_profile and /stop_profile, on the JAX profiler."""

import asyncio
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import jax
from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse, Response

from spectre_jax.core.errors import InputError, SpectreError, first_line
from spectre_jax.server.bodies import Body, read_body
from spectre_jax.server.service import Service


class _StartBody(Body):
    ignored = frozenset({"activities", "record_shapes", "merge_profiles", "profile_prefix"})
    neutral: ClassVar[Mapping[str, object]] = {"profile_by_stage": False}

    output_dir: str = ""
    with_stack: bool = False


class _Profiler:
    """JAX has one for the whole process."""

    def __init__(self) -> None:
        self._folder: Path | None = None

    def start(self, body: _StartBody) -> Path:
        if self._folder:
            raise InputError("a profile is being taken already: call /stop_profile first")
        folder = _make_folder(body.output_dir)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = int(body.with_stack)  # It slows the very host work that it shows.
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            raise SpectreError(f"the profiler did not start: {first_line(error)}") from error
        self._folder = folder
        return folder

    def stop(self) -> Path:
        folder, self._folder = self._folder, None
        if not folder:
            raise InputError("no profile is being taken: call /start_profile first")
        try:
            jax.profiler.stop_trace()
        except RuntimeError as error:
            raise SpectreError(f"the profile could not be written to {folder}: {first_line(error)}") from error
        return folder


def _make_folder(name: str) -> Path:
    if "://" in name:
        raise InputError("output_dir must be a folder on the server, not a URL")
    try:
        folder = Path(name or tempfile.mkdtemp(prefix="spectre-profile-")).resolve()
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise InputError(f"output_dir can't be made: {first_line(error)}") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"output_dir can't be written to: {folder}")
    return folder


def make_router(service: Service) -> APIRouter:
    router, profiler, lock = APIRouter(), _Profiler(), asyncio.Lock()

    @router.api_route("/start_profile", methods=["GET", "POST"])
    async def start_profile(http: Request) -> Response:
        service.ready()
        body = _StartBody.parse(await read_body(http, service.options) or b"{}")
        async with lock:
            return PlainTextResponse(f"Profiling to {await asyncio.to_thread(profiler.start, body)}\n")

    @router.api_route("/stop_profile", methods=["GET", "POST"])
    async def stop_profile() -> Response:
        async with lock:
            return PlainTextResponse(f"The profile is in {await asyncio.to_thread(profiler.stop)}\n")

    return router
