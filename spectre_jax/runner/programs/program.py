"""A device program, declared once. Lowering, dispatch, warm-up, memory sizing and preflight all derive from that.

Programs hand arrays to each other through *registers*: named places on the devices, which each host's worker holds.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from spectre_jax.compile.options import compiler_options
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Call
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import LocalDrafter
from spectre_jax.parallel.mesh import lowering_for, sharding

_NO_BUFFER = np.zeros(0, np.int32)
_ANY_POOL_TOKENS = (
    1 << 22
)  # more than most pools hold, and few enough that a KV slot times a count of heads is an int32


class Context:
    """What an engine's programs are made for. The models' weights may be abstract, so no program reads them here."""

    def __init__(self, model: Decoder, config: SchedulerConfig, drafter: LocalDrafter | None = None) -> None:
        self.model = model
        self.drafter = drafter
        self.runtime = model.runtime
        self.feature_layers = () if drafter is None else drafter.feature_layers
        self.pool = config
        # Programs see a pool that ends past the real one. So one that doesn't touch the KV serves a pool of any size.
        self.config = dataclasses.replace(config, num_pages=max(config.num_pages, _ANY_POOL_TOKENS // config.page_size))

    def array(self, shape: tuple[int, ...], dtype: Any = jnp.int32, axes: Sequence[str | None] = ()) -> Any:
        """Returns an abstract array. Without logical `axes`, every device has all of it."""
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(self.runtime.mesh, *axes))

    def hidden(self, rows: int, copies: int = 1) -> Any:
        return self.array((rows, copies * self.model.config.hidden_size), self.runtime.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Register:
    """It holds a tree of arrays. Unless it is `persistent` or has `weights`, it is empty until a program writes it."""

    spec: Callable[[Context, int], Any]  # gives the abstract arrays that a program of this bucket finds in it
    persistent: bool = False  # whether it outlives a step. It then has one shape in all buckets.
    fill: Any = 0  # what a persistent one's arrays start as: one number, or a tree of them
    # If so, `spec` gives a module. The register holds its leaves, since flattening it on each call takes milliseconds.
    weights: bool = False


Operand = Register | list[Register | None]  # A list is one argument or result. None drops that part of a result.


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Its `function` takes the context, the bucket, what it `reads`, and the host's buffer if it has an `idle` one.

    It returns what it `writes`. A program with no function is an upload: its buffer goes straight into its register.
    """

    name: str
    function: Callable[..., Any] | None
    buckets: Callable[[SchedulerConfig], Sequence[int]]  # none, on an engine that has no use for it
    reads: tuple[Operand, ...] = ()
    writes: tuple[Operand, ...] = ()
    donates: tuple[Operand, ...] = ()  # those of `reads` that it overwrites in place
    clears: tuple[Operand, ...] = ()  # set back to how they started, as it is queued
    idle: Callable[[SchedulerConfig, int], np.ndarray] | None = None  # a buffer with which it works for no request
    result: Register | None = None  # the one of `writes` that the host may read, or wait for
    sizes_pool: bool = False  # whether its temporaries may be a step's largest, so that the KV pool must leave room
    cpu_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # for the compiler
    executable: str | None = None  # the earlier program whose compiled code it runs, on other registers
    repeats: bool = False  # whether it only reruns that code, so that warm-up may skip it

    def call(self, bucket: int, buffer: np.ndarray = _NO_BUFFER) -> Call:
        return Call(self.name, bucket, buffer)

    def idle_call(self, config: SchedulerConfig, bucket: int) -> Call:
        """Returns a call that stores no KV, and changes no request's state."""
        return self.call(bucket, self.idle(config, bucket)) if self.idle else self.call(bucket)


def program(**fields: Any) -> Callable[[Callable[..., Any]], Program]:
    """Declares a function as a `Program`, which by default takes its name."""
    return lambda function: Program(**{"name": function.__name__, "function": function, **fields})


