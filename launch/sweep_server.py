"""The server of `spectre bench --sweep`. It loads the model once, and changes its mode on request.

It has processes of its own, as `spectre serve` does, so that the load generator takes none of its Python time.
"""

import contextlib
import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

from launch.command import on_lost_peer
from launch.serve import open_http_port
from spectre_jax import logs
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import SpectreError
from spectre_jax.server.options import HttpOptions
from spectre_jax.server.process import HttpProcess
from spectre_jax.speculation.proposer import RoundStats
from spectre_jax.tools.bench.contenders import Contenders

_EXIT_SECONDS = 10


class SweepServer:
    def __init__(self, model: str, options: EngineOptions, pin: bool, stack: contextlib.ExitStack) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, model, options, pin))
        self._process.start()
        theirs.close()
        stack.callback(self._close)
        self.url, self.sizes, self.has_local, self.has_remote = self._receive()
        self.tuned_times: dict[str, Any] = {}  # as `Contenders.tuned_times` last gave them

    def use(self, mode: str) -> None:
        self._ask(mode)

    def read_tuned_times(self) -> None:
        self.tuned_times = self._ask(None)

    def _ask(self, mode: str | None) -> Any:
        with contextlib.suppress(OSError):
            self._pipe.send(mode)
        return self._receive()

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise SpectreError("the sweep's server has died") from error
        if isinstance(answer, SpectreError):
            raise answer
        return answer

    def _close(self) -> None:
        self._pipe.close()
        self._process.join(_EXIT_SECONDS)
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, model: str, options: EngineOptions, pin: bool) -> None:
    logs.set_up(None)
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt), contextlib.ExitStack() as stack:
        try:
            contenders = Contenders(model, options, stack, pin=pin, on_lost_host=on_lost_peer)
            target = contenders.target
            # Started after the pinning, so that it shares the target's core and leaves the drafter's alone.
            http = HttpProcess(HttpOptions(), open_http_port("127.0.0.1", 0), on_death=on_lost_peer)
            stack.callback(http.close)
            http.serve(target)
            config = target.scheduler_config
            sizes = {
                name: getattr(config, name)
                for name in ("max_running", "prefill_chunk", "draft_tokens", "buckets", "tree_nodes", "least_rows")
            }
            has_remote = bool(target.drafters.process or target.options.speculation.drafters)
            pipe.send((f"http://127.0.0.1:{http.port}", sizes, config.local is not None, has_remote))
            while True:
                if mode := pipe.recv():
                    contenders.use(mode, RoundStats())
                pipe.send(contenders.tuned_times())
        except SpectreError as error:
            pipe.send(SpectreError(str(error)))
