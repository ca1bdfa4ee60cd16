"""Records a trace. The target answers first, and a draft model then reads the answers, so one is loaded at a time."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Sequence

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.batch import TopTokens
from spectre_jax.core.errors import InputError
from spectre_jax.core.grown_tree import GrownTree, GrowthJob
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import PagedSequence, Run, SamplingMetadata
from spectre_jax.core.tree import MAX_FAN
from spectre_jax.engine.build import RunningEngine, build_engine
from spectre_jax.engine.draft_placement import open_drafter, with_own_head
from spectre_jax.engine.engine import Engine
from spectre_jax.frontend.generation import stream
from spectre_jax.frontend.jobs import check_length
from spectre_jax.tools.bench.datasets import Example, fit
from spectre_jax.tools.simulate.head_tallies import options_for_head, tally_head
from spectre_jax.tools.simulate.trace import Answer, Trace
from spectre_jax.weights.checkpoint import Checkpoint, open_checkpoint
from spectre_jax.weights.tokenizer import Tokenizer

_POSITIONS = 16  # of an answer, that the drafter reads in one pass


def record(
    model: str, options: EngineOptions, examples: Sequence[Example], params: SamplingParams, *, raw: bool
) -> Trace:
    """Returns the trace of a model and any drafter on `examples`. Request `i` has the seed `i`, as in a bench."""
    if options.nnodes > 1:
        raise InputError("a trace is recorded on one host")
    if options.drafter and not options.draft_model:
        raise InputError("a trace can't be recorded from a running drafter: give its model as --draft-model")
    checkpoint = open_checkpoint(model, options)
    tokenizer, options = Tokenizer(checkpoint), with_own_head(options, checkpoint)
    draft = open_drafter(options.draft_model, checkpoint, tokenizer, options) if options.draft_model else None
    whole = draft if isinstance(draft, Checkpoint) else None
    has_head = not whole and bool(draft or options.speculation.runs_own_head)
    if has_head and params.max_new_tokens < 3:
        raise InputError("a head drafts nothing for answers of 2 tokens: raise --max-new-tokens")
    jobs: list[tuple[list[int], SamplingParams]] = []
    outputs: dict[int, list[int]] = {}

    def encode(_: Tokenizer, target_context: int) -> None:
        context = min(whole.config.max_positions, target_context) if whole else target_context
        for seed, example in enumerate(fit(examples, tokenizer, context, params.max_new_tokens)):
            prompt = example.encode(tokenizer, raw=raw)
            with example.named():
                check_length(prompt, context - params.max_new_tokens)
            jobs.append((prompt, dataclasses.replace(params, seed=seed, ignore_eos=True)))

    def answer_all(target: RunningEngine) -> None:
        outputs.update({each.index: each.output_ids for each in stream(target, jobs)})

    own = options_for_head(options) if has_head else dataclasses.replace(options, mode="plain")
    head = None
    with contextlib.closing(build_engine(model, own, progress=True, precheck=encode)) as target:
        if has_head:
            head = tally_head(target, functools.partial(answer_all, target))
        else:
            answer_all(target)
    del target
    gc.collect()

    answers = [Answer(prompt=prompt, output=outputs[seed]) for seed, (prompt, _) in enumerate(jobs)]
    if whole:
        answers = _with_guesses(whole.name, options, answers, [each for _, each in jobs])
    drafter = options.draft_model or ("its MTP head" if has_head else None)
    source = f"{model}{f' drafted by {drafter}' if drafter else ''}, at temperature {params.temperature:g}"
    return Trace(format=1, source=source, answers=answers, head=head)


def _with_guesses(
    model: str, options: EngineOptions, answers: list[Answer], params: list[SamplingParams]
) -> list[Answer]:
    """Loads a draft model, with the types and kernels that a server would give it, and has it read the answers."""
    length = max(len(each.prompt) + len(each.output) for each in answers)
    own = dataclasses.replace(options.for_drafter(), max_running_requests=_POSITIONS, context_length=length)
    with contextlib.closing(build_engine(model, own, draft_address=("127.0.0.1", 0))) as drafter:
        engine = drafter.loop.engine
        return [
            _record_top_tokens(engine, each.prompt, each.output, SamplingMetadata(sampled, seed, len(each.prompt)))
            for seed, (each, sampled) in enumerate(zip(answers, params, strict=True))
        ]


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
        jobs = [
            GrowthJob(each, sampling, GrownTree(), steps=1, max_depth=1, min_prob=0, fan=MAX_FAN, run=run)
            for each in prefixes
        ]
        top_tokens += [list(zip(tree.draft.tokens, tree.draft.probs, strict=True)) for tree, _ in runner.grow(jobs)]
    idle.pool.roll_back(sequence, 0)
    rounded = [[(token, round(prob, 6)) for token, prob in each] for each in top_tokens]
    return Answer(prompt=prompt, output=output, guesses=rounded)
