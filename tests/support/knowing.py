"""A drafter that knows the answers, and is sometimes wrong or late, for tests that step an engine themselves."""

import dataclasses
import itertools

from spectre_jax.core.draft_messages import DraftReply
from spectre_jax.core.request import PagedSequence, Request, SamplingMetadata
from spectre_jax.core.tree import TokenTree
from spectre_jax.engine.engine import Engine
from spectre_jax.grammar.matcher import check_grammar
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.speculation.speculator import Speculator
from tests.support.engines import prompt
from tests.support.jobs import GREEDY, MIXED

JOBS = [
    *MIXED,
    (prompt(6), dataclasses.replace(GREEDY, temperature=1.0, seed=8, stop_token_ids=range(20))),
    (prompt(16), dataclasses.replace(GREEDY, repetition_penalty=0.5, frequency_penalty=0.3, logprobs=1)),
]


class KnowingLink:
    address, connection, context_length = "test", 1, 256

    def __init__(self, rng, answers, decoys=0):
        """Each right token has so many more `decoys` before it, which push it into the later words of a mask."""
        self.rng, self.answers, self.decoys = rng, answers, decoys
        self.reply = None

    def send(self, order):
        if order.jobs:
            drafts = {job.request_id: self.tree(job) for job in order.jobs}
            self.reply = DraftReply(order.round_id, drafts)

    def receive(self, timeout):
        if self.reply is None or self.rng.random() < 0.1:
            return None
        reply, self.reply = self.reply, None
        return reply, 0.0

    def tree(self, job):
        """The right path, with a mistake now and then, and decoys that often stand before it."""
        due = self.answers.get(job.request_id, [1] * 9)[job.keep + len(job.tokens) :][:8]
        tokens, parents, tip = [], [], -1
        for token in due:
            for decoy in range(self.decoys):
                tokens.append((token + 4 + decoy) % 256)
                parents.append(tip)
            if self.rng.random() < 0.3:
                tokens.append(token ^ 2)
                parents.append(tip)
            tokens.append(token ^ (self.rng.random() < 0.05))
            parents.append(tip)
            tip = len(tokens) - 1
        return TokenTree(tuple(tokens), tuple(parents), (1.0,) * len(tokens) if self.decoys else ())


def request_for(deployment, number, job):
    tokens, params = job
    stop_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else deployment.checkpoint.eos_ids)
    grammar = params.json_schema and deployment.grammars.load(
        check_grammar(params.constraint), stop_ids=stop_ids, after=None
    )
    sampling = SamplingMetadata(params, (params.seed or 0) % 2**64, len(tokens), stop_ids, grammar)
    return Request(number, PagedSequence(list(tokens)), sampling, len(tokens) + params.max_new_tokens)


def knowing_engine(deployment, rng, known, draft_tokens=4, looks_up=False, decoys=0):
    """Returns another engine on a deployment's devices, for a test to step. With `known` answers, it has a link."""
    clock = (tick * 1e-4 for tick in itertools.count()).__next__
    config, runner = deployment.scheduler_config, deployment.loop.engine.runner
    links, mode = ([], Mode.ORDINARY) if known is None else ([KnowingLink(rng, known, decoys)], Mode.PARALLEL)
    policy = ModePolicy(Overrides(mode=mode, draft_tokens=draft_tokens, width=2, looks_up=looks_up), config)
    policy.target_steps.seed(1e-3, 1)
    return Engine(runner, Speculator(links, policy, config, clock), clock)
