"""Acceptance and drafter time when the drafter gets only a share of each prompt.

python -m benchmarks.compression --prompts question.jsonl --category rag

No draft changes the target's tokens, so it answers once. Ordinary rounds are then replayed against those answers.
"""

import collections
import contextlib
import itertools
import queue
import statistics

from benchmarks.script import chosen_prompts, pair_parser, run
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.draft_messages import DraftReply, DraftRequest
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import PagedSequence, Request, common_prefix
from spectre_jax.engine.build import RunningEngine, build_engine
from spectre_jax.frontend.chat import encode_question
from spectre_jax.frontend.generation import stream
from spectre_jax.speculation.remote.request_state import Compression, DraftRequestState

_TARGETS = itertools.count()  # A new one for each replay, so that none finds its prompt cached.


def answer(model: str, prompts: list[str], max_new_tokens: int) -> list[Request]:
    options = EngineOptions(max_running_requests=min(len(prompts), 16))
    with contextlib.closing(build_engine(model, options, progress=True)) as target:
        params = SamplingParams(temperature=0, max_new_tokens=max_new_tokens)
        jobs = [(encode_question(target.tokenizer, prompt), params) for prompt in prompts]
        finished = [generation for generation in stream(target, jobs) if generation.finish_reason]
    return [
        Request(0, PagedSequence(each.request.prompt + each.output_ids), each.request.sampling, each.request.max_len)
        for each in finished
    ]


def replay(drafter: RunningEngine, answered: Request, rule: Compression, steps: int) -> dict[str, float]:
    """Drafts along one answered request under a rule of compression, and returns its totals."""
    tokens, prompt_len, target = answered.sequence.tokens, answered.sampling.prompt_len, next(_TARGETS)
    request = Request(0, PagedSequence(tokens), answered.sampling, len(tokens))
    state = DraftRequestState(
        request, rule.cut(prompt_len, len(tokens), drafter.scheduler_config.context_length - 2 * steps)
    )
    replies: queue.SimpleQueue[DraftReply] = queue.SimpleQueue()
    totals = collections.defaultdict[str, float](float, kept=state.cut.kept(prompt_len))
    committed = prompt_len + 1
    while committed < len(tokens):
        drafter.loop.draft(target, DraftRequest(committed, [state.job(committed, [], steps)], []), replies.put)
        reply = replies.get()
        gained = min(common_prefix(reply.drafts[0].spine(), tokens[committed:]) + 1, len(tokens) - committed)
        committed += gained
        totals["tokens"] += gained
        totals["rounds"] += 1
        totals["reading"] += reply.reading_seconds
        totals["drafting"] += reply.drafting_seconds
    drafter.loop.forget(target)
    return totals


def main() -> bool:
    parser = pair_parser(__doc__, num_prompts=8, max_new_tokens=64)
    parser.add_argument("--shares", type=float, nargs="+", default=[1, 0.5, 0.1])
    parser.add_argument("--speculative-num-steps", type=int, default=7)
    args = parser.parse_args()
    steps = EngineOptions(speculative_num_steps=args.speculative_num_steps).speculative_num_steps or 0
    rules = [Compression(EngineOptions(draft_prompt_share=share).draft_prompt_share) for share in args.shares]
    answers = answer(args.model, chosen_prompts(args), args.max_new_tokens)

    options = EngineOptions(max_running_requests=1)
    with contextlib.closing(build_engine(args.draft_model, options, draft_address=("127.0.0.1", 0))) as drafter:
        # Shares take turns on each prompt, so that a noisy machine slows them alike.
        by_prompt = [[replay(drafter, each, rule, steps) for rule in rules] for each in answers]
    for rule, replays in zip(rules, zip(*by_prompt, strict=True), strict=True):
        mean = {name: statistics.mean(totals[name] for totals in replays) for name in set().union(*replays)}
        if "rounds" not in mean:
            print("Every answer ended with its first token, so nothing was drafted.")
            return False
        print(
            f"{rule.share:4.0%}: {mean['kept']:.0f} prompt tokens | {mean['tokens'] / mean['rounds']:.2f} tokens per "
            f"verify, over {mean['rounds'] * len(replays):.0f} verifies | a request takes {mean['reading']:.2f} s to "
            f"read and {mean['drafting']:.2f} s to draft, at {1e3 * mean['drafting'] / mean['rounds'] / steps:.1f} ms "
            "a step"
        )
    return True


if __name__ == "__main__":
    run(main)
