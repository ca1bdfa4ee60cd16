"""A sweep of modes and batch sizes, as `spectre bench --sweep` would run it."""

import contextlib
from collections.abc import Iterator, Sequence

from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.tools.bench.contenders import overrides_for
from spectre_jax.tools.bench.method import WARMUP_TOKENS, Method
from spectre_jax.tools.bench.results import Run, figures
from spectre_jax.tools.simulate.pod import Layout, Pod
from spectre_jax.tools.simulate.trace import Trace


def predict(
    layout: Layout,
    trace: Trace,
    method: Method,
    modes: Sequence[str],
    batches: list[int],
    overrides: Overrides,
    remote: Trace | None = None,
) -> Iterator[Run]:
    """Yields a run for each batch size and mode. `remote` is the remote drafter's trace, if it has its own."""
    for batch, turns in method.turns(batches).items():
        for mode in modes:
            chosen = None if mode == "plain" else overrides_for(mode, overrides, layout.target.scheduler_config)
            used = layout.for_mode(mode)
            pod = Pod(used, trace, chosen, method.max_new_tokens, remote)
            with contextlib.closing(pod.world):
                yield _run(pod, used, method, turns, Run(mode=mode, batch=batch))


def _run(pod: Pod, layout: Layout, method: Method, turns: list[range], run: Run) -> Run:
    sizes = layout.target.scheduler_config
    devices = layout.targets * layout.target.devices if run.mode == "plain" else layout.devices
    pod.load(method.warmup, run.batch, min(WARMUP_TOKENS, method.max_new_tokens))
    for numbers in turns:
        start, busy, preemptions = pod.world.now, pod.drafter_busy_seconds, pod.preemptions
        pod.background.clear()
        found = figures(pod.load(numbers, run.batch), pod.background)
        found["throughput_per_device"] = found["throughput"] / devices
        found["kv_tokens"] = sizes.num_pages * sizes.page_size
        found["preemptions"] = pod.preemptions - preemptions
        found["throughput"] /= layout.targets  # It is reported for each target.
        if layout.drafter:
            found["drafter_busy"] = (pod.drafter_busy_seconds - busy) / (pod.world.now - start)
        run.add(found, pod.history(start))
    return run
