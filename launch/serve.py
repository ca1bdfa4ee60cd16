"""`spectre serve`. The command's own process has the engine, and a child has HTTP."""

import argparse
import contextlib
import gc
import logging
import resource
import signal
import socket
import time

from launch import interrupts
from launch.arguments import engine_options, http_options
from launch.command import fail, fail_after, on_lost_peer
from launch.sglang_flags import adopt_reference_flags
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.engine.build import build_engine
from spectre_jax.engine.multihost import follow
from spectre_jax.server.process import HttpProcess
from spectre_jax.transport.access import check_links
from spectre_jax.transport.ports import host_port, listen

logger = logging.getLogger("spectre_jax.serve")

DRAIN_SECONDS = 30  # how long running requests get to finish after SIGTERM
_OPEN_FILES = 65_535  # Each connection is one, and the usual limit of 1024 is less than the queue holds.


def open_http_port(host: str, port: int) -> socket.socket:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_OPEN_FILES, hard)), hard))
    listener = listen(host, port)
    # Connections inherit this. asyncio doesn't set it on such a socket, and a token would wait for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run(args: argparse.Namespace) -> None:
    adopt_reference_flags(args)
    options = engine_options(args)
    server_options = http_options(args)
    if args.draft_port and args.draft_port == args.port:
        raise InputError("--port and --draft-port must differ")
    draft_host = args.draft_host or args.host
    draft_address = None if args.draft_port is None else (draft_host, args.draft_port)
    check_links(options, draft_address, server_options.api_key)  # before any port opens
    listener = open_http_port(args.host, args.port)
    if draft_address:
        listen(*draft_address).close()  # A port in use is reported now, not after minutes of loading.

    http = HttpProcess(server_options, listener, on_death=on_lost_peer)

    with contextlib.ExitStack() as stack, contextlib.ExitStack() as serving, contextlib.closing(http):
        served = build_engine(
            args.model,
            options,
            draft_address=draft_address,
            api_key=server_options.api_key,
            progress=True,
            on_lost_host=on_lost_peer,
        )
        stack.callback(served.close)
        gc.freeze()  # Or a full collection would walk all of JAX and every program, while the device waits.
        http.serve(served)
        serving.enter_context(interrupts.heeding())  # A second signal cuts the drain short, and is no failure.
        with interrupts.heeding():
            if served.draft_port:
                logger.info("drafting for targets on %s", host_port(draft_host, served.draft_port))
            logger.info("serving on http://%s", host_port(args.host, http.port))
            while not served.loop.error:
                time.sleep(0.2)
            logger.error("stopping after a failure")  # The error's own line has no timestamp.
            raise served.loop.error
        logger.info("draining: running requests have %d seconds to finish", DRAIN_SECONDS)
        http.drain(DRAIN_SECONDS)


def run_follower(args: argparse.Namespace) -> None:
    """Runs any command on a host that is not the leader. Such a host only runs the steps that the leader sends."""
    if args.command == "serve":
        adopt_reference_flags(args)
    options = engine_options(args)

    def wait_for_the_leader(*_: object) -> None:
        # A cluster's scheduler signals every host at once, and the leader can't finish its requests without us.
        fail_after(DRAIN_SECONDS + 10, SpectreError("told to stop, and the leader has not"))

    follow(
        args.model,
        options,
        fail,
        on_ready=lambda: signal.signal(signal.SIGTERM, wait_for_the_leader),
        api_key=getattr(args, "api_key", None),
    )
