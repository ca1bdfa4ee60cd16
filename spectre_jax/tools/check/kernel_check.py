"""The report's sections on kernels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from kernels_pallas.tree_attention.api import Backend
from spectre_jax.core.errors import first_line
from spectre_jax.platform.autotuning import check_kernel, describe, fastest
from spectre_jax.platform.kernel_cases.attention import AttentionSizes
from spectre_jax.platform.kernel_cases.case import AutotuneJob, KernelCase
from spectre_jax.tools.check import rivals
from spectre_jax.tools.check.supervisor import Run
from spectre_jax.tools.check.workload import Load

BANDWIDTH_GOAL = 0.86  # Ragged Paged Attention's published share, in decode


def check_job(run: Run, job: AutotuneJob, bandwidth: float | None, variant: str = "") -> list[Any]:
    """Returns the candidates that agree with the reference, the one that serving would choose first."""
    interpreted, title = bool(job.candidates[0].interpret), f"{job.op}{variant}"
    trials = functools.cache(lambda: job.sizes.trials(small=interpreted))

    def check(kernel: Any) -> list[float]:
        times = check_kernel(kernel, trials())
        run.say(f"  {describe(kernel)} agrees")
        for trial, seconds in () if interpreted else zip(trials(), times, strict=True):
            run.say(f"    {_row(trial.name, trial, seconds, bandwidth)}")
        return times

    run.say(f"\n{title[0].upper()}{title[1:]}, against the reference")
    results = {each: run.part(f"{title}, {describe(each)}", functools.partial(check, each)) for each in job.candidates}
    passed = {kernel: times for kernel, times in results.items() if times}
    return sorted(passed, key=lambda kernel: kernel != fastest(passed))


def compare_decode(
    run: Run, sizes: AttentionSizes, kernels: Sequence[Backend], load: Load, bandwidth: float | None
) -> None:
    (sequences,) = load.batches
    trial = functools.cache(lambda: sizes.trial("decode", [load.context - 1] * sequences, 1))

    def show(name: str, measure: Callable[[KernelCase], float]) -> None:
        run.say(f"  {_row(name, trial(), measure(trial()), bandwidth)}")

    def show_rival(name: str, measure: Callable[[KernelCase], float]) -> None:
        try:
            show(name, measure)
        except Exception as error:  # Serving doesn't need it, so it is no failure.
            run.confirm_usable()
            run.say(f"  {name} did not run: {first_line(error)}")

    run.say(f"\nDecode attention, {sequences} × {load.context} tokens. The goal is {BANDWIDTH_GOAL:.0%}.")
    for kernel in (*kernels, Backend("xla")):
        name, measure = f"ours, {describe(kernel)}", functools.partial(KernelCase.seconds, backend=kernel)
        run.part(f"decode attention, {name}", functools.partial(show, name, measure))
    for name, (lay_out, attend) in rivals.jax_attentions(jax.default_backend()).items():
        run.part(name, functools.partial(show_rival, name, functools.partial(_time_rival, lay_out, attend)))


def _row(name: str, trial: KernelCase, seconds: float, bandwidth: float | None) -> str:
    rate = trial.bytes_read / seconds
    share = f"{rate / bandwidth:6.0%} of the bandwidth" if bandwidth else ""
    return f"{name:<48}{seconds * 1e6:10.1f} µs{rate / 1e9:8.0f} GB/s{share}"


def _time_rival(lay_out: Callable[..., Any], attend: Callable[..., jax.Array], trial: KernelCase) -> float:
    queries, cache, batch = trial.args
    theirs = dataclasses.replace(
        trial,
        op=jax.jit(lambda _, *args: attend(*args), static_argnums=0),
        args=(queries, *jax.jit(lay_out)(cache, batch)),
    )
    if (error := trial.error_of(theirs.op(None, *theirs.args))) > 2 * trial.tolerance:  # They round more often.
        raise ValueError(f"it is {error:.2g} off the reference")
    return theirs.seconds(None)
