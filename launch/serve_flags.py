"""The names by which tests/spectre_jax/server/test_access.py reaches the HTTP flags."""

import argparse

from launch.arguments import CommandParser, http_options
from spectre_jax.server.options import HttpOptions

__all__ = ["add_http_flags", "http_options"]


def add_http_flags(parser: argparse.ArgumentParser) -> None:
    declared = CommandParser(add_help=False)
    declared.add_options(HttpOptions)
    parser._add_container_actions(declared)
