"""The longest pause between the tokens of 32 ordinary streams, beside one slow or abusive client and without it.

The server's processes are real. The device is the stand-in of `benchmarks.device_idle`, so that a pass takes the same
time however many rows it has, as on an accelerator. Turns with the client and without it alternate.
"""

import argparse
import contextlib
import os
import selectors
import socket
import statistics
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.bad_clients import CLIENTS
from benchmarks.http_streams import http_request, write_model
from benchmarks.script import run
from benchmarks.server_process import ServerProcess
from spectre_jax.core.errors import SpectreError, check_int, check_number

GOAL = 3
_STAND_IN = "benchmarks.stand_in_device"
_CONTEXT = 4096
_CHARACTERS = string.digits + string.ascii_letters + string.punctuation  # Without them, every schema is refused.
_ON_DRAFTER = "full_drafter"
_DRAFTER_FLAGS = ("--draft-port=0", "--max-total-tokens=5632", "--max-running-requests=40")
_TARGET_FLAGS = ("--max-running-requests=32", "--speculative-num-steps=2", "--speculative-branches=0")


def longest_pause(server: ServerProcess, args: argparse.Namespace, bad_client: list[str] | None) -> float:
    """Returns the longest pause in any stream, beside a bad client that starts once each has had a token."""
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for index in range(args.streams):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port())))
            connection.sendall(http_request("/v1/completions", [index] * 8, _CONTEXT))
            selector.register(connection, selectors.EVENT_READ, connection)
        latest: dict[socket.socket, float] = {}
        while len(latest) < args.streams:
            latest |= dict.fromkeys(_advanced(selector), 0.0)
        if bad_client:
            process = stack.enter_context(subprocess.Popen(bad_client, preexec_fn=lambda: os.nice(10)))
            stack.callback(process.kill)
        start, longest = time.monotonic(), 0.0
        latest = dict.fromkeys(latest, start)
        while time.monotonic() < start + args.seconds:
            advanced, now = _advanced(selector), time.monotonic()
            longest = max(longest, now - min(latest.values()))
            latest |= dict.fromkeys(advanced, now)
            time.sleep(0.001)  # Waking for every event would take a core from the server.
        if bad_client and process.poll() is not None:
            raise SpectreError("the client gave up")
    return longest


def _advanced(selector: selectors.BaseSelector) -> list[socket.socket]:
    received = {key.data: key.data.recv(2**20) for key, _ in selector.select(1)}
    if not all(received.values()):
        raise SpectreError("a stream ended before its turn did")
    return [connection for connection, data in received.items() if b"data: " in data]


def _wait_until_idle(*servers: ServerProcess) -> None:
    while any(server.call("/get_load")[0]["num_reqs"] for server in servers):
        time.sleep(0.1)
    time.sleep(0.3)


def _compare(name: str, server: ServerProcess, abused: ServerProcess, args: argparse.Namespace) -> float:
    command = [sys.executable, "-m", "benchmarks.bad_clients", name, str(abused.port())]
    alone: list[float] = []
    beside: list[float] = []
    for _ in range(args.turns):
        for pauses, client in ((alone, None), (beside, command)):
            pauses.append(longest_pause(server, args, client))
            _wait_until_idle(server, abused)
    ratio = statistics.median(beside) / statistics.median(alone)
    shown = (f"{statistics.median(each) * 1e3:.0f} ms (at most {max(each) * 1e3:.0f})" for each in (alone, beside))
    print(f"{CLIENTS[name].__doc__} | {' | '.join(shown)} | {ratio:.1f}x", flush=True)
    return ratio


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--pass-ms", type=float, default=10)
    parser.add_argument("--seconds", type=float, default=5, help="of a turn")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    check_int("--streams", args.streams, 1, 32)
    check_int("--turns", args.turns, 1)
    check_number("--pass-ms", args.pass_ms, 1, 1000)
    check_number("--seconds", args.seconds, 0.1, args.pass_ms)  # A stream must outlast its turn.
    return args


def main() -> bool:
    args = _arguments()
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        model = f"--model={write_model(Path(folder), _CONTEXT, _CHARACTERS)}"
        flags = (model, f"--pass-ms={args.pass_ms}", f"--timeline={folder}/timeline")

        def start(*own: str) -> contextlib.closing[ServerProcess]:
            return contextlib.closing(ServerProcess(*own, module=_STAND_IN))

        print("Client | Longest pause without it | With it | Ratio of the medians")
        if names := [name for name in args.clients if name != _ON_DRAFTER]:
            with start(*flags, "--max-running-requests=160", "--max-total-tokens=400000") as server:
                longest_pause(server, args, None)  # Untimed.
                ratios += [_compare(name, server, server, args) for name in names]
        if _ON_DRAFTER in args.clients:
            with (
                start(model, *_DRAFTER_FLAGS) as drafter,
                start(*flags, *_TARGET_FLAGS, f"--drafter={drafter.draft_address()}") as server,
            ):
                longest_pause(server, args, None)
                ratios.append(_compare(_ON_DRAFTER, server, drafter, args))
    print(f"The goal is at most {GOAL}x, and the worst is {max(ratios):.1f}x.")
    return True


if __name__ == "__main__":
    run(main)
