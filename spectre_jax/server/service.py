"""The server's state, from loading to draining, and which requests it lets in."""

import contextlib
import time
from collections.abc import Iterator

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.engine.startup import Deployment
from spectre_jax.server.call import Call
from spectre_jax.server.errors import HttpError
from spectre_jax.server.metrics import Metrics
from spectre_jax.server.options import HttpOptions


class Service:
    def __init__(self, options: HttpOptions, deployment: Deployment | None = None) -> None:
        self.options = options
        self.deployment = deployment  # None until the engine is warm
        self.started = int(time.time())
        self.metrics = Metrics(lambda: self.deployment.loop.status() if self.deployment else None)
        self.calls: set[Call] = set()
        self._draining = False

    @property
    def model_name(self) -> str:
        return self.options.served_model_name or self.loaded().checkpoint.name

    def loaded(self) -> Deployment:
        if self.deployment is None:
            raise SpectreError("the model is still loading")
        return self.deployment

    def ready(self) -> Deployment:
        """The deployment, if it takes new requests."""
        deployment = self.loaded()
        if deployment.loop.error:
            raise SpectreError(str(deployment.loop.error))
        if self._draining:
            raise SpectreError("the server is shutting down")
        return deployment

    @contextlib.contextmanager
    def admit(self) -> Iterator[Call]:
        """Tracks a call from before its body is read, so that a drain waits for it. It takes no place until then."""
        call = Call(self.metrics)
        self.calls.add(call)  # Before the checks, so that a drain either sees it or refuses it.
        try:
            self.ready()
            self.check_room(call, 1)  # A full server refuses without reading the body.
            yield call
        finally:
            self.calls.remove(call)
            call.close()

    def check_room(self, call: Call, jobs: int) -> None:
        places = self.loaded().scheduler_config.max_running + self.options.max_queued_requests
        if jobs > places:  # Trying again would never help.
            raise InputError(f"the request has {jobs} choices, and the batch and the queue hold {places}")
        if jobs + sum(other.load for other in self.calls if other is not call) > places:
            raise HttpError(429, "the queue is full", {"Retry-After": "1"})

    def drain(self, seconds: float) -> None:
        """Refuses new requests, waits for the others, and fails those that outlast `seconds`. It blocks."""
        self._draining = True
        deadline = time.monotonic() + seconds
        try:
            self.loaded().stop_drafting()
            while self.calls and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:  # Also after a second Ctrl-C.
            for call in self.calls.copy():
                call.fail(SpectreError("the server shut down before the request had finished"))
