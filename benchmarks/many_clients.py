"""The HTTP process's CPU time for a request, with few clients and with many, and whether `/health` answers meanwhile.

The server's processes are real, and the device is the stand-in of `benchmarks.device_idle`. Each client sends its next
request when it has the answer to the last, on a new connection. Turns with few clients and with many alternate.
The device must be slower than HTTP, or the clients would wait in the kernel's backlog and not in the server's queue.
Other flags go to `spectre serve`.
"""

import argparse
import collections
import contextlib
import http.client
import json
import re
import selectors
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.http_streams import http_request, write_model
from benchmarks.script import run
from benchmarks.server_process import ServerProcess
from launch.serve import open_http_port
from spectre_jax.core.errors import SpectreError, check_int, check_number

GOAL = 1.2
_STALL_SECONDS = 120
_POLL_SECONDS = 0.5


class Poll(NamedTuple):
    status: int  # of /health
    seconds: float
    requests: int  # running or queued


def _get(port: int, path: str) -> tuple[int, str]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_STALL_SECONDS)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def _http_cpu_seconds(port: int) -> float:
    if found := re.search(r"^http_process_cpu_seconds_total (\S+)", _get(port, "/metrics")[1], re.MULTILINE):
        return float(found[1])
    raise SpectreError("the server reports its CPU time only on Linux")


@contextlib.contextmanager
def _polling_health(port: int, polls: list[Poll]) -> Iterator[None]:
    done = threading.Event()

    def poll() -> None:
        while not done.wait(_POLL_SECONDS):
            start, status = time.monotonic(), 0
            with contextlib.suppress(OSError):
                status, _ = _get(port, "/health")
            seconds = time.monotonic() - start
            load_status, load = _get(port, "/get_load")
            polls.append(Poll(status, seconds, json.loads(load)[0]["num_reqs"] if load_status == 200 else 0))

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _answer_all(port: int, clients: int, args: argparse.Namespace) -> None:
    unsent = collections.deque(
        http_request("/v1/completions", [1 + index % 250] * 8, args.max_new_tokens) for index in range(args.requests)
    )
    with selectors.DefaultSelector() as selector:
        while unsent or selector.get_map():
            while unsent and len(selector.get_map()) < clients:
                connection = socket.create_connection(("127.0.0.1", port))
                connection.sendall(unsent.popleft())
                selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))
            ready = selector.select(_STALL_SECONDS)
            if not ready:
                raise SpectreError(f"the server has sent nothing for {_STALL_SECONDS} seconds")
            for connection, answer in (key.data for key, _ in ready):
                if data := connection.recv(2**16):
                    answer += data
                    continue
                selector.unregister(connection)
                connection.close()
                if b'"completion_tokens": %d,' % args.max_new_tokens not in answer:
                    raise SpectreError(f"a request failed: {bytes(answer[-300:])!r}")
            time.sleep(0.005)  # Waking for every event would take a core from the server.


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--few", type=int, default=500, help="clients")
    parser.add_argument("--many", type=int, default=6000, help="clients")
    parser.add_argument("--requests", type=int, default=12000, help="in a turn")
    parser.add_argument("--max-new-tokens", type=int, default=8)
    parser.add_argument("--pass-ms", type=float, default=20)
    parser.add_argument("--turns", type=int, default=3)
    args, serve_flags = parser.parse_known_args()
    args.serve_flags = serve_flags
    check_int("--few", args.few, 1)
    check_int("--many", args.many, args.few + 1, 8000)
    check_int("--requests", args.requests, args.many)
    check_int("--max-new-tokens", args.max_new_tokens, 1, 200)
    check_number("--pass-ms", args.pass_ms, 1, 1000)
    check_int("--turns", args.turns, 1)
    return args


def main() -> bool:
    args = _arguments()
    open_http_port("127.0.0.1", 0).close()  # This raises the limit on open files, which the clients need too.
    costs: dict[int, list[float]] = {args.few: [], args.many: []}
    polls: dict[int, list[Poll]] = {args.few: [], args.many: []}
    with tempfile.TemporaryDirectory() as folder:
        flags = (
            f"--model={write_model(Path(folder), 256)}",
            f"--timeline={folder}/timeline",
            f"--pass-ms={args.pass_ms}",
        )
        limits = ("--max-running-requests=64", "--max-queued-requests=8000")
        server = ServerProcess(*flags, *limits, *args.serve_flags, module="benchmarks.stand_in_device")
        with contextlib.closing(server):
            port = server.port()
            for clients in [args.few, args.many] * args.turns:
                before = _http_cpu_seconds(port)
                with _polling_health(port, polls[clients]):
                    _answer_all(port, clients, args)
                costs[clients].append((_http_cpu_seconds(port) - before) / args.requests * 1e3)

    print("Clients | Most in the engine | HTTP's CPU time a request | Polls of /health that got 200 | The slowest poll")
    for clients, each in costs.items():
        statuses = [poll.status for poll in polls[clients]]
        most = max((poll.requests for poll in polls[clients]), default=0)
        slowest = max((poll.seconds for poll in polls[clients]), default=0)
        cost = f"{statistics.median(each):.2f} ms ({min(each):.2f} to {max(each):.2f})"
        print(f"{clients} | {most} | {cost} | {statuses.count(200)} of {len(statuses)} | {slowest:.2f} s")
    few, many = map(statistics.median, costs.values())
    print(f"The goal is at most {GOAL}x, and the ratio is {many / few if few else float('nan'):.2f}x.")
    return all(poll.status == 200 for each in polls.values() for poll in each)


if __name__ == "__main__":
    run(main)
