"""`spectre serve` or `spectre generate` on any host but the leader."""

import argparse
import signal

from launch.arguments import engine_options
from launch.exits import DRAIN_SECONDS, fail, fail_after
from launch.reference_flags import adopt_reference_flags
from spectre_jax.core.errors import SpectreError
from spectre_jax.engine.multihost import follow


def run(args: argparse.Namespace) -> None:
    if args.command == "serve":
        adopt_reference_flags(args)
    options = engine_options(args)

    def wait_for_the_leader(*_: object) -> None:
        # A scheduler signals every host at once, and the leader can't finish its requests without us.
        fail_after(DRAIN_SECONDS + 10, SpectreError("told to stop, and the leader has not"))

    follow(
        args.model,
        options,
        fail,
        on_ready=lambda: signal.signal(signal.SIGTERM, wait_for_the_leader),
        api_key=getattr(args, "api_key", None),
    )
