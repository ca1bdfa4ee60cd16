"""Ways to decode on one loaded target. Each has its own link to the drafter, and learns only from its own rounds."""

import contextlib
import copy
import dataclasses
import os
from typing import Any

from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.draft_messages import DraftReply
from spectre_jax.core.errors import InputError
from spectre_jax.core.tree import TokenTree
from spectre_jax.engine.build import build_engine
from spectre_jax.engine.drafter_process import DrafterProcess
from spectre_jax.models.drafters.loading import open_draft
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.speculation.proposer import RoundStats
from spectre_jax.speculation.speculator import Speculator
from spectre_jax.transport.access import check_links
from spectre_jax.transport.client import GrpcLink
from spectre_jax.weights.checkpoint import Checkpoint, open_checkpoint

CONTENDERS = {
    "plain": "no speculation",
    "default": "as the flags have it, which without any is self-tuned",
    "paper": "the paper's hybrid of chains",
    "ordinary": "the paper's chains, always waited for",
    "parallel": "the paper's chains, never waited for",
    "ngram": "prompt lookup alone",
    "local": "the default, without the remote drafter",
    "remote": "the default, without the source on the target's devices",
    "useless": "the default, with every token of the drafter's replaced",
}


class _ScramblingLink(GrpcLink):
    def receive(self, timeout: float) -> tuple[DraftReply, float] | None:
        if received := super().receive(timeout):
            reply, arrived_at = received
            drafts = {
                request: TokenTree(tuple(token ^ 0x55 for token in tree.tokens), tree.parents)
                for request, tree in reply.drafts.items()
            }
            return dataclasses.replace(reply, drafts=drafts), arrived_at
        return None


def two_cores() -> tuple[list[int], list[int]]:
    """For `os.sched_setaffinity`. A child inherits our core, and so do the threads that JAX has yet to start."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if len(cores) < 2:
        raise InputError("giving each model a core needs Linux and two cores")
    return cores[:1], cores[1:2]


def overrides_for(name: str, given: Overrides, config: SchedulerConfig) -> Overrides:
    if name not in ("paper", "ordinary", "parallel"):
        return given
    mode = None if name == "paper" else Mode(name)
    return Overrides(mode=mode, draft_tokens=config.draft_tokens, fan=1, width=0, looks_up=False)


def _start_drafter(model: str, options: EngineOptions, stack: contextlib.ExitStack, *, pin: bool) -> str:
    """Returns the address of a new drafter process."""
    if pin:
        target_core, drafter_core = two_cores()
        os.sched_setaffinity(0, drafter_core)
    drafter = DrafterProcess(open_checkpoint(model), options, {"JAX_PLATFORMS": "cpu"})
    stack.callback(drafter.close)
    if pin:
        os.sched_setaffinity(0, target_core)
    return drafter.wait_for_address()


class Contenders:
    def __init__(
        self,
        model: str,
        options: EngineOptions,
        stack: contextlib.ExitStack,
        *,
        pin: bool = False,
        remote_model: str | None = None,
        needs_process: bool = True,
        **hooks: Any,
    ) -> None:
        """Loads the target, and its drafter unless that runs already. `pin` gives each process a CPU core.

        `remote_model` starts a drafter on the CPU, beside a `draft_model` that is shared. `hooks` are `build_engine`'s.
        The paper's modes need the drafter in a process. Without `needs_process`, it goes where a server's would.
        """
        check_links(options)  # A drafter may load before the target does.
        name, is_shared = options.draft_model, options.shares_devices or remote_model or not (needs_process or pin)
        if name and not is_shared and isinstance(open_draft(name), Checkpoint):
            options = dataclasses.replace(options, draft_placement="process")
        if pin and name and options.draft_placement == "process":
            drafter = _start_drafter(name, options, stack, pin=True)
            options = dataclasses.replace(options, draft_model=None, draft_placement="auto", drafter=drafter)
        elif remote_model:
            options = dataclasses.replace(options, drafter=_start_drafter(remote_model, options, stack, pin=pin))
        elif pin:
            os.sched_setaffinity(0, two_cores()[0])
        self.target = stack.enter_context(contextlib.closing(build_engine(model, options, progress=True, **hooks)))
        if pin and self.target.model.runtime.platform != "cpu":
            raise InputError("--pin is for models on a CPU: leave it out, or set JAX_PLATFORMS=cpu")
        self._stack = stack
        self._speculators: dict[str, Speculator | None] = {"plain": None}

    def use(self, name: str, stats: RoundStats, *, keep_answers: bool = False) -> None:
        """The engine must be idle. Its next rounds are counted in `stats`.

        Lookup forgets the earlier answers, or a prompt's second turn would be drafted from its first.
        """
        if name not in self._speculators:
            self._speculators[name] = self._speculator(name)
        engine = self.target.loop.engine
        engine.speculator, engine.stats = self._speculators[name], stats
        if engine.speculator:
            engine.speculator.stats = stats
            if not keep_answers:
                engine.speculator.lookup.flush()

    def _speculator(self, name: str) -> Speculator:
        target, config = self.target, self.target.scheduler_config
        if name in ("ngram", "remote"):
            config = dataclasses.replace(config, local=None)
        policy = ModePolicy(overrides_for(name, target.policy.overrides, config), config)
        if policy.local:
            policy.local = copy.deepcopy(target.policy.local)
        policy.target_steps = copy.deepcopy(target.policy.target_steps)
        kind = _ScramblingLink if name == "useless" else GrpcLink
        links = [] if name in ("ngram", "local") else target.connect_drafters(self._stack, kind)
        return target.make_speculator(links, policy)
