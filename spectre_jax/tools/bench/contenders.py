"""The modes of a sweep on one loaded target. Each has its own link to the drafter, and learns from its own rounds."""

import contextlib
import copy
import dataclasses
import os
from typing import Any

from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.errors import InputError
from spectre_jax.engine.build import build_engine
from spectre_jax.engine.drafter_process import DrafterProcess
from spectre_jax.models.drafters.loading import open_draft
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.speculation.proposer import RoundStats
from spectre_jax.speculation.speculator import Speculator
from spectre_jax.transport.access import check_links
from spectre_jax.weights.checkpoint import Checkpoint, open_checkpoint


def two_cores() -> tuple[list[int], list[int]]:
    """Returns a core for the target and one for the drafter, each in the form that `os.sched_setaffinity` takes."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cores) < 2:
        raise InputError("giving each model a core needs Linux and two cores")
    return cores[:1], cores[1:2]


def overrides_for(name: str, given: Overrides, config: SchedulerConfig) -> Overrides:
    """Returns what a sweep's mode pins. The paper's modes draft chains of a fixed length, with no lookup."""
    if name not in ("paper", "ordinary", "parallel"):
        return given
    mode = None if name == "paper" else Mode(name)
    return Overrides(mode=mode, draft_tokens=config.chain_tokens, fan=1, width=0, looks_up=False)


class Contenders:
    def __init__(
        self, model: str, options: EngineOptions, stack: contextlib.ExitStack, *, pin: bool = False, **hooks: Any
    ) -> None:
        """Loads the target, and its drafter unless that runs already.

        `pin` gives each process a CPU core. `hooks` are passed on to `build_engine`.
        """
        check_links(options)  # A drafter may load before the target does.
        self._stack = stack
        self._speculators: dict[str, Speculator | None] = {"plain": None}
        options = self._place_drafter(options, pin=pin)
        self.target = stack.enter_context(contextlib.closing(build_engine(model, options, progress=True, **hooks)))
        if pin and self.target.model.runtime.platform != "cpu":
            raise InputError("--pin is for models on a CPU: leave it out, or set JAX_PLATFORMS=cpu")

    def use(self, name: str, stats: RoundStats) -> None:
        """Switches the idle engine to a mode, whose rounds are counted in `stats`.

        Lookup forgets the earlier answers, or a prompt's second turn would be drafted from its first.
        """
        if speculator := self._switch(name, stats):
            speculator.lookup.flush()

    def tuned_times(self) -> dict[str, Any]:
        """Returns the fields of a `StepTable` that a history of passes lacks, as the tuner has measured them.

        A history can't tell a local drafter's time from the target's, and lookup alone may try few sizes of pass.
        """
        config, speculators = self.target.scheduler_config, [each for each in self._speculators.values() if each]
        if not (config.local or self.target.options.speculative_algorithm == "NGRAM"):
            return {}
        policy = next((each.policy for each in speculators[::-1] if each.policy.local or not config.local), None)
        policy = policy or self.target.policy
        rows = [size for size in config.buckets if size <= config.verified_rows]
        times: dict[str, Any] = {"decode": {size: policy.target_steps.last_known(size) for size in rows}}
        if policy.local:
            passes = {count: policy.local.passes.last_known(count) for count in config.local_buckets}
            times["local"] = {"drafter": config.local, "passes": passes}
        return times

    def _switch(self, name: str, stats: RoundStats) -> Speculator | None:
        if name not in self._speculators:
            self._speculators[name] = self._make_speculator(name) if self.target.options.speculation.enabled else None
        engine = self.target.loop.engine
        engine.speculator, engine.stats = self._speculators[name], stats
        if engine.speculator:
            engine.speculator.stats = stats
        return engine.speculator

    def _place_drafter(self, options: EngineOptions, *, pin: bool) -> EngineOptions:
        """Returns options that give a draft model a process, as the paper's modes need, unless it is to be shared."""
        name = options.draft_model
        if name and not options.speculation.shares_devices and isinstance(open_draft(name), Checkpoint):
            options = dataclasses.replace(options, draft_placement="process")
        if pin and name and options.draft_placement == "process":
            address = self._start_drafter(name, options, pin=True)
            return dataclasses.replace(options, draft_model=None, draft_placement="auto", drafter=address)
        if pin:
            os.sched_setaffinity(0, two_cores()[0])
        return options

    def _start_drafter(self, model: str, options: EngineOptions, *, pin: bool) -> str:
        """Starts a drafter process on the CPU, and returns its address."""
        if pin:  # A child inherits our core, and so do the threads that JAX has yet to start.
            target_core, drafter_core = two_cores()
            os.sched_setaffinity(0, drafter_core)
        drafter = DrafterProcess(open_checkpoint(model), options, {"JAX_PLATFORMS": "cpu"})
        self._stack.callback(drafter.close)
        if pin:
            os.sched_setaffinity(0, target_core)
        return drafter.wait_for_address()

    def _make_speculator(self, name: str) -> Speculator:
        links = [] if name == "local" else self.target.drafters.connect(self._stack)
        return self.target.drafters.speculator(links, self._fresh_policy(name), self.target.scheduler_config)

    def _fresh_policy(self, name: str) -> ModePolicy:
        """Returns a policy for a mode that knows only the step times from the target's warm-up."""
        measured, config = self.target.policy, self.target.scheduler_config
        if name == "remote":
            config = dataclasses.replace(config, local=None)
        policy = ModePolicy(overrides_for(name, measured.overrides, config), config)
        if policy.local:
            policy.local = copy.deepcopy(measured.local)
        policy.target_steps = copy.deepcopy(measured.target_steps)
        return policy
