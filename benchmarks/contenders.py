"""The ways to decode that the benchmarks compare: those of `spectre bench --sweep`, and a few more."""

import contextlib
import dataclasses

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.draft_messages import DraftReply
from spectre_jax.core.tree import TokenTree
from spectre_jax.speculation.proposer import RoundStats
from spectre_jax.speculation.speculator import Speculator
from spectre_jax.tools.bench import contenders
from spectre_jax.transport.client import GrpcLink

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
    """A link that replaces every draft token with a wrong one."""

    def receive(self, timeout: float) -> tuple[DraftReply, float] | None:
        if received := super().receive(timeout):
            reply, arrived_at = received
            drafts = {
                request: TokenTree(tuple(token ^ 0x55 for token in tree.tokens), tree.parents)
                for request, tree in reply.drafts.items()
            }
            return dataclasses.replace(reply, drafts=drafts), arrived_at
        return None


class Contenders(contenders.Contenders):
    def __init__(
        self,
        model: str,
        options: EngineOptions,
        stack: contextlib.ExitStack,
        *,
        pin: bool = False,
        remote_model: str | None = None,
        needs_process: bool = True,
    ) -> None:
        """Loads the target and its drafters. `remote_model` starts one on the CPU, beside a shared `draft_model`.

        The paper's modes need the drafter in a process. Without `needs_process`, it goes where a server's would.
        """
        self._remote_model = remote_model
        self._needs_process = needs_process
        super().__init__(model, options, stack, pin=pin)

    def use(self, name: str, stats: RoundStats, *, keep_answers: bool = False) -> None:
        """Switches to a contender. With `keep_answers`, lookup may draft from its earlier answers."""
        if keep_answers:
            self._switch(name, stats)
        else:
            super().use(name, stats)

    def _place_drafter(self, options: EngineOptions, *, pin: bool) -> EngineOptions:
        if self._remote_model:
            return dataclasses.replace(options, drafter=self._start_drafter(self._remote_model, options, pin=pin))
        return super()._place_drafter(options, pin=pin) if self._needs_process or pin else options

    def _make_speculator(self, name: str) -> Speculator:
        if name == "ngram":
            return self.target.drafters.speculator([], self._fresh_policy("remote"), self.target.scheduler_config)
        if name == "useless":
            links = self.target.drafters.connect(self._stack, _ScramblingLink)
            return self.target.drafters.speculator(links, self._fresh_policy("default"), self.target.scheduler_config)
        return super()._make_speculator(name)
