"""`spectre serve` on loopback, from any copy of the code.

tests/support/processes.py imports internal modules, which nothing in this folder may do.
"""

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]
RELEASE = "f0fc2f4"
SMALL = dict(max_running_requests=2, chunked_prefill_size=8, speculative_num_draft_tokens=4)
SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


class Server:
    def __init__(self, process, log):
        self._process = process
        self._log = log

    @functools.cached_property
    def url(self):
        return self._logged(r"serving on (\S+)\n")

    @functools.cached_property
    def draft_address(self):
        return self._logged(r"drafting for targets on (\S+)\n")

    def request(self, method, path, body=None):
        # There is no TLS on loopback, and loading the certificates would take longer than the request.
        return httpx.request(method, self.url + path, json=body, timeout=120, trust_env=False, verify=False)

    def _logged(self, pattern):
        eventually(lambda: re.search(pattern, self._log.read_text()) or self._process.poll() is not None)
        match = re.search(pattern, self._log.read_text())
        assert match, self._log.read_text()
        return match[1]


def environment(code):
    # Compiling takes most of these tests' time, and the tiny model gains nothing from optimized programs.
    return os.environ | dict(PYTHONPATH=str(code), JAX_NUM_CPU_DEVICES="1", JAX_DISABLE_MOST_OPTIMIZATIONS="1")


@contextlib.contextmanager
def serve(code, model, *flags):
    """Runs the code in the folder `code`. Doesn't wait for the server to be ready."""
    command = [sys.executable, "-m", "launch", "serve", f"--model={model}", "--port=0", *SMALL_FLAGS, *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=code, env=environment(code))
        try:
            yield Server(process, Path(log.name))
        finally:
            process.kill()
            process.wait()


def serve_drafter(code, model):
    return serve(code, model, "--draft-port=0")


def serve_target(code, model, drafter, *flags):
    """In ordinary mode, so that each round waits for its drafts."""
    return serve(code, model, f"--drafter={drafter.draft_address}", "--mode=ordinary", *flags)
