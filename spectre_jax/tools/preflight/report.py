"""What a rehearsal shows, as data and as text."""

import collections
import dataclasses
from typing import Any, Self

from spectre_jax.platform.autotuning import describe
from spectre_jax.runner.sizing import bytes_per_device, recurrent_bytes, request_state_bytes
from spectre_jax.tools.preflight.hlo import instructions
from spectre_jax.tools.preflight.launches import Launches, StepPrograms
from spectre_jax.tools.preflight.rehearsal import Rehearsal, usable_bytes
from spectre_jax.tools.preflight.roofline import LAUNCH_SECONDS, Roofline, roofline
from spectre_jax.tools.preflight.waits import HostWork

_ROOFLINE_CONTEXT = 1024
_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")


@dataclasses.dataclass(frozen=True)
class DrafterReport:
    """A drafter on the target's devices. Bytes are for each device."""

    algorithm: str
    copies_mlps: bool  # whether each device has its MLPs whole
    weight_bytes: int
    kv_bytes: int  # for as many tokens as the target's pool
    feature_bytes: int  # the target's hidden states that a head reads, in the largest step
    temporary_bytes: dict[str, int]  # of its largest programs
    step_bytes: int  # that it adds to the target's largest step

    @classmethod
    def of(cls, rehearsal: Rehearsal) -> Self | None:
        local, config, target = rehearsal.drafter, rehearsal.scheduler_config, rehearsal.model
        if local is None:
            return None
        temporaries, taps = _temporary_bytes(rehearsal.local_programs), len(local.feature_layers)
        features = config.step_nodes * taps * target.config.hidden_size * target.runtime.dtype.itemsize
        # Programs run in turn, so only the largest temporaries count. Features live until the next step has its own.
        excess = max(temporaries.values()) - max(_temporary_bytes(rehearsal.programs).values())
        return cls(
            algorithm=local.algorithm,
            copies_mlps=local.runtime.copies_mlps,
            weight_bytes=bytes_per_device(local),
            kv_bytes=bytes_per_device(local.state_specs(config)) - recurrent_bytes(config, local),
            feature_bytes=features,
            temporary_bytes=temporaries,
            step_bytes=2 * features
            + request_state_bytes(target, config, local)
            - request_state_bytes(target, config)
            + max(0, excess),
        )

    @property
    def memory(self) -> dict[str, int]:
        return {
            f"drafter's weights ({self.algorithm})": self.weight_bytes,
            "drafter's KV pool": self.kv_bytes,
            "drafter's addition to a step": self.step_bytes,
        }


@dataclasses.dataclass(frozen=True)
class RecurrentReport:
    """The recurrent states of a hybrid, and of a local drafter that is one. Bytes are for each device."""

    requests: int  # that can run at once
    request_bytes: int  # for each, with the log of its draft
    snapshots: int
    snapshot_bytes: int

    @classmethod
    def of(cls, rehearsal: Rehearsal) -> Self | None:
        config, models = rehearsal.scheduler_config, (rehearsal.model, rehearsal.drafter)
        if not config.is_hybrid:
            return None
        request = recurrent_bytes(dataclasses.replace(config, max_running=1, snapshots=0), *models)
        snapshot = recurrent_bytes(dataclasses.replace(config, max_running=0, snapshots=1), *models)
        return cls(config.max_running, request, config.snapshots, snapshot)

    @property
    def memory(self) -> dict[str, int]:
        return {
            f"{self.requests} running states of {self.request_bytes / 1e6:.0f} MB": self.requests * self.request_bytes,
            f"{self.snapshots} snapshots of {self.snapshot_bytes / 1e6:.0f} MB": self.snapshots * self.snapshot_bytes,
        }


