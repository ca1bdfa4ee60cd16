"""The `spectre` command, in real processes on loopback."""

import contextlib
import functools
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from tests.support.engines import SMALL_FLAGS, eventually

SPECTRE = [sys.executable, "-m", "launch"]


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @functools.cached_property
    def url(self):
        return self.wait_for(r"serving on (\S+)")[1]

    @property
    def log(self):
        return self._log.read_text()

    @property
    def draft_address(self):
        return self.wait_for(r"drafting for targets on (\S+)")[1]

    def wait_for(self, pattern):
        eventually(lambda: re.search(pattern, self.log) or self.process.poll() is not None)
        match = re.search(pattern, self.log)
        assert match, self.log
        return match

    def drafts_accepted(self):
        """Returns how many draft tokens of a drafter in another process were accepted."""
        (state,) = httpx.get(f"{self.url}/server_info", timeout=120, trust_env=False).json()["internal_states"]
        return state["accepted_tokens"].get("remote", 0)

    def post(self, body):
        return httpx.post(f"{self.url}/generate", json=body, timeout=120, trust_env=False)


@contextlib.contextmanager
def start(*flags, prelude=None, **variables):
    """Starts a server without waiting for it. The Python code `prelude` runs first in its process, to patch it."""
    script = f"{prelude}\nimport sys, launch.cli\nsys.exit(launch.cli.main())"
    program = [sys.executable, "-c", script] if prelude else SPECTRE
    with tempfile.NamedTemporaryFile() as log:
        command = [*program, "serve", "--port=0", *SMALL_FLAGS, *flags]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)
        try:
            yield Server(process, Path(log.name))
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def serve(*flags, prelude=None):
    with start(*flags, prelude=prelude) as server:
        assert server.url
        yield server


def processes():
    """Returns the parent and the command line of each process that is alive, by its id."""
    listing = subprocess.check_output(["ps", "-A", "-ww", "-o", "pid=,ppid=,stat=,args="], text=True)
    rows = (line.split(None, 3) for line in listing.splitlines())
    return {int(pid): (int(parent), command) for pid, parent, state, command in rows if not state.startswith("Z")}


def child(server, module):
    def find():
        ours = {pid: command for pid, (parent, command) in processes().items() if parent == server.process.pid}
        return next((pid for pid, command in ours.items() if module in command), None)

    return eventually(find)


def free_port_pair():
    """Returns a loopback port that is free, as is the next."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, contextlib.suppress(OSError, OverflowError):
            socket.create_server(("127.0.0.1", first.getsockname()[1] + 1)).close()
            return first.getsockname()[1]


def free_ports(count):
    """Returns the first of a run of free loopback ports, below those that the system hands out by itself."""
    while True:
        first = random.SystemRandom().randrange(20_000, 29_000)
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first
