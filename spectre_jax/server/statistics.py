"""The periodic line in the log that says how the server is doing."""

import logging
import operator
import time
from collections import Counter
from typing import NamedTuple

from spectre_jax.server.metrics import Metrics, Status
from spectre_jax.server.service import Service
from spectre_jax.speculation.remote.breaker import State

logger = logging.getLogger(__name__)


class Totals(NamedTuple):
    """Since the start. A line reports the change in each."""

    time: float
    tokens: int
    decoded_tokens: int
    passes: int
    lent_steps: int
    rounds: Counter[str]  # by mode

    @classmethod
    def of(cls, metrics: Metrics, status: Status) -> "Totals":
        counts = (metrics.generated_tokens, metrics.decoded_tokens, metrics.passes, status["lending"]["steps"])
        return cls(time.monotonic(), *counts, Counter(status["rounds"]))


def log_statistics(service: Service) -> None:
    """Runs for ever, on a thread of its own. An idle server says nothing."""
    before = Totals(time.monotonic(), 0, 0, 0, 0, Counter())
    while True:
        time.sleep(service.options.log_interval)
        if status := service.status_now():
            now = Totals.of(service.metrics, status)
            if now[1:] != before[1:] or status["running"] or status["waiting"]:
                logger.info("%s", describe(status, before, now))
            before = now
        elif not service.loaded().client.error:
            logger.warning("the engine's process does not answer")


def describe(status: Status, before: Totals, now: Totals) -> str:
    gained = Totals._make(map(operator.sub, now, before))
    fields = [
        f"running {status['running']}",
        f"queued {status['waiting']}",
        f"KV {status['kv_tokens_used'] / status['kv_tokens']:.0%}",
        f"{gained.tokens / gained.time:.1f} tokens/s",
        f"accepted length {gained.decoded_tokens / gained.passes:.2f}" if gained.passes else "accepted length -",
        f"mode {_modes(gained.rounds)}",
        *(f"drafter {drafter['address']} {_state(drafter)}" for drafter in status["drafters"]),
    ]
    if targets := status["lending"]["targets"]:
        fields.append(f"drafting for {targets} target(s) at {gained.lent_steps / gained.time:.1f} steps/s")
    return ", ".join(fields)


def _modes(rounds: Counter[str]) -> str:
    """The modes of the rounds that the line is about. The latest round's may be unlike all the others."""
    if len(rounds) < 2:
        return next(iter(rounds), "-")
    return " + ".join(f"{mode} {count / rounds.total():.0%}" for mode, count in rounds.most_common())


def _state(drafter: Status) -> str:
    if not drafter["connected"]:
        return "down"
    return "up" if drafter["breaker"] == State.CLOSED else f"up, breaker {drafter['breaker']}"
