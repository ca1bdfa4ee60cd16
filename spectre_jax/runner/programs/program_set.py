"""All the programs that one engine needs."""

import types
from collections.abc import Iterable, Iterator
from typing import Any

from kernels_pallas.tree_attention.batch import few_sequences
from spectre_jax.compile.compiler import Compilation
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Call
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import LocalDrafter
from spectre_jax.runner.programs import inputs, local, passes, remote, requests, sampling, selection
from spectre_jax.runner.programs.program import Context, Lowering, Program, Register, registers_of

Key = tuple[str, int]  # a program's name and bucket


class ProgramSet:
    """Building it traces nothing, and the models' weights may be abstract."""

    def __init__(self, model: Decoder, config: SchedulerConfig, drafter: LocalDrafter | None = None) -> None:
        self.context = context = Context(model, config, drafter)
        self.config = config
        self.layer_states: list[Register | None] = list(map(passes.state_register, model.mixers))
        of_pass = list(passes.pass_programs(context, self.layer_states))
        self.commits = list(passes.commit_programs(context, self.layer_states))
        self.passes = {size: [each for each in of_pass if size in each.buckets(config)] for size in config.buckets}
        wide = passes.wide_programs(context, self.layer_states)
        self._wide_passes = {size: [each] for each in wide for size in each.buckets(config)}
        self.short_extend = local.short_extend(self.commits)
        # Each program comes after those that write what it reads.
        ordered = [
            *_declared_in(requests, selection),
            remote.set_inputs,
            *_declared_in(inputs),
            *wide,
            *of_pass,
            *_declared_in(passes),
            *sampling.SAMPLE.values(),
            *_declared_in(sampling),
            *self.commits,
            self.short_extend,
            *_declared_in(local, remote),
        ]
        self.by_name = {each.name: each for each in ordered if each.buckets(config)}
        self.lowerings = {
            (each.name, bucket): Lowering(context, each, bucket)
            for each in self.by_name.values()
            if each.function and not each.executable
            for bucket in each.buckets(config)
        }

    @property
    def registers(self) -> list[Register]:
        """Lists the registers that some program reads."""
        return list(dict.fromkeys(each for program in self.by_name.values() for each in registers_of(program.reads)))

    def pass_for(self, size: int, sequences: int) -> list[Program]:
        """Returns the programs of a pass in this bucket, whose tiles suit a step of so many sequences."""
        if size in self._wide_passes and sequences <= few_sequences(size):
            return self._wide_passes[size]
        return self.passes[size]

    def largest(self) -> dict[Key, Lowering]:
        """Returns each program's largest bucket."""
        keys = {name: (name, bucket) for name, bucket in sorted(self.lowerings)}
        return {key: self.lowerings[key] for key in keys.values()}

    def compile(self, keys: Iterable[Key] | None = None) -> Compilation:
        """Starts to compile these programs, or all. Those that run whole models take longest, and so start first."""
        context = self.context
        models = [(each.config, each.runtime) for each in (context.model, context.drafter) if each is not None]
        chosen = {key: self.lowerings[key] for key in (self.lowerings if keys is None else keys)}
        ordered = dict(sorted(chosen.items(), key=lambda item: not _runs_layers(item[1].program)))
        return Compilation(context.runtime, (models, context.config), ordered)

    def state_specs(self) -> dict[Register, Any]:
        """Returns the abstract arrays of all that stays on the devices between steps, besides the weights."""
        return {each: each.spec(self.context, 0) for each in self.registers if each.persistent}

    def warm_up_calls(self) -> Iterator[Call]:
        """Yields idle calls that run all the compiled code, in two rounds.

        A program runs while the last step's logits and features are still held. So sizes ascend in the first round,
        and the second repeats the largest step, up to its logits, beside the largest of those. For a drafter that
        reads features it runs every layer, since their outputs add up.
        """
        config, programs = self.config, list(self.by_name.values())
        calls = [(size, each) for each in programs if not each.repeats for size in each.buckets(config)]
        for size, each in sorted(calls, key=lambda call: call[0]):
            yield each.idle_call(config, size)
        largest_pass = self.passes[config.step_nodes]
        other_sizes = {self.short_extend, inputs.logit_rows}.union(*self.passes.values(), *self._wide_passes.values())
        other_sizes.difference_update(largest_pass)
        if config.is_short(config.step_nodes):
            other_sizes.add(local.local_extend)
        for each in programs:
            is_skipped = each in other_sizes or (each.repeats and not self.context.feature_layers)
            if not (is_skipped or passes.LOGITS in each.reads):
                yield each.idle_call(config, max(each.buckets(config)))


def _declared_in(*modules: types.ModuleType) -> list[Program]:
    return [each for module in modules for each in vars(module).values() if isinstance(each, Program)]


def _runs_layers(program: Program) -> bool:
    return bool(program.donates) and any(each.weights for each in registers_of(program.reads))
