"""Records a trace. The target answers first, and then the drafter reads those answers, so one is loaded at a time."""

import contextlib
import dataclasses
import gc
from collections.abc import Sequence

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.batch import TopTokens
from spectre_jax.core.errors import InputError
from spectre_jax.core.grown_tree import GrownTree, GrowthJob
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import PagedSequence, Run, SamplingMetadata
from spectre_jax.engine.build import build_engine
from spectre_jax.engine.draft_placement import open_whole_drafter
from spectre_jax.engine.engine import Engine
from spectre_jax.frontend.generation import stream
from spectre_jax.frontend.jobs import check_length
from spectre_jax.tools.bench.datasets import Example, fit
from spectre_jax.tools.simulate.trace import Answer, Trace
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.tokenizer import Tokenizer

_POSITIONS = 16  # of an answer, that the drafter reads in one pass


def record(
    model: str, options: EngineOptions, examples: Sequence[Example], params: SamplingParams, *, raw: bool
) -> Trace:
    """Returns the trace of a model and its drafter on `examples`. Request `i` has the seed `i`, as in a bench."""
    if not options.draft_model or options.nnodes > 1:
        raise InputError("a trace is recorded on one host, and needs --draft-model")
    checkpoint = open_checkpoint(model, options)
    tokenizer = Tokenizer(checkpoint)
    draft = open_whole_drafter(options.draft_model, checkpoint, tokenizer, options)
    prompts: list[list[int]] = []

    def encode(_: Tokenizer, target_context: int) -> None:
        context = min(draft.config.max_positions, target_context)
        for example in fit(examples, tokenizer, context, params.max_new_tokens):
            prompts.append(example.encode(tokenizer, raw=raw))
            with example.named():
                check_length(prompts[-1], context - params.max_new_tokens)

    plain = dataclasses.replace(options, mode="plain")
    with contextlib.closing(build_engine(model, plain, progress=True, precheck=encode)) as target:
        jobs = [(each, dataclasses.replace(params, seed=seed, ignore_eos=True)) for seed, each in enumerate(prompts)]
        outputs = {each.index: each.output_ids for each in stream(target, jobs)}
    del target
    gc.collect()

    length = max(map(len, prompts)) + params.max_new_tokens
    own = EngineOptions(
        dtype=options.dtype, tp_size=options.draft_tp_size, max_running_requests=_POSITIONS, context_length=length
    )
    with contextlib.closing(build_engine(options.draft_model, own, draft_address=("127.0.0.1", 0))) as drafter:
        answers = [
            _record_top_tokens(drafter.loop.engine, prompt, outputs[seed], SamplingMetadata(each, seed, len(prompt)))
            for seed, (prompt, each) in enumerate(jobs)
        ]
    source = f"{model} drafted by {options.draft_model}, at temperature {params.temperature:g}"
    return Trace(format=1, source=source, answers=answers)


def _record_top_tokens(idle: Engine, prompt: list[int], output: list[int], sampling: SamplingMetadata) -> Answer:
    """Runs an answer through the drafter for its top tokens at each position.

    Each position is the root of a tree, and all share their pages. A layer stores all of its KV before it attends, so
    one pass can take several. A recurrent state takes them in one at a time.
    """
    runner, config = idle.runner, idle.runner.scheduler_config
    tokens = [min(token, config.vocab_size - 1) for token in prompt + output]
    sequence, top_tokens = PagedSequence(tokens), list[TopTokens]()
    idle.pool.reserve(sequence, len(tokens))

    def next_run(start: int, settled: int) -> Run | None:
        run = idle.pool.plan_run(sequence, 0, start, settled)
        idle.pool.record_runs({sequence: run})
        return run

    while unread := min(config.prefill_chunk, len(prompt) - 1 - sequence.computed):
        sequence.computed += unread
        runner.prefill({sequence: unread}, [next_run(sequence.computed - unread, sequence.computed)])
    positions = 1 if config.is_hybrid else _POSITIONS
    for first in range(len(prompt), len(tokens), positions):
        ends = range(first, min(first + positions, len(tokens)))
        prefixes = [PagedSequence(tokens[:end], end - 1, sequence.pages) for end in ends]
        run = next_run(first - 1, first - 1)
        jobs = [GrowthJob(each, sampling, GrownTree(), steps=1, max_depth=1, min_prob=0, run=run) for each in prefixes]
        top_tokens += [list(zip(tree.draft.tokens, tree.draft.probs, strict=True)) for tree, _ in runner.grow(jobs)]
    idle.pool.roll_back(sequence, 0)
    rounded = [[(token, round(prob, 6)) for token, prob in each] for each in top_tokens]
    return Answer(prompt=prompt, output=output, guesses=rounded)
