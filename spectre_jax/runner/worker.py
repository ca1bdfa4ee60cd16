"""The device's end of a step. Every host has a worker, and all make the same calls in the same order."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.cpu.zeros import lazy_zeros
from spectre_jax.core.batch import Call
from spectre_jax.models.drafters.cheap import refresh
from spectre_jax.runner.programs.program import Program, Register, registers_of
from spectre_jax.runner.programs.program_set import Key, ProgramSet
from spectre_jax.weights.staging import StagedWeights

SWAP_WEIGHTS = Call("swap_weights", 0, np.zeros(0, np.int32))  # installs the staged weights, and runs no program
_MOST_SENT_ELEMENTS = 1 << 20


class ModelWorker:
    """Owns the registers, which hold the weights and all state, and the compiled programs that work on them."""

    def __init__(
        self, programs: ProgramSet, executables: dict[Key, Any] | None = None, *, progress: bool = False
    ) -> None:
        """It compiles the programs unless their `executables` are given."""
        self.programs = programs
        self.executables = executables or programs.compile().result(progress=progress)
        self.model = programs.context.model
        self.staged: StagedWeights | None = None
        self.registers: dict[Register | None, Any] = {
            register: self._allocate(spec, register.fill) for register, spec in programs.state_specs().items()
        }
        jax.block_until_ready(list(self.registers.values()))
        self._initial: dict[Program, dict[Register | None, Any]] = {
            program: {each: self.registers.get(each) for each in registers_of(program.clears)}
            for program in programs.by_name.values()
        }
        self._spec = functools.cache(lambda register, bucket: register.spec(programs.context, bucket))
        self._load_weights()

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Queues programs without waiting. Returns, for each, the array that the host may read or wait for, or None."""
        return list(map(self.call, calls))

    def call(self, call: Call) -> Any:
        if call.program == SWAP_WEIGHTS.program:
            return self._swap_weights()
        program, registers = self.programs.by_name[call.program], self.registers
        if program.function is None:
            return self._upload(program, call)
        args = []
        for operand in program.reads:
            args.append([*map(registers.__getitem__, operand)] if isinstance(operand, list) else registers[operand])
        if program.idle:
            args.append(call.buffer)
        if program.clears:
            registers.update(self._initial[program])
        results = self.executables[program.executable or program.name, call.bucket](*args)
        for operand, value in zip(program.writes, results, strict=True):
            if isinstance(operand, list):
                registers.update(zip(operand, value, strict=True))
                registers.pop(None, None)
            else:
                registers[operand] = value
        return registers[program.result] if program.result else None

    def wait(self) -> None:
        """Waits for every call so far. A device's error shows only to one who waits."""
        jax.block_until_ready(list(self.registers.values()))

    def _upload(self, program: Program, call: Call) -> None:
        """A buffer that isn't persistent stays on the host, and goes with each call that reads it."""
        (register,) = registers_of(program.writes)
        like = self._spec(register, call.bucket)
        table = call.buffer.reshape(like.shape)
        if register.persistent:
            self.registers[register] = jax.make_array_from_callback(like.shape, like.sharding, lambda _: table)
        else:
            self.registers[register] = table

    def _load_weights(self) -> None:
        for register in self.programs.registers:
            if register.weights:
                self.registers[register] = jax.tree.leaves(register.spec(self.programs.context, 0))

    def _swap_weights(self) -> None:
        assert self.staged
        self.wait()
        self.staged.install()
        self.staged = None
        if (drafter := self.programs.context.drafter) is not None:
            refresh(drafter, self.model)
        self._load_weights()

    def _allocate(self, spec: Any, fill: Any) -> Any:
        def filled(like: jax.ShapeDtypeStruct, value: int) -> jax.Array:
            """Sending a small array takes less time than compiling the program that would fill it."""
            if like.size <= _MOST_SENT_ELEMENTS:
                shard = np.full(like.sharding.shard_shape(like.shape), value, like.dtype)
                return jax.make_array_from_callback(like.shape, like.sharding, lambda _: shard.copy())
            if self.model.runtime.packs and like.dtype == jnp.float32 and not value:
                return lazy_zeros(like.shape, like.sharding)
            return jnp.full(like.shape, value, like.dtype, device=like.sharding)

        return jax.tree.map(filled, spec, jax.tree.broadcast(fill, spec))