@dataclasses.dataclass(frozen=True)
class Report:
    """Bytes are for each device, and leave out the `drafter`."""

    devices: int
    dtype: str
    weight_dtype: str  # of the blocks' matrices
    kernels: dict[str, str]
    weight_bytes: int
    kv_bytes: int
    step_bytes: int  # that the largest step needs while it runs, with the requests' state
    usable_bytes: int
    kv_tokens: int
    context_length: int
    collectives_per_layer: dict[str, dict[str, float]]  # in the prefill and the verify pass
    roofline_context: int
    rooflines: list[Roofline]
    drafter: DrafterReport | None
    recurrent: RecurrentReport | None
    ep_size: int | None  # for a mixture of experts
    launches: Launches | None  # on a GPU
    step_programs: StepPrograms | None  # on a GPU

    @classmethod
    def of(
        cls, rehearsal: Rehearsal, launches: Launches | None = None, step_programs: StepPrograms | None = None
    ) -> Self:
        model, config, programs = rehearsal.model, rehearsal.scheduler_config, rehearsal.programs
        runtime, layers = model.runtime, model.config.num_layers
        kernels = {"attention": describe(runtime.attention)}
        if model.config.mixture or model.config.quantization:
            kernels["grouped matmul"] = describe(runtime.matmul)
        if model.config.mixture:
            kernels["routing"] = describe(runtime.routing)
        if model.config.delta_net:
            kernels["gated delta rule"] = describe(runtime.delta)
        launched = launches.in_pass(model.config) if launches else 0
        # The logits stay alive beside whatever a step needs for itself.
        logits = programs["logits"].memory_analysis().output_size_in_bytes
        tokens, context = config.num_pages * config.page_size, min(_ROOFLINE_CONTEXT, config.context_length)
        batch, gamma = min(config.max_running, tokens // context), config.draft_tokens
        steps = {  # sequences, nodes, and sampled nodes
            "decode, 1 request": (1, 1, 1),
            f"verify of {gamma} nodes, 1 request": (1, gamma, gamma),
            f"verify of {gamma} nodes, {batch} requests": (batch, batch * gamma, batch * gamma),
            f"prefill of {config.prefill_chunk} tokens": (1, config.prefill_chunk, 1),
        }
        return cls(
            devices=runtime.mesh.size,
            dtype=runtime.dtype.name,
            weight_dtype=model.config.quantization.dtype if model.config.quantization else runtime.dtype.name,
            kernels=kernels,
            weight_bytes=bytes_per_device(model),
            kv_bytes=bytes_per_device(model.state_specs(config)) - recurrent_bytes(config, model),
            step_bytes=logits + request_state_bytes(model, config) + max(_temporary_bytes(programs).values()),
            usable_bytes=int(usable_bytes(rehearsal.hardware)),
            kv_tokens=tokens,
            context_length=config.context_length,
            collectives_per_layer={
                step: _collectives_per_layer(programs[step].as_text(), layers) for step in ("prefill", "verify")
            },
            roofline_context=context,
            rooflines=[
                roofline(name, model, rehearsal.hardware, launched, sequences=s, nodes=n, sampled=r, context=context)
                for name, (s, n, r) in steps.items()
            ],
            drafter=DrafterReport.of(rehearsal),
            recurrent=RecurrentReport.of(rehearsal),
            ep_size=runtime.mesh.size // model.sharded.expert_cuts if model.config.mixture else None,
            launches=launches,
            step_programs=step_programs,
        )

    @property
    def memory(self) -> dict[str, int]:
        return {
            f"weights ({self.weight_dtype})": self.weight_bytes,
            "KV pool": self.kv_bytes,
            **(self.recurrent.memory if self.recurrent else {}),
            "largest step": self.step_bytes,
            **(self.drafter.memory if self.drafter else {}),
        }

    @property
    def spare_bytes(self) -> int:
        return self.usable_bytes - sum(self.memory.values())

    def text(self) -> str:
        memory = self.memory | {"spare": self.spare_bytes}
        collectives = {
            step: ", ".join(f"{count:g} {name}" for name, count in counts.items()) or "none"
            for step, counts in self.collectives_per_layer.items()
        }
        sections = {
            "Memory per device": {name: f"{size / 1e9:6.2f} GB" for name, size in memory.items()},
            "KV capacity": {"all requests": f"{self.kv_tokens:,} tokens", "one": f"{self.context_length:,} tokens"},
            "Kernels": self.kernels,
            "Collectives per layer": collectives,
        }
        if self.ep_size:
            sections["Experts"] = {
                "groups of devices (--ep-size)": str(self.ep_size),
                "parts of an expert's width": str(self.devices // self.ep_size),
            }
        if self.drafter and self.devices > 1:
            sections["Drafter"] = {"MLPs": "copied to each device" if self.drafter.copies_mlps else "split by width"}
        if self.launches:
            attention, recurrent = self.launches.per_layer, self.launches.per_recurrent_layer
            counts = {"an attention layer": attention, "a recurrent layer": recurrent} if recurrent else {}
            counts = (counts or {"a layer": attention}) | {"the rest of the pass": self.launches.outside_layers}
            title = f"Device operations, in a step of {self.launches.rows} rows"
            sections[title] = {name: f"{count:g}" for name, count in counts.items()}
        if programs := self.step_programs:
            title = f"The host's work in each program's smallest bucket, with models cut to {programs.layers} layers"
            sections[title] = {
                f"{name} ({programs.buckets[name]})": _host_work(work) for name, work in programs.host_work.items()
            }
        sections[f"Roofline at a context of {self.roofline_context} (computed, for the busiest device)"] = {
            line.step: _step_time(line) for line in self.rooflines
        }
        return "\n".join(
            "\n".join([title, *(f"  {name:<34}{value}" for name, value in rows.items())])
            for title, rows in sections.items()
        )


def _host_work(work: HostWork) -> str:
    text = f"waits {work.waits:2}, graphs {work.graphs:2}, launches outside graphs {work.launches:3}"
    if work.waits:
        text += f"; it waits at {work.conditionals} conditional(s) and {work.loops} loop(s)"
    return text


def _step_time(line: Roofline) -> str:
    text = f"{line.milliseconds:6.2f} ms, {line.bound}-bound"
    if line.launch_milliseconds:
        text += f", with {line.launch_milliseconds:.2f} ms of launches at an assumed {1e6 * LAUNCH_SECONDS:g} us each"
    if line.collective_milliseconds:
        text += f", plus an assumed {line.collective_milliseconds:.2f} ms of all-reduces"
    return text


def _temporary_bytes(programs: dict[str, Any]) -> dict[str, int]:
    return {name: program.memory_analysis().temp_size_in_bytes for name, program in programs.items()}


def _collectives_per_layer(program: str, layers: int) -> dict[str, float]:
    counts = collections.Counter(each.op.removesuffix("-start") for each in instructions(program))
    counts["all-reduce"] -= 1  # The embedding's, which is no layer's.
    return {name: round(count / layers, 2) for name in _COLLECTIVES if (count := counts[name]) > 0}