def fuse(name: str, parts: Sequence[Program], **fields: Any) -> Program:
    """Declares one program that does the work of several, in a bucket that they share. At most one takes a buffer."""

    def key(operand: Operand) -> Any:
        return tuple(operand) if isinstance(operand, list) else operand

    reads: dict[Any, Operand] = {}
    writes: dict[Any, Operand] = {}
    for part in parts:
        reads |= {key(each): each for each in part.reads if key(each) not in writes}
        writes |= {key(each): each for each in part.writes}

    def function(context: Context, bucket: int, *args: Any) -> tuple[Any, ...]:
        held, buffer = dict(zip(reads, args, strict=False)), args[len(reads) :]
        for part in parts:
            assert part.function
            results = part.function(
                context, bucket, *(held[key(each)] for each in part.reads), *buffer * bool(part.idle)
            )
            for operand, value in zip(part.writes, results if len(part.writes) > 1 else [results], strict=True):
                # The barrier keeps XLA from computing a part's result again inside each kernel that reads it.
                held[key(operand)] = value if operand in part.donates else lax.optimization_barrier(value)
        return tuple(held[each] for each in writes)

    for field in ("donates", "clears"):
        fields[field] = tuple(each for part in parts for each in getattr(part, field))
    idle = next((part.idle for part in parts if part.idle), None)
    return Program(name, function, reads=(*reads.values(),), writes=(*writes.values(),), idle=idle, **fields)


def registers_of(operands: Sequence[Operand]) -> list[Register]:
    return [each for operand in operands for each in (operand if isinstance(operand, list) else [operand]) if each]


class Lowering(NamedTuple):
    """One bucket of a program, for the compiler. Nothing is traced until it is called."""

    context: Context
    program: Program
    bucket: int

    @property
    def options(self) -> dict[str, Any]:
        return compiler_options(self.context.runtime, self.program.cpu_options)

    @property
    def description(self) -> object:
        """With the source and the models' configs, its `repr` settles the lowered program.

        The shapes of the state hold the pool's size, for a program that uses the pool.
        """
        state = [self._spec(each) for each in registers_of(self.program.reads) if each.persistent]
        return self.program.name, self.bucket, [leaf.shape for leaf in jax.tree.leaves(state)], self.options

    def trace(self) -> Any:
        context, program = self.context, self.program
        specs = [self._spec(operand) for operand in program.reads]
        if program.idle:
            specs.append(context.array(program.idle(context.config, self.bucket).shape))
        weights = [index for index, each in enumerate(program.reads) if isinstance(each, Register) and each.weights]
        modules: dict[int, Any] = {index: jax.tree.structure(specs[index]) for index in weights}

        def run(*args: Any) -> tuple[Any, ...]:
            assert program.function
            given = [modules[index].unflatten(arg) if index in modules else arg for index, arg in enumerate(args)]
            results = program.function(context, self.bucket, *given)
            return results if len(program.writes) > 1 else (results,)

        run.__name__ = program.name
        jitted = jax.jit(
            run,
            out_shardings=tuple(map(self._sharding, program.writes)),
            donate_argnums=[program.reads.index(each) for each in program.donates],
            compiler_options=self.options,
        )
        return jitted.trace(*(jax.tree.leaves(spec) if index in modules else spec for index, spec in enumerate(specs)))

    def __call__(self) -> Any:
        with lowering_for(self.context.runtime.mesh):
            return self.trace().lower()

    def _spec(self, operand: Operand | None) -> Any:
        if isinstance(operand, list):
            return list(map(self._spec, operand))
        return operand and operand.spec(self.context, self.bucket)

    def _sharding(self, operand: Operand) -> Any:
        """A result that isn't split is on every device, whatever its structure."""
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self._spec(operand))
        is_split = any(any(each.spec) for each in jax.tree.leaves(shardings))
        return shardings if is_split else sharding(self.context.runtime.mesh)
