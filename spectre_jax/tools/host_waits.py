"""Finds where XLA's GPU runtime would make the host wait for the device, with no GPU and no compiler.

The host reads the predicate of a conditional that is outside a CUDA graph, and of each test of a loop whose trip count
is unknown. A branch that holds a loop or a collective is never in a graph. Only what a program's jaxpr shows is found,
and not a loop or a collective that the compiler adds: `spectre preflight` sees those.
"""

import dataclasses
from collections.abc import Iterator

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.head_config import HeadConfig
from spectre_jax.models.drafters.loading import DraftConfig, build_local
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.platform.defaults import page_size_for, runtime_config_for
from spectre_jax.runner.programs import passes
from spectre_jax.runner.programs.program import Lowering, Program
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.tools.preflight.rehearsal import with_layers

LOOP, CONDITIONAL = "loop", "conditional"
# Several have variants, whose names start alike.
_COLLECTIVES = ("psum", "pmax", "pmin", "ppermute", "all_gather", "all_to_all", "ragged_all_to_all", "reduce_scatter")


def host_waits(lowering: Lowering) -> list[str]:
    """Returns `LOOP` or `CONDITIONAL` for each place in a program where the host would wait, however often it runs."""
    return waits_in(lowering.trace().jaxpr.jaxpr, lowering.context.runtime.mesh.size)


def waits_in(jaxpr: Jaxpr, devices: int) -> list[str]:
    """Returns the waits of any jaxpr, if it ran on so many devices."""
    waits = []
    for equation in _equations(jaxpr):
        if equation.primitive.name == "while":
            waits.append(LOOP)
        elif equation.primitive.name == "cond" and not equation.params.get("branches_platforms"):
            held = (each for branch in _bodies(equation) for each in _equations(branch))
            if any(_is_loop(each) or (devices > 1 and _is_collective(each)) for each in held):
                waits.append(CONDITIONAL)
    return waits


def programs_on_gpus(
    model: ModelConfig, sizes: SchedulerConfig, cards: int, draft: DraftConfig | None = None
) -> dict[str, Lowering]:
    """Returns each program's smallest bucket, by name, as an engine would have it on so many GPUs.

    The models are cut to one layer of each kind, which is quicker to trace, unless a head reads the others.
    """
    options = EngineOptions()
    runtime = runtime_config_for(options, abstract_mesh(cards), "gpu")  # XLA's static forms wait no more than kernels.
    if not isinstance(draft, HeadConfig):
        model, draft = with_layers(model, 1), draft and with_layers(draft, 1)
    drafter = build_local(draft, model, runtime) if draft else None
    sizes = dataclasses.replace(sizes, page_size=page_size_for(options, "gpu"), local=sizes.local if draft else None)
    lowerings = ProgramSet(Decoder(model, runtime), sizes, drafter).lowerings
    return {key[0]: lowerings[key] for key in sorted(lowerings, key=lambda key: -key[1])}


def ends_a_pass(program: Program) -> bool:
    """Tells whether a program is the whole of a pass, or the last of one that goes in runs of layers."""
    return passes.HIDDEN in program.writes and passes.TARGET in program.reads


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations that XLA would get for a GPU, at every depth."""
    for equation in jaxpr.eqns:
        yield equation
        for body in _bodies(equation):
            yield from _equations(body)


def _bodies(equation: JaxprEqn) -> list[Jaxpr]:
    # To XLA a kernel is one launch, whatever it holds. Mosaic GPU's kernels are maps over a mesh of cores.
    if equation.primitive.name in ("pallas_call", "core_map", "mpmd_map"):
        return []
    if platforms := equation.params.get("branches_platforms"):  # The default comes last, and names none.
        branches = zip(equation.params["branches"], platforms, strict=True)
        return [next(branch.jaxpr for branch, names in branches if names is None or "cuda" in names)]
    return list(jaxprs_in_params(equation.params))


def _is_loop(equation: JaxprEqn) -> bool:
    if equation.primitive.name == "scan":  # An `unroll` of 0 means all of it.
        return 0 < equation.params["unroll"] <= equation.params["length"] // 2
    return equation.primitive.name == "while"


def _is_collective(equation: JaxprEqn) -> bool:
    axes = equation.params.get("axes", equation.params.get("axis_name"))
    return equation.primitive.name.startswith(_COLLECTIVES) and bool(axes)
