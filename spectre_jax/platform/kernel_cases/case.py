"""A kernel's case: random inputs on which a back end is checked against its reference, and timed."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.stages import Lowered, Wrapped

# A share of a token's largest output. bfloat16 rounds to 0.4%, once in the softmax's weights and once in the result.
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}
_TIMED_SECONDS = 0.02
_CALLS_PER_LAUNCH = 32
_UNROLLED = 4  # calls in each turn of the loop, which a GPU runs as one CUDA graph

Compiler = Callable[[Lowered], Callable[..., Any]]  # compiles a lowered program, or loads it from a cache


@dataclasses.dataclass(frozen=True)
class KernelCase:
    name: str
    op: Wrapped  # jitted; takes a static back end, then `args`, and returns any tree of arrays
    reference: Callable[..., Any]
    args: tuple[Any, ...]
    bytes_read: int  # the least KV or weights that the op must read
    in_place: bool = False  # whether the op's first result replaces its second argument, a cache
    unpack: Callable[[Any], Any] = lambda result: result  # converts to the reference's layout, untimed
    dtype: np.dtype | None = None  # sets the tolerance; by default the first argument's
    compiler: Compiler = Lowered.compile

    @functools.cached_property
    def _expected(self) -> Any:
        return self.compiler(jax.jit(self.reference).lower(*self.args))(*self.args)

    @property
    def tolerance(self) -> float:
        return TOLERANCE[np.dtype(self.args[0].dtype if self.dtype is None else self.dtype).name]

    def error_of(self, result: Any) -> float:
        """Returns the worst difference from the reference, as a share of that token's largest output.

        NaN counts as inf, and so does any difference between integers.
        """
        return max(map(float, jax.tree.leaves(jax.tree.map(_worst_error, self.unpack(result), self._expected))))

    def result(self, backend: Any) -> Any:
        return self.compiler(self.op.lower(backend, *self.args))(*self.args)

    def seconds(self, backend: Any) -> float:
        op = functools.partial(self.op, backend)
        return seconds_per_call(op, *self.args, in_place=self.in_place, compiler=self.compiler)


class Sizes(Protocol):
    def cases(self, *, small: bool) -> list[KernelCase]:
        """Returns an op's cases at these sizes. `small` makes them quick enough for an interpreter."""


@dataclasses.dataclass(frozen=True)
class AutotuneJob:
    """The kernels that could serve one op, the default first, and the sizes to check them at.

    The op's last resort is always XLA's code. That is among the `candidates` only where it could be the fastest.
    """

    op: str
    sizes: Sizes
    candidates: list[Any]


class Gpu(NamedTuple):
    capability: float
    cores: int  # SMs


def wants_kernel(choice: str, platform: str) -> bool:
    """Tells whether a back-end flag asks for a Pallas kernel on this platform."""
    return choice != "xla" and (choice, platform) != ("auto", "cpu")


@jax.jit
def _worst_error(actual: Array, expected: Array) -> Array:
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return jnp.where((actual == expected).all(), 0.0, jnp.inf)
    is_fp8 = expected.dtype == jnp.float8_e4m3fn
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    largest = jnp.abs(expected).max(axis=tuple(range(1, expected.ndim)), keepdims=True)
    errors = jnp.abs(actual - expected)
    if is_fp8:  # A value at the edge between two FP8 numbers may round to either.
        steps = jnp.finfo(jnp.float8_e4m3fn)
        errors -= jnp.maximum(jnp.abs(expected) * float(steps.eps), float(steps.smallest_subnormal))
    errors /= largest + 1e-6
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max()


def seconds_per_call(
    function: Callable[..., Any], *args: Any, in_place: bool = False, compiler: Compiler = Lowered.compile
) -> float:
    """Times a call by repeating it on the device, since one launch from Python takes longer than a small kernel.

    The loop's count is static: with a dynamic one, a GPU waits for the host in every turn. A CPU needs no loop.
    """
    calls = 1 if jax.default_backend() == "cpu" else _CALLS_PER_LAUNCH
    state = jax.tree.map(jnp.copy, list(args[: 1 + in_place]))
    rest = args[len(state) :]
    repeat = compiler(jax.jit(functools.partial(repeated, function, calls), donate_argnums=0).lower(state, *rest))

    def timed(launches: int) -> float:
        nonlocal state
        start = time.perf_counter()
        for _ in range(launches):
            state = repeat(state, *rest)
        jax.block_until_ready(state)
        return (time.perf_counter() - start) / launches

    timed(1)  # The first launch includes set-up.
    launches = 1 + int(_TIMED_SECONDS / timed(1))
    return min(timed(launches) for _ in range(3)) / calls


def repeated(function: Callable[..., Any], calls: int, state: list[Array], *rest: Any) -> list[Array]:
    """Calls `function` in a loop. `state` holds its first argument, and its second if it updates that in place."""

    def once(_: Array, state: list[Array]) -> list[Array]:
        # Each input depends on the last results, so that the compiler can't skip a call or shrink one.
        results = jax.tree.leaves(lax.optimization_barrier(function(*state, *rest)))
        trace = sum(jnp.nan_to_num(result[(0,) * result.ndim].astype(jnp.float32)) for result in results)
        first = jax.tree.map(
            lambda leaf: leaf.at[(0,) * leaf.ndim].add(jnp.astype(trace * 1e-30, leaf.dtype)), state[0]
        )
        # Otherwise XLA may read this turn's cache in a later turn, and so must copy it.
        return lax.optimization_barrier([first, *results[: len(state) - 1]])

    return lax.fori_loop(0, calls, once, state, unroll=min(calls, _UNROLLED))


@functools.partial(jax.jit, static_argnums=(0, 1))
def normal(shape: tuple[int, ...], dtype: np.dtype, scale: float = 1.0, seed: int = 0) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype) * scale
