"""Addresses and listening sockets."""

import os
import socket
import tempfile
import urllib.parse
from pathlib import Path

from spectre_jax.core.errors import InputError, check_int

_LONGEST_SOCKET_PATH = 103  # bytes, on macOS; Linux allows four more


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def private_socket() -> Path:
    """Returns a path for a Unix socket, in a new folder that only this user can enter. The caller removes that."""
    for parent in (None, "/tmp"):  # A job's own TMPDIR may be too deep for a socket.
        try:
            path = Path(tempfile.mkdtemp(prefix="spectre-", dir=parent), "draft").absolute()
        except OSError:
            continue
        if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH:
            return path
        path.parent.rmdir()
    raise InputError("there is no folder for the drafter's socket: set TMPDIR to a writable one with a short path")


def unix_address(path: Path) -> str:
    return "unix:" + urllib.parse.quote(os.fsencode(path))  # gRPC reads it as a URI.


def listen(host: str, port: int) -> socket.socket:
    check_int("a port", port, 0, 65535)
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise InputError(f"cannot listen on {host_port(host, port)}: {reason.lower()}") from error
