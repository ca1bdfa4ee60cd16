"""The flags of `spectre serve` that concern HTTP."""

import argparse
import dataclasses
import os

from spectre_jax.logs import LEVELS
from spectre_jax.server.options import HttpOptions

_TOOL_CALL_PARSERS = ("qwen", "qwen25", "hermes", "qwen3_coder")


def add_http_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("HTTP").add_argument
    add("--api-key", metavar="KEY", help="the bearer token that clients must send (default: $SPECTRE_API_KEY)")
    add(
        "--admin-api-key",
        metavar="KEY",
        help="the only key for the control routes (default: $SPECTRE_ADMIN_API_KEY; or else loopback only)",
    )
    add(
        "--allowed-hosts",
        nargs="+",
        default=(),
        metavar="NAME",
        help="public names of this server, and hosts of web pages that may use it, where it has no API key",
    )
    add("--served-model-name", metavar="NAME", help="the model's name in answers (default: --model)")
    add("--chat-template", metavar="FILE", help="a Jinja template, in place of the model's own")
    for name, meaning in (
        ("max_body_bytes", "in a request's body"),
        ("max_choices", "prompts times n, in one request"),
        ("max_messages", "in a conversation"),
        ("max_schema_bytes", "in a JSON schema"),
        ("max_queued_requests", "that may wait for room in the batch"),
    ):
        default = getattr(HttpOptions, name)
        add(f"--{name.replace('_', '-')}", type=int, default=default, metavar="N", help=f"{meaning} ({default})")
    add(
        "--client-timeout",
        type=float,
        default=HttpOptions.client_timeout,
        metavar="SECONDS",
        help=f"that an upload may stall, or a stream go unread ({HttpOptions.client_timeout:g})",
    )

    add = parser.add_argument_group("logs").add_argument
    add("--log-level", type=str.lower, choices=LEVELS, default=HttpOptions.log_level, help="(default: %(default)s)")
    add("--access-log", action="store_true", help="log a line for each request, but for polls of health and metrics")
    add(
        "--log-interval",
        type=float,
        default=HttpOptions.log_interval,
        metavar="SECONDS",
        help="between lines of statistics, while there is work (%(default)g)",
    )

    add = parser.add_argument_group("accepted for SGLang's command lines; all three are always on").add_argument
    add("--reasoning-parser", choices=("qwen3", "qwen3-thinking", "deepseek-r1"))
    add("--tool-call-parser", choices=_TOOL_CALL_PARSERS)
    add("--enable-metrics", action="store_true")


def http_options(args: argparse.Namespace) -> HttpOptions:
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(HttpOptions)}
    for name in ("api_key", "admin_api_key"):
        if given[name] is None:
            given[name] = os.environ.get(f"SPECTRE_{name.upper()}")
    return HttpOptions(**given)
