"""The report's sections on a whole model."""

import dataclasses
import functools

import jax

from spectre_jax.config.model import ModelConfig
from spectre_jax.layers.runtime_config import KERNEL_TYPES, RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.platform.autotuning import describe
from spectre_jax.runner.sizing import bytes_per_device
from spectre_jax.tools.bench.timeline import IDLE_GOAL
from spectre_jax.tools.check.machine import memory_limit
from spectre_jax.tools.check.serving import serve_batches
from spectre_jax.tools.check.step_times import TREE, longest_context, random_decoder, step_seconds
from spectre_jax.tools.check.supervisor import Run
from spectre_jax.tools.check.workload import Load, Workload
from spectre_jax.tools.preflight.hardware import Hardware
from spectre_jax.tools.preflight.roofline import roofline

ROOFLINE_GOAL = 0.8  # a plain step, at batch 1
VERIFY_GOAL = 1.15  # an 8-node verify against a plain step, at batch 1


def check_model(run: Run, runtime: RuntimeConfig, workload: Workload, hardware: Hardware | None) -> None:
    config = _fitting(workload.dense, runtime, workload.steps)
    model = functools.cache(lambda: random_decoder(config, runtime))
    kernels = ", ".join(f"{field} by {describe(getattr(runtime, field))}" for field in KERNEL_TYPES)
    run.say(f"\nA random {workload.name} with {config.num_layers} layers, on {runtime.mesh.size} device(s)")
    run.say(f"  {kernels}")

    run.say(
        f"\nSteps at a context of {workload.steps.context}, each waited for. The goal at batch 1 is {VERIFY_GOAL}×."
    )
    run.part("steps", lambda: _time_steps(run, model(), workload.steps, hardware))
    run.say(
        f"\nThe whole engine, {workload.served.new_tokens} tokens from a context of {workload.served.context}. "
        f"The goals are {ROOFLINE_GOAL:.0%} of the roofline at batch 1, and at most {IDLE_GOAL:.0%} idle."
    )
    run.part("serving", lambda: _serve(run, model(), workload.served, hardware))
    if runtime.mesh.size > 1 and runtime.platform == "gpu":
        run.say("\nThe same steps with --cuda-graph-collectives")
        captured = jax.tree.structure(Decoder(config, dataclasses.replace(runtime, graph_collectives=True)))
        run.part(
            "steps with --cuda-graph-collectives",
            lambda: _time_steps(run, jax.tree.unflatten(captured, jax.tree.leaves(model())), workload.steps, hardware),
        )
    elif jax.local_device_count() > runtime.mesh.size == 1:
        run.say(f"  With --tp {jax.local_device_count()} it would time the collectives too.")


def _fitting(config: ModelConfig, runtime: RuntimeConfig, load: Load) -> ModelConfig:
    """With few enough layers that the weights and the steps' KV leave room for the steps."""
    memory, tokens = memory_limit(), max(load.batches) * longest_context(load.batches, load.context)

    def needed(model: Decoder) -> float:
        return bytes_per_device(model) + tokens * model.kv_bytes_per_token / runtime.mesh.size

    while memory and config.num_layers > 1 and needed(Decoder(config, runtime)) > 0.8 * memory:
        config = dataclasses.replace(config, num_layers=config.num_layers // 2)
    return config


def _time_steps(run: Run, model: Decoder, load: Load, hardware: Hardware | None) -> None:
    for batch, (plain, verify) in step_seconds(model, load.batches, load.context).items():
        timed = functools.partial(_against_roofline, model, hardware, batch, load.context)
        run.say(f"  batch {batch:<3} plain {timed(1, plain)}")
        run.say(f"    8-node verify {timed(1 + len(TREE), verify)}, {verify / plain:.2f}× the plain step")


def _serve(run: Run, model: Decoder, load: Load, hardware: Hardware | None) -> None:
    for batch, pace in serve_batches(model, load):
        step = _against_roofline(model, hardware, batch, load.context + load.new_tokens // 2, 1, pace.step_seconds)
        run.say(f"  batch {batch:<3}{batch / pace.step_seconds:10,.1f} tokens/s, {step}, {pace.idle_share:.1%} idle")


def _against_roofline(
    model: Decoder, hardware: Hardware | None, batch: int, context: int, nodes: int, seconds: float
) -> str:
    if hardware is None:
        return f"{seconds * 1e3:.2f} ms"
    least = roofline("", model, hardware, sequences=batch, nodes=batch * nodes, sampled=batch * nodes, context=context)
    share = least.milliseconds / 1e3 / seconds
    return f"{seconds * 1e3:.2f} ms, {share:.0%} of the {least.bound} roofline of {least.milliseconds:.2f} ms"
