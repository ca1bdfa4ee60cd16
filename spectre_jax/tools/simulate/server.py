"""An engine as a simulated process, and the link by which a target reaches it."""

import functools
import math
from collections.abc import Callable
from typing import cast

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.draft_messages import DraftReply, DraftRequest
from spectre_jax.engine.engine import Engine
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.speculation.speculator import Speculator
from spectre_jax.tools.simulate.runner import SimulatedRunner
from spectre_jax.tools.simulate.world import Mailbox, World


class SimulatedServer:
    """An engine, with what `EngineLoop` does for it once `serve` is spawned."""

    def __init__(
        self, world: World, runner: SimulatedRunner, speculator: Speculator | None, options: EngineOptions
    ) -> None:
        self.runner = runner
        self.engine = Engine(cast(ModelRunner, runner), speculator, world.clock, options, kv_share=runner.cost.kv_share)
        self.inbox = Mailbox[Callable[[], object]](world)

    def serve(self) -> None:
        while True:
            while message := self.inbox.get(0 if self.engine.busy else math.inf):
                message()
            self.engine.step()


class SimulatedLink:
    """A `DraftLink` that delays each message by half a round trip."""

    address = "simulated"
    connection: int | None = 1

    def __init__(self, world: World, drafter: SimulatedServer, target: int, round_trip: float) -> None:
        self.context_length = drafter.runner.scheduler_config.context_length
        self.server = drafter
        self._world = world
        self._target = target
        self._one_way = round_trip / 2
        self._replies = Mailbox[tuple[DraftReply, float]](world)

    def send(self, request: DraftRequest, delay: float = 0.0) -> None:
        submit = functools.partial(self.server.engine.drafter.submit, self._target, request, self.reply)
        self.server.inbox.put(submit, self._one_way + delay)

    def reply(self, reply: DraftReply, delay: float = 0.0) -> None:
        self._replies.put((reply, self._world.now + self._one_way + delay), self._one_way + delay)

    def receive(self, timeout: float) -> tuple[DraftReply, float] | None:
        return self._replies.get(timeout)
