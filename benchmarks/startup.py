"""The time until `/health` answers 200, with an empty cache and with a full one.

python -m benchmarks.startup

The weights are downloaded beforehand. Other flags go to `spectre serve`.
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


def seconds_to_start(cache: str, flags: list[str]) -> float:
    port = free_port()
    command = [sys.executable, "-m", "launch", "serve", f"--port={port}", *flags]
    # Python's own bytecode is kept, as it is for an installed package.
    dropped = ("JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    environment |= {"XDG_CACHE_HOME": cache}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=log, stderr=log, env=environment) as server:
            try:
                while not is_healthy(port):
                    if server.poll() is not None:
                        log.seek(0)
                        raise SpectreError(f"the server did not start: {log.read()[-500:]}")
                    time.sleep(_POLL_SECONDS)
                return time.perf_counter() - start
            finally:
                server.terminate()


def downloaded(model: str) -> Path:
    checkpoint = open_checkpoint(model, EngineOptions())
    checkpoint.tensors()
    return Path(checkpoint.folder).resolve()


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=3, help="starts with a full cache, of which the median counts")
    args, flags = parser.parse_known_args()
    flags += [f"--model={downloaded(args.model)}", f"--draft-model={downloaded(args.draft_model)}"]

    with tempfile.TemporaryDirectory() as cache:
        for label, turns in (("empty cache", 1), ("full cache", args.turns)):
            seconds = statistics.median(seconds_to_start(cache, flags) for _ in range(turns))
            print(f"{label}: {seconds:.1f} s", flush=True)
    return True


if __name__ == "__main__":
    run(main)
