"""How long the device waits for the host between two rounds, and what a round trip to the drafter adds.

python -m benchmarks.host_time

The models are tiny, and each has a core. A gap runs from one pass's tokens reaching the host to the next pass being
handed to JAX, less the time blocked on the link. A sleep stretches each pass, as if a device were running it.
"""

import contextlib
import functools
import statistics
import tempfile
import time
from pathlib import Path

from spectre_jax import SamplingParams
from spectre_jax.bench.contenders import Contenders
from spectre_jax.core.messages import DraftJob, DraftOrder
from spectre_jax.core.options import EngineOptions
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.frontend.generation import stream
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.proposer import RoundStats
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import prompt

PASS_SECONDS = {1: 0.03, 128: 0.4}  # long enough for a drafter on one CPU core to keep up


class Stopwatch:
    def __init__(self, engine):
        self.gaps, self.batch, self._ended, self._blocked = [], 1, None, 0.0
        worker = engine.runner.worker
        call, result = worker.call, worker.result

        def now():
            return time.perf_counter() - self._blocked

        def timed_call(what):
            if what.program == "forward" and self._ended and len(engine.scheduler.running) == self.batch:
                self.gaps.append(now() - self._ended)
            call(what)

        def timed_result():
            time.sleep(PASS_SECONDS[self.batch])
            tokens = result()
            self._ended = now()
            return tokens

        worker.call, worker.result = timed_call, timed_result

    def discount(self, link):
        receive = functools.partial(type(link).receive, link)

        def timed_receive(timeout):
            start = time.perf_counter()
            received = receive(timeout)
            self._blocked += time.perf_counter() - start if timeout else 0
            return received

        link.receive = timed_receive

    def restart(self, batch):
        self.gaps, self.batch, self._ended = [], batch, None


def spread(seconds):
    deciles = statistics.quantiles(seconds, n=10)
    return f"median {1e3 * deciles[4]:.2f} ms, 90% under {1e3 * deciles[8]:.2f}"


def idle_trips(link):
    """Orders for no step, through the drafter's engine: what the link adds to a round that waits."""
    job, trips = DraftJob(2**40, 0, [1], 0, SamplingMetadata(SamplingParams(), 0)), []
    for number in range(2**40, 2**40 + 300):
        time.sleep(0.005)
        start = time.perf_counter()
        link.send(DraftOrder(number, [job], []))
        assert link.receive(10)
        trips.append(time.perf_counter() - start)
    return trips


def main():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = EngineOptions(
            draft_model=write_checkpoint(folder / "small", noise=0.04),
            mode=Mode.PARALLEL,
            **dict(max_running_requests=128, chunked_prefill_size=512),
            **dict(speculative_num_draft_tokens=4, speculative_eagle_topk=4, speculative_branches=3),
        )
        contenders = Contenders(write_checkpoint(folder / "large"), options, stack, pin=True)
        target, engine = contenders.target, contenders.target.loop.engine
        watch = Stopwatch(engine)
        for batch, tokens in ((1, 200), (128, 50)):
            params = SamplingParams(temperature=0, max_new_tokens=tokens, ignore_eos=True)
            for name, label in (("plain", "plain"), ("parallel", "chains"), ("default", "trees")):
                contenders.use(name, RoundStats())
                watch.restart(batch)
                trips = []
                if engine.speculator:
                    engine.speculator.sessions[0].round_trips.record = trips.append
                    watch.discount(link := engine.speculator.sessions[0]._link)
                for _ in stream(target, [(prompt(4, seed), params) for seed in range(batch)]):
                    pass
                trip = f" | round trip: {spread(trips)}" if trips else ""
                print(f"batch {batch}, {label}: gap: {spread(watch.gaps)}{trip}", flush=True)
        print(f"round trip with both sides idle: {spread(idle_trips(link))}")


if __name__ == "__main__":
    main()
