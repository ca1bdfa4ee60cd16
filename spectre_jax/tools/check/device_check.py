"""The script of `spectre check`: it measures the device, checks each kernel, and times a whole model."""

import dataclasses
import datetime
import functools
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kernels_pallas.tree_attention.api import Backend
from spectre_jax.compile.program_cache import ProgramCache, without_jax_cache
from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import first_line
from spectre_jax.layers.runtime_config import KERNEL_TYPES, RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.loading import build_local
from spectre_jax.models.drafters.standalone import DraftModel
from spectre_jax.parallel.mesh import make_mesh, mesh_of
from spectre_jax.platform.autotuning import autotune_jobs, check_kernel, describe, fastest
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.platform.devices import start_jax
from spectre_jax.platform.host import NVIDIA_DRIVER, read_system_file
from spectre_jax.platform.kernel_cases.attention import AttentionSizes
from spectre_jax.platform.kernel_cases.case import AutotuneJob, KernelCase, normal, seconds_per_call
from spectre_jax.runner.sizing import bytes_per_device
from spectre_jax.tools.bench.timeline import IDLE_GOAL
from spectre_jax.tools.check import rivals
from spectre_jax.tools.check.random_models import with_random_weights
from spectre_jax.tools.check.serving import serve_plainly, serve_with_local_drafter, serve_with_remote_drafter
from spectre_jax.tools.check.step_times import longest_context, step_seconds
from spectre_jax.tools.check.supervisor import Run
from spectre_jax.tools.check.timed_runner import Served
from spectre_jax.tools.check.workload import Load, Workload, workload_for
from spectre_jax.tools.preflight.hardware import Hardware
from spectre_jax.tools.preflight.roofline import roofline

_PACKAGES = re.compile(r"spectre.jax|jax.*|flax|libtpu|numpy|nvidia.(cublas|cudnn|nccl|cuda.nvcc).*")
_VARIABLES = re.compile(r"(XLA|JAX|NCCL|LIBTPU)_.*|CUDA_VISIBLE_DEVICES")
BANDWIDTH_GOAL = 0.86  # Ragged Paged Attention's published share of the bandwidth, in decode
ROOFLINE_GOAL = 0.85  # for a plain step, at batch 1
VERIFY_GOAL = 1.15  # for an 8-node verify against a plain step, at batch 1
_USUAL_TREE = (8,)  # nodes
_ACCEPTANCE = 0.75  # the share of tokens after which the random drafter is right


def check_device(run: Run, options: EngineOptions, workload: Workload | None = None) -> None:
    """Writes the report, with what matters most first in case the time runs out. A missed goal is no failure."""
    for line in _versions():
        run.say(line)
    with without_jax_cache():
        start_jax({})
        run.confirm_usable = lambda: jnp.ones(8).sum().block_until_ready()
        runtime = runtime_config_for(options, make_mesh(options.tp_size))
        check = _DeviceCheck(run, runtime, workload or workload_for(runtime.platform))
        check.check_hardware()
        chosen = check.check_dense_kernels(options)
        check.check_model(dataclasses.replace(runtime, **chosen))
        check.check_other_kernels()


