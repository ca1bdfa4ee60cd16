"""Prometheus metrics, and the log's line of statistics. Metrics take SGLang's names where it has them."""

import collections
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.registry import Collector

from spectre_jax.core.batch import Source
from spectre_jax.frontend.generation import Generation
from spectre_jax.speculation.gain import Gain
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.remote.breaker import State

Status = dict[str, Any]  # the fields of the engine's `Status`
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 4, 7)]


class Metrics:
    """Counts requests' events as they happen, on the event loop, and reads the engine's status at each scrape."""

    def __init__(self, status: Callable[[], Status | None], engine_pid: int | None = None) -> None:
        registry = self.registry = CollectorRegistry()
        registry.register(_EngineCollector(status))
        ProcessCollector(pid=lambda: engine_pid or "self", registry=registry)
        if engine_pid:
            ProcessCollector(namespace="http", registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"spectre_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"spectre_{name}", meaning, labels, registry=registry)

        self._first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self._per_token = seconds("inter_token_latency", "For each later token. A pass's time is shared by its tokens.")
        self._latency = seconds("e2e_request_latency", "From a request's arrival to its end.")
        self._requests = counter("num_requests", "Finished requests, one for each choice.", "finish_reason")
        self._errors = counter("http_errors", "Answers with an error status.", "status")
        self._prompt = counter("prompt_tokens", "Prompt tokens.")
        self._cached = counter("cached_tokens", "Prompt tokens whose KV was reused.")
        self._generated = counter("generation_tokens", "Generated tokens.")
        self._lengths = Histogram(
            "spectre_spec_accept_length",
            "Tokens that a request gains in a pass after prefill.",
            buckets=(1, 2, 3, 4, 6, 8, 16, 32),
            registry=registry,
        )
        self.generated_tokens = self.decoded_tokens = self.passes = 0

    @property
    def accept_length(self) -> float | None:
        """The mean number of tokens that a request has gained in a pass after prefill."""
        return self.decoded_tokens / self.passes if self.passes else None

    def prompt(self, generation: Generation) -> None:
        """Counts a prompt that the engine has read."""
        self._prompt.inc(generation.prompt_tokens)
        self._cached.inc(generation.cached_tokens)

    def tokens(self, generation: Generation, count: int, seconds: float) -> None:
        """Counts new tokens, which came `seconds` after the generation's last ones or after its arrival."""
        self.generated_tokens += count
        self._generated.inc(count)
        if not generation.passes:
            self._first_token.observe(seconds)
            return
        self.decoded_tokens += count
        self.passes += 1
        self._lengths.observe(count)
        for _ in range(count):
            self._per_token.observe(seconds / count)

    def finished(self, reason: str, seconds: float) -> None:
        self._requests.labels(reason).inc()
        self._latency.observe(seconds)

    def refused(self, status: int) -> None:
        self._errors.labels(status).inc()


class _EngineCollector(Collector):
    def __init__(self, status: Callable[[], Status | None]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        if status := self._status():
            yield from _engine(status)
            yield from _sources(status)
            yield from _drafters(status)


def _engine(status: Status) -> Iterator[Metric]:
    rollback_ratio = status["rolled_back"] / status["wanted_drafts"] if status["wanted_drafts"] else None
    for name, meaning, value in (
        ("num_running_reqs", "Requests in the batch.", status["running"]),
        ("num_queue_reqs", "Requests that wait for room in the batch.", status["waiting"]),
        ("num_used_tokens", "KV tokens in use.", status["kv_tokens_used"]),
        ("max_total_num_tokens", "KV tokens in the pool.", status["kv_tokens"]),
        ("token_usage", "The share of the KV pool in use.", status["kv_tokens_used"] / status["kv_tokens"]),
        ("spec_rollback_ratio", "Rollbacks over wanted drafts, since the start.", rollback_ratio),
        ("spec_estimated_speed_up", "Over plain decoding, since the start.", status["estimated_speed_up"]),
        ("spec_threshold", "r*: the rollback ratio up to which parallel rounds pay.", status["threshold"]),
        ("spec_num_draft_tokens", "Positions verified for a request, in the latest round.", status["draft_tokens"]),
        ("spec_branches", "Side branches in a step of the drafter, in the latest round.", status["branches"]),
        ("lending_targets", "Targets that this engine drafts for.", status["lending"]["targets"]),
        ("lending_requests", "Targets' requests that this engine holds.", status["lending"]["requests"]),
    ):
        yield GaugeMetricFamily(f"spectre_{name}", meaning, value)
    for name, meaning, value in (
        ("num_retracted_requests", "Preemptions for lack of KV.", status["preemptions"]),
        ("spec_wanted_drafts", "Times that a request began a speculative round.", status["wanted_drafts"]),
        ("spec_rollbacks", "Times that it had no draft ready then.", status["rolled_back"]),
        ("spec_undrafted", "Times that no source gave it a draft.", status["undrafted"]),
        ("spec_looked_up", "Drafts that prompt lookup gave.", status["looked_up"]),
        ("draft_wait_seconds", "Time that rounds have waited for drafts.", status["waited_seconds"]),
        ("decode_seconds", "Time that rounds without a prefill have taken.", status["decode_seconds"]),
        ("plain_decode_seconds", "Estimated time of plain decoding for their tokens.", status["plain_decode_seconds"]),
        ("lending_steps", "Steps spent drafting for targets.", status["lending"]["steps"]),
        ("lending_refused", "Draft work refused for load.", status["lending"]["refused"]),
    ):
        yield CounterMetricFamily(f"spectre_{name}", meaning, value)

    rounds = CounterMetricFamily("spectre_rounds", "Decoding rounds.", labels=["mode"])
    latest = GaugeMetricFamily("spectre_mode", "1 for the mode of the latest round.", labels=["mode"])
    for mode in Mode:
        rounds.add_metric([mode.value], status["rounds"].get(mode, 0))
        latest.add_metric([mode.value], mode == status["mode"])
    yield from (rounds, latest)


def _sources(status: Status) -> Iterator[Metric]:
    for name, meaning in (
        ("drafted_tokens", "Draft tokens that the target verified."),
        ("accepted_tokens", "Draft tokens that the target accepted."),
    ):
        tokens = CounterMetricFamily(f"spectre_spec_{name}", meaning, labels=["source"])
        for source in (each.name.lower() for each in Source):
            tokens.add_metric([source], status[name].get(source, 0))
        yield tokens


def _drafters(status: Status) -> Iterator[Metric]:
    label = ["drafter"]
    connected = GaugeMetricFamily("spectre_drafter_connected", "1 while the link is up.", labels=label)
    requests = GaugeMetricFamily("spectre_drafter_requests", "Requests assigned to a drafter.", labels=label)
    breaker = GaugeMetricFamily("spectre_breaker_state", "1 for the circuit breaker's state.", labels=[*label, "state"])
    latency = SummaryMetricFamily("spectre_draft_latency_seconds", "From a draft request to its reply.", labels=label)
    late = CounterMetricFamily("spectre_drafts_late", "Drafts that missed their deadline.", labels=label)
    refused = CounterMetricFamily("spectre_drafts_refused", "Draft requests that a drafter refused.", labels=label)
    for drafter in status["drafters"]:
        address = [drafter["address"]]
        connected.add_metric(address, drafter["connected"])
        requests.add_metric(address, drafter["requests"])
        latency.add_metric(address, drafter["replies"], drafter["reply_seconds"])
        late.add_metric(address, drafter["late"])
        refused.add_metric(address, drafter["refused"])
        for state in State:
            breaker.add_metric([*address, state.value], state == drafter["breaker"])
    yield from (connected, requests, breaker, latency, late, refused)


class Totals(NamedTuple):
    """Counts since the server started. A line of statistics reports the change in each."""

    time: float
    tokens: int
    decoded_tokens: int
    passes: int
    drafting_steps: int
    rounds: collections.Counter[str]  # by mode
    decode_seconds: float = 0.0
    plain_decode_seconds: float = 0.0

    @classmethod
    def of(cls, metrics: Metrics, status: Status) -> "Totals":
        counts = (metrics.generated_tokens, metrics.decoded_tokens, metrics.passes, status["lending"]["steps"])
        seconds = (status["decode_seconds"], status["plain_decode_seconds"])
        return cls(time.monotonic(), *counts, collections.Counter(status["rounds"]), *seconds)


def describe(status: Status, before: Totals, now: Totals) -> str:
    gained = Totals._make(map(operator.sub, now, before))
    speed_up = status["estimated_speed_up"] and Gain(gained.decode_seconds, gained.plain_decode_seconds).speed_up
    fields = [
        f"running {status['running']}",
        f"queued {status['waiting']}",
        f"KV {status['kv_tokens_used'] / status['kv_tokens']:.0%}",
        f"{gained.tokens / gained.time:.1f} tokens/s",
        f"accepted length {gained.decoded_tokens / gained.passes:.2f}" if gained.passes else "accepted length -",
        *([f"estimated speed-up {speed_up:.2f}x"] if speed_up else []),
        f"mode {_modes(gained.rounds)}",
        *(f"drafter {drafter['address']} {_state(drafter)}" for drafter in status["drafters"]),
    ]
    if targets := status["lending"]["targets"]:
        fields.append(f"drafting for {targets} target(s) at {gained.drafting_steps / gained.time:.1f} steps/s")
    return ", ".join(fields)


def _modes(rounds: collections.Counter[str]) -> str:
    """Names each mode's share of the interval's rounds, since the latest round may be unlike the others."""
    if len(rounds) < 2:
        return next(iter(rounds), "-")
    return " + ".join(f"{mode} {count / rounds.total():.0%}" for mode, count in rounds.most_common())


def _state(drafter: Status) -> str:
    if not drafter["connected"]:
        return "down"
    return "up" if drafter["breaker"] == State.CLOSED else f"up, breaker {drafter['breaker']}"
