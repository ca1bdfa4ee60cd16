"""The time until `/health` answers 200, in this checkout and in another, with an empty cache and with a full one.

python -m benchmarks.startup --baseline DIR

The checkouts take turns, and each has a cache of its own. The weights are downloaded beforehand. It fails if this
checkout takes more than half of the baseline's time. Other flags go to `spectre serve`.
"""

import argparse
import contextlib
import http.client
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.script import run
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import SpectreError
from spectre_jax.weights.checkpoint import open_checkpoint

_GOAL = 0.5
_POLL_SECONDS = 0.1


def is_healthy(port: int) -> bool:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def seconds_to_start(checkout: Path, cache: Path, flags: list[str]) -> float:
    port = free_port()
    command = [sys.executable, "-m", "launch", "serve", f"--port={port}", *flags]
    # Python's own bytecode is kept, as it is for an installed package.
    dropped = ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment |= {"PYTHONPATH": str(checkout), "XDG_CACHE_HOME": str(cache)}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=log, stderr=log, cwd=checkout, env=environment) as server:
            try:
                while not is_healthy(port):
                    if server.poll() is not None:
                        log.seek(0)
                        raise SpectreError(f"the server in {checkout} did not start: {log.read()[-500:]}")
                    time.sleep(_POLL_SECONDS)
                return time.perf_counter() - start
            finally:
                server.terminate()


def downloaded(model: str) -> Path:
    checkpoint = open_checkpoint(model, EngineOptions())
    checkpoint.tensors()
    return Path(checkpoint.folder).resolve()


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, required=True, metavar="DIR", help="the checkout to compare with")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=3, help="starts with a full cache, of which the median counts")
    args, flags = parser.parse_known_args()
    flags += [f"--model={downloaded(args.model)}", f"--draft-model={downloaded(args.draft_model)}"]

    checkouts = {"this checkout": Path(__file__).parents[1], "baseline": args.baseline.resolve()}
    ratios = []
    with tempfile.TemporaryDirectory() as caches:
        for label, turns in (("empty cache", 1), ("full cache", args.turns)):
            times = [
                [seconds_to_start(checkout, Path(caches, name), flags) for name, checkout in checkouts.items()]
                for _ in range(turns)
            ]
            ours, theirs = map(statistics.median, zip(*times, strict=True))
            ratios.append(ours / theirs)
            print(f"{label}: this checkout {ours:.1f} s, baseline {theirs:.1f} s, ratio {ratios[-1]:.2f}", flush=True)
    return max(ratios) <= _GOAL


if __name__ == "__main__":
    run(main)