class _DeviceCheck:
    """The report's sections. Each reports its times against the hardware's rates, once those have been measured."""

    def __init__(self, run: Run, runtime: RuntimeConfig, workload: Workload) -> None:
        self._run = run
        self._runtime = runtime
        self._workload = workload
        self._on_cpu = runtime.platform == "cpu"
        self._hardware: Hardware | None = None
        self._compiler = functools.partial(ProgramCache(jax.local_devices()[:1]).compile, None, options={})

    def check_hardware(self) -> None:
        device, say = jax.local_devices()[0], self._run.say
        memory = f", {limit / 1e9:.1f} GB each for JAX" if (limit := _memory_limit()) else ""
        version = " ".join(device.client.platform_version.split())
        say(f"{jax.local_device_count()} × {device.device_kind}{memory}, {version}, in {self._runtime.dtype}")
        if self._on_cpu:
            say("This is no TPU or GPU: the kernels are interpreted and not timed, and the goals don't apply.")
        self._hardware = self._run.part("measuring the device", self._measure_hardware)
        if self._hardware:
            bandwidth, flops = self._hardware.bytes_per_second, self._hardware.flops
            say(f"One device reads {bandwidth / 1e9:,.0f} GB/s, and multiplies at {flops / 1e12:.3g} TFLOP/s")

    def check_dense_kernels(self, options: EngineOptions) -> dict[str, Any]:
        """Returns the kernels that serving would choose, by their field of `RuntimeConfig`."""
        dense = self._workload.dense
        passed = {field: self._check_job(job) for field, job in _jobs(dense, self._runtime).items()}
        timed = {} if self._on_cpu else passed
        self._compare_decode(AttentionSizes.of(dense, options, self._runtime), timed.get("attention", []))
        return {field: kernels[0] for field, kernels in timed.items() if kernels}

    def check_other_kernels(self) -> None:
        """Checks the kernels for experts, FP8 weights, recurrent layers and an FP8 KV cache."""
        workload, runtime = self._workload, self._runtime
        checked = _jobs(workload.dense, runtime)
        variants = [
            (workload.sparse, "", False),
            (workload.quantized, " of FP8 weights", False),
            (workload.hybrid, "", False),
        ]
        if runtime.platform == "gpu":
            variants.append((workload.quantized, " with --fp8-activations", True))
        for config, variant, fp8_activations in variants:
            for field, job in _jobs(config, runtime, fp8_activations=fp8_activations).items():
                if field not in checked:
                    self._check_job(job, variant)
        for field, job in _jobs(workload.dense, dataclasses.replace(runtime, fp8_kv=True)).items():
            if field in ("attention", "rope"):
                self._check_job(_with_default_blocks(job), " with FP8 KV")

    def check_model(self, runtime: RuntimeConfig) -> None:
        """Times a random model's steps, and then the whole engine, on the kernels that `runtime` names."""
        run, steps, served = self._run, self._workload.steps, self._workload.served
        config = _cut_to_fit(self._workload.dense, runtime, steps)
        model = functools.cache(lambda: with_random_weights(Decoder(config, runtime)))
        run.say(f"\nA random {self._workload.name} with {config.num_layers} layers, on {runtime.mesh.size} device(s)")
        run.say("  " + ", ".join(f"{field} by {describe(getattr(runtime, field))}" for field in KERNEL_TYPES))

        run.say(f"\nSteps at a context of {steps.context}, each waited for. The goal at batch 1 is {VERIFY_GOAL}×.")
        run.part("steps", lambda: self._time_steps(model()))
        run.say(
            f"\nThe whole engine, {served.new_tokens} tokens from a context of {served.context}. "
            f"The goals are {ROOFLINE_GOAL:.0%} of the roofline at batch 1, and at most {IDLE_GOAL:.0%} idle."
        )
        run.say("  Idle is all the time beyond what the same programs take back to back, so gaps inside a step count.")
        run.part("serving", lambda: self._serve(model()))
        self._check_speculation(model, runtime)
        if runtime.mesh.size > 1 and runtime.platform == "gpu":
            run.say("\nThe same steps with --cuda-graph-collectives")
            captured = jax.tree.structure(Decoder(config, dataclasses.replace(runtime, graph_collectives=True)))
            run.part(
                "steps with --cuda-graph-collectives",
                lambda: self._time_steps(jax.tree.unflatten(captured, jax.tree.leaves(model()))),
            )
        elif jax.local_device_count() > runtime.mesh.size == 1:
            run.say(f"  With --tp {jax.local_device_count()} it would time the collectives too.")

    def _check_speculation(self, model: Callable[[], Decoder], runtime: RuntimeConfig) -> None:
        run, load, config = self._run, self._workload.speculated, self._workload.drafter

        def locally() -> None:
            abstract = build_local(config, model().config, runtime)
            assert isinstance(abstract, DraftModel)
            drafter = DraftModel(with_random_weights(abstract.model, _ACCEPTANCE))
            self._say_speculated(serve_with_local_drafter(model(), drafter, load))

        def remotely() -> None:
            abstract = Decoder(config, dataclasses.replace(runtime, mesh=mesh_of([jax.local_devices()[-1]])))
            self._say_speculated(serve_with_remote_drafter(model(), with_random_weights(abstract, _ACCEPTANCE), load))

        run.say(
            f"\nSpeculation, {load.new_tokens} tokens from a context of {load.context}, by a random drafter of "
            f"{config.num_layers} layers. The goal is at most {IDLE_GOAL:.0%} idle.\n"
            f"  The drafter is set to be right after {_ACCEPTANCE:.0%} of the tokens. The figures below are measured."
        )
        run.say("  A local drafter")
        run.part("speculation with a local drafter", locally)
        is_spare = jax.local_device_count() > runtime.mesh.size
        where = "on a spare device" if is_spare else "on one of the target's devices, where its work is not idle time"
        run.say(f"  A remote drafter in parallel mode: in this process, by gRPC, {where}")
        run.part("speculation with a remote drafter", remotely)

    def _say_speculated(self, batches: Iterable[Served]) -> None:
        for served in batches:
            step = f"{served.step_seconds * 1e3:.2f} ms, {served.tokens_per_pass:.2f} tokens a pass"
            self._run.say(f"  {_served_row(served, step)}")

    def _measure_hardware(self) -> Hardware:
        """Returns one device's rates. Its bandwidth is that of the faster of two ways to read a matrix once."""
        dtype, side = self._runtime.dtype, self._workload.probe_side
        seconds = functools.partial(seconds_per_call, compiler=self._compiler)
        matrix = normal((self._workload.probe_bytes // 4096 // dtype.itemsize, 4096), dtype)
        ways = (lambda vector, matrix: (matrix * vector).sum(axis=1), lambda vector, matrix: matrix @ vector)
        bandwidth = matrix.nbytes / min(seconds(way, normal((4096,), dtype), matrix) for way in ways)
        square = normal((side, side), dtype)
        flops = 2 * side**3 / seconds(jnp.matmul, square, square)
        return Hardware(self._runtime.platform, jax.local_devices()[0].device_kind, _memory_limit(), bandwidth, flops)

    def _check_job(self, job: AutotuneJob, variant: str = "") -> list[Any]:
        """Returns the candidates that agree with the reference, starting with the one that serving would choose."""
        run, interpreted, title = self._run, bool(job.candidates[0].interpret), f"{job.op}{variant}"
        cases = functools.cache(lambda: [self._cached(case) for case in job.sizes.cases(small=interpreted)])

        def check(kernel: Any) -> list[float]:
            times = check_kernel(kernel, cases())
            run.say(f"  {describe(kernel)} agrees")
            for case, seconds in () if interpreted else zip(cases(), times, strict=True):
                run.say(f"    {self._speed_row(case.name, case, seconds)}")
            return times

        run.say(f"\n{title[0].upper()}{title[1:]}, against the reference")
        passed = {}
        for kernel in job.candidates:
            if times := run.part(f"{title}, {describe(kernel)}", functools.partial(check, kernel)):
                passed[kernel] = times
        return sorted(passed, key=lambda kernel: kernel != fastest(passed))

    def _compare_decode(self, sizes: AttentionSizes, kernels: Sequence[Backend]) -> None:
        """Times decode attention on our kernels, and on JAX's own."""
        run, context, (sequences,) = self._run, self._workload.decode.context, self._workload.decode.batches
        case = functools.cache(lambda: self._cached(sizes.case("decode", [context - 1] * sequences, 1)))

        def show_ours(name: str, kernel: Backend) -> None:
            run.say(f"  {self._speed_row(name, case(), case().seconds(kernel))}")

        def show_rival(name: str, lay_out: Callable[..., Any], attend: Callable[..., Any]) -> None:
            try:
                run.say(f"  {self._speed_row(name, case(), _time_rival(lay_out, attend, case()))}")
            except Exception as error:  # Serving doesn't need it, so it is no failure.
                run.confirm_usable()
                run.say(f"  {name} did not run: {first_line(error)}")

        run.say(f"\nDecode attention, {sequences} × {context} tokens. The goal is {BANDWIDTH_GOAL:.0%}.")
        for kernel in (*kernels, self._runtime.attention):
            name = f"ours, {describe(kernel)}"
            run.part(f"decode attention, {name}", functools.partial(show_ours, name, kernel))
        for name, rival in rivals.jax_attentions(jax.default_backend()).items():
            run.part(name, functools.partial(show_rival, name, *rival))

    def _cached(self, case: KernelCase) -> KernelCase:
        """Returns the case with its programs kept in our cache, so that a second check need not compile them."""
        return dataclasses.replace(case, compiler=self._compiler)

    def _speed_row(self, name: str, case: KernelCase, seconds: float) -> str:
        rate = case.bytes_read / seconds
        share = f"{rate / self._hardware.bytes_per_second:6.0%} of the bandwidth" if self._hardware else ""
        return f"{name:<48}{seconds * 1e6:10.1f} µs{rate / 1e9:8.0f} GB/s{share}"

    def _time_steps(self, model: Decoder) -> None:
        load, larger = self._workload.steps, self._workload.tree_sizes
        for batches, sizes in [(load.batches, _USUAL_TREE), *([((1,), larger)] if larger else [])]:
            for batch, seconds in step_seconds(model, batches, load.context, sizes).items():
                timed, plain = functools.partial(self._against_roofline, model, batch, load.context), seconds.pop(1)
                self._run.say(f"  batch {batch:<3} plain {timed(1, plain)}")
                for nodes, verify in seconds.items():
                    ratio = f"{verify / plain:.2f}× the plain step"
                    self._run.say(f"    {nodes}-node verify {timed(nodes, verify)}, {ratio}")

    def _serve(self, model: Decoder) -> None:
        load = self._workload.served
        for served in serve_plainly(model, load):
            context = load.context + load.new_tokens // 2
            self._run.say(
                _served_row(served, self._against_roofline(model, served.batch, context, 1, served.step_seconds))
            )

    def _against_roofline(self, model: Decoder, batch: int, context: int, nodes: int, seconds: float) -> str:
        if self._hardware is None:
            return f"{seconds * 1e3:.2f} ms"
        tokens = batch * nodes
        least = roofline("", model, self._hardware, sequences=batch, nodes=tokens, sampled=tokens, context=context)
        share = least.milliseconds / 1e3 / seconds
        return f"{seconds * 1e3:.2f} ms, {share:.0%} of the {least.bound} roofline of {least.milliseconds:.2f} ms"


def _served_row(served: Served, step: str) -> str:
    rate = served.batch * served.tokens_per_pass / served.step_seconds
    blocked = f"dispatch BLOCKED in {', '.join(served.blocking)}" if served.blocking else "no dispatch blocked"
    return f"  batch {served.batch:<3}{rate:10,.1f} tokens/s, {step}, {served.idle_share:.1%} idle, {blocked}"


def _versions() -> Iterator[str]:
    """Yields the machine's versions and settings without starting JAX, which may fail."""
    yield f"{datetime.date.today()}, {platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} cores"
    installed = {f"{each.name} {each.version}" for each in importlib.metadata.distributions()}
    yield ", ".join(sorted(each for each in installed if _PACKAGES.fullmatch(each.split()[0])))
    yield from read_system_file(NVIDIA_DRIVER).splitlines()[:1]
    yield from (f"{name}={value}" for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name))


def _memory_limit() -> int:
    """Returns the bytes that JAX may use on one device, or 0 on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)


def _jobs(config: ModelConfig, runtime: RuntimeConfig, *, fp8_activations: bool = False) -> dict[str, AutotuneJob]:
    page_size = 32 if jax.default_backend() == "cpu" else None  # The TPU's kernel takes no smaller with FP8.
    options = EngineOptions(
        attention_backend="pallas", moe_runner_backend="pallas", page_size=page_size, fp8_activations=fp8_activations
    )
    return autotune_jobs(config, options, runtime)


def _with_default_blocks(job: AutotuneJob) -> AutotuneJob:
    """Keeps only the first candidate of each kernel, which has its default block sizes."""
    firsts: dict[Any, Any] = {}
    for kernel in job.candidates:
        form = dataclasses.replace(kernel, block_slots=None) if isinstance(kernel, Backend) else kernel
        firsts.setdefault(form, kernel)
    return dataclasses.replace(job, candidates=list(firsts.values()))


def _time_rival(lay_out: Callable[..., Any], attend: Callable[..., Any], case: KernelCase) -> float:
    queries, cache, batch = case.args
    op = jax.jit(lambda _, *args: attend(*args), static_argnums=0)
    theirs = dataclasses.replace(case, op=op, args=(queries, *jax.jit(lay_out)(cache, batch)))
    if (error := case.error_of(theirs.result(None))) > 2 * case.tolerance:  # JAX's kernels round more often.
        raise ValueError(f"it is {error:.2g} off the reference")
    return theirs.seconds(None)


def _cut_to_fit(config: ModelConfig, runtime: RuntimeConfig, load: Load) -> ModelConfig:
    """Halves the model's layers until its weights and the load's KV leave room for the steps."""
    memory, tokens = _memory_limit(), max(load.batches) * longest_context(load.batches, load.context, _USUAL_TREE)

    def needed(model: Decoder) -> float:
        return bytes_per_device(model) + tokens * model.kv_bytes_per_token / runtime.mesh.size

    while memory and config.num_layers > 1 and needed(Decoder(config, runtime)) > 0.8 * memory:
        config = dataclasses.replace(config, num_layers=config.num_layers // 2)
    return config
