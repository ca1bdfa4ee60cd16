"""One budget of draft nodes for the whole batch, against the best fixed γ. Simulated: no model runs.

python -m benchmarks.draft_budget --model Qwen/Qwen3-32B --draft-model Qwen/Qwen3-0.6B

Requests differ in how often the drafter's likeliest token is right, and its probabilities say so. Every contender has
trees, prompt lookup and the choice of mode. The defaults of `spectre simulate` hold, with 2 ms of host work a round.
"""

import argparse
import dataclasses
from typing import Any

from benchmarks.script import run
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.tree import MAX_NODES
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.tools.bench.results import Method
from spectre_jax.tools.simulate import costs
from spectre_jax.tools.simulate.pod import Layout, predict
from spectre_jax.tools.simulate.trace import Trace

_PROMPT_TOKENS = 32


def mixed_trace(acceptances: list[float], answers: int, new_tokens: int) -> Trace:
    """Returns a trace whose answers have each of the acceptance rates in turn."""
    traces = [Trace.assumed(acceptance, answers, _PROMPT_TOKENS, new_tokens) for acceptance in acceptances]
    mixed = [traces[index % len(traces)].answers[index] for index in range(answers)]
    return Trace(format=1, source="assumed, and mixed", answers=mixed)


def throughput(args: argparse.Namespace, trace: Trace, method: Method, mode: str, draft_tokens: int | None) -> float:
    context = _PROMPT_TOKENS + method.max_new_tokens + 2 * MAX_NODES
    options = EngineOptions(drafter="simulated:1", context_length=context, speculative_num_draft_tokens=draft_tokens)
    assumed: dict[str, Any] = {"efficiency": 0.7, "overhead": 1e-3}
    target = costs.from_roofline(args.model, args.hardware, options, drafts=False, **assumed)
    own = EngineOptions(context_length=context)
    drafter = costs.from_roofline(args.draft_model, args.draft_hardware, own, drafts=True, **assumed)
    layout = Layout(target=dataclasses.replace(target, host_seconds=2e-3), drafter=drafter, round_trip=0.5e-3)
    (result,) = predict(layout, trace, method, [mode], [args.batch], Overrides(draft_tokens=draft_tokens))
    return result.figures["throughput"].mean


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="Qwen/Qwen3-32B", help="only its config.json is read")
    parser.add_argument("--draft-model", default="Qwen/Qwen3-0.6B")
    parser.add_argument("--hardware", default="h200:1")
    parser.add_argument("--draft-hardware", default="h200:1")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--acceptances", type=float, nargs="+", default=[0.4, 0.6, 0.8, 0.95])
    parser.add_argument("--gammas", type=int, nargs="+", default=[2, 3, 4, 6, 8])
    parser.add_argument("--num-prompts", type=int, default=512)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    args = parser.parse_args()

    method = Method(repeats=1, num_prompts=args.num_prompts, max_new_tokens=args.max_new_tokens)
    trace = mixed_trace(args.acceptances, method.prompts_needed([args.batch]), method.max_new_tokens)
    plain = throughput(args, trace, method, "plain", None)
    print(f"plain: {plain:.0f} tokens/s", flush=True)
    shared = throughput(args, trace, method, "default", None)
    print(f"shared budget: {shared:.0f} tokens/s, {shared / plain:.2f}× plain", flush=True)
    fixed = {}
    for gamma in args.gammas:
        fixed[gamma] = throughput(args, trace, method, "default", gamma)
        print(f"γ = {gamma}: {fixed[gamma]:.0f} tokens/s, {fixed[gamma] / plain:.2f}× plain", flush=True)
    print(f"shared budget against the best fixed γ: {shared / max(fixed.values()):.2f}×")
    return True


if __name__ == "__main__":
    run(main)
