"""Decodes the same prompts in several ways, on one loaded pair, and compares tokens and speed with plain decoding.

python -m benchmarks.speedup --show            # `make demo`
python -m benchmarks.speedup --pin --prompts gsm8k_test.jsonl --modes default paper
python -m benchmarks.speedup --pin --draft-placement shared                                   # one core for both
python -m benchmarks.speedup --pin --remote-model SMALL --modes default local remote          # two sources
"""

import argparse
import contextlib
import dataclasses
import itertools
import resource
import time
from collections.abc import Iterator

import jax

from benchmarks.contenders import CONTENDERS, Contenders
from benchmarks.drift import excess_seconds
from benchmarks.matmul_floor import output_major_seconds, report_floor
from benchmarks.script import chosen_prompts, pair_parser, run
from spectre_jax.config.options import PLACEMENTS, EngineOptions
from spectre_jax.core.errors import check_int
from spectre_jax.core.params import SamplingParams
from spectre_jax.engine.build import RunningEngine
from spectre_jax.frontend.chat import encode_question
from spectre_jax.frontend.generation import Generation, stream
from spectre_jax.frontend.meter import Meter
from spectre_jax.speculation.gain import Gain
from spectre_jax.speculation.history import Pass
from spectre_jax.speculation.proposer import RoundStats

Job = tuple[list[int], SamplingParams]


def _arguments() -> argparse.Namespace:
    parser = pair_parser(__doc__, num_prompts=8, max_new_tokens=96)
    modes = "; ".join(f"{name}: {meaning}" for name, meaning in CONTENDERS.items())
    parser.add_argument("--modes", nargs="+", choices=CONTENDERS, default=["default"], help=modes)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.0])
    parser.add_argument("--batches", type=int, nargs="+", default=[1], help="above 1, answers run to their limit")
    parser.add_argument("--speculative-num-draft-tokens", type=int)
    parser.add_argument("--speculative-eagle-topk", type=int)
    parser.add_argument("--speculative-branches", type=int)
    parser.add_argument("--speculative-draft-model-quantization", default="auto")
    parser.add_argument("--draft-placement", choices=PLACEMENTS, default="auto")
    parser.add_argument("--remote-model", help="a drafter process, beside --draft-model on the target's device")
    parser.add_argument("--max-total-tokens", type=int, help="the KV pool, which must hold a batch")
    parser.add_argument("--pin", action="store_true", help="a CPU core for each process; also times the bare matmuls")
    parser.add_argument("--show", action="store_true", help="stream the answers, at batch 1")
    return parser.parse_args()


def _options(args: argparse.Namespace) -> EngineOptions:
    return EngineOptions(
        draft_model=args.draft_model,
        draft_placement=args.draft_placement,
        max_running_requests=max(args.batches),
        max_total_tokens=args.max_total_tokens,
        chunked_prefill_size=32 if args.batches == [1] else None,  # Fewer buckets, for a shorter wait.
        **{name: value for name, value in vars(args).items() if name.startswith("speculative_")},
    )


def _turns(prompts: list[list[int]], batch: int, params: SamplingParams) -> Iterator[list[Job]]:
    """Batches that use up the prompts. The last is filled from the first, under another salt."""
    jobs = (
        (prompt, dataclasses.replace(params, seed=index + 1, cache_salt=f"lap {index // len(prompts)}"))
        for index, prompt in enumerate(itertools.cycle(prompts))
    )
    for _ in range(0, len(prompts), batch):
        yield list(itertools.islice(jobs, batch))


@dataclasses.dataclass
class _Score:
    """One mode's turns so far."""

    meter: Meter = dataclasses.field(default_factory=Meter)
    stats: RoundStats = dataclasses.field(default_factory=RoundStats)
    passes: list[Pass] = dataclasses.field(default_factory=list)  # those on the meter's clock
    whole_seconds: float = 0.0
    gain: Gain = dataclasses.field(default_factory=Gain)  # as the engine estimates it


def _decode(target: RunningEngine, jobs: list[Job], score: _Score, show: bool) -> dict[int, list[int]]:
    def shown(generations: Iterator[Generation]) -> Iterator[Generation]:
        length = 0
        for generation in generations:
            if show and len(jobs) == 1:
                print(generation.stream.text[length:], end="\n" if generation.finish_reason else "", flush=True)
                length = len(generation.stream.text)
            yield generation

    engine, gain = target.loop.engine, target.loop.engine.gain.total
    start, meter, before = time.monotonic(), score.meter, score.meter.seconds
    outputs = {each.index: each.output_ids for each in meter.watch(shown(stream(target, jobs)), after=len(jobs))}
    end = time.monotonic()
    passes = (Pass(**each) for each in engine.history(start)["passes"])
    score.passes += [each for each in passes if each.start + each.seconds / 2 > end - (meter.seconds - before)]
    score.whole_seconds += end - start
    score.gain = score.gain.plus(engine.gain.total.since(gain))
    return outputs


def _compare(args: argparse.Namespace, target: RunningEngine, contenders: Contenders, turns: list[list[Job]]) -> bool:
    """Modes take turns on each batch, so that a noisy machine slows them alike."""
    scores, same, floors = {mode: _Score() for mode in ("plain", *args.modes)}, True, []
    batch, temperature = len(turns[0]), turns[0][0][1].temperature
    checks_baseline = args.pin and not target.local_model and (batch, temperature) == (1, args.temperatures[0])
    checks_baseline &= not target.model.runtime.packs  # `cpu_pass` has the kernels' floor.
    for number, jobs in enumerate(turns):
        if batch > 1:  # Reading that many prompts for each mode would take most of the run.
            contenders.use("plain", RoundStats())
            for prompt, params in jobs:
                list(stream(target, [(prompt, dataclasses.replace(params, max_new_tokens=1))]))
        if not number:  # The first to write to the KV pool would pay for its page faults.
            contenders.use("plain", RoundStats())
            list(stream(target, jobs))
        outputs = []
        for mode in list(scores)[:: -1 if number % 2 else 1]:
            print(f"[{number + 1}/{len(turns)}, {mode}]", flush=True)
            contenders.use(mode, scores[mode].stats)
            if batch == 1:
                target.loop.flush_cache().result()
            outputs.append(_decode(target, jobs, scores[mode], args.show))
            if checks_baseline and mode == "plain":
                floors.append(output_major_seconds(target.model))
        same &= all(output == outputs[0] for output in outputs)

    print(f"\nBatch {batch}, temperature {temperature}")
    _report_speed(scores)
    print("The tokens are the same in every mode." if same else "TOKENS DIFFER", flush=True)
    _report_memory(target)
    if checks_baseline and (rate := scores["plain"].meter.rate):
        report_floor(target.model, 1 / rate, floors)
    return same


def _report_speed(scores: dict[str, _Score]) -> None:
    def ratios(rates: dict[str, float]) -> dict[str, str]:
        return {mode: f"{rate / rates['plain']:.2f}x" if rates["plain"] else "-" for mode, rate in rates.items()}

    for mode, ratio in ratios({mode: score.meter.rate for mode, score in scores.items()}).items():
        score = scores[mode]
        estimate = f" (estimated {score.gain.speed_up:.2f}x)" if mode != "plain" and score.gain.speed_up else ""
        print(f"{mode:>8}: {ratio}{estimate} | {score.meter.summary(score.stats)}")
    stats = {mode: score.stats for mode, score in scores.items() if score.stats.speculated}
    print("Rounds without a draft: " + ", ".join(f"{m} {s.undrafted / s.speculated:.1%}" for m, s in stats.items()))
    excess = excess_seconds({mode: score.passes for mode, score in scores.items()})
    views = {
        "With prefill": {mode: 1 / score.whole_seconds for mode, score in scores.items()},
        "At equal pass times": {mode: score.meter.rate_less(excess[mode]) for mode, score in scores.items()},
    }
    for view, rates in views.items():
        print(f"{view}: " + ", ".join(f"{mode} {ratio}" for mode, ratio in ratios(rates).items() if mode != "plain"))


def _report_memory(engine: RunningEngine) -> None:
    weights = sum(weight.nbytes for weight in jax.tree.leaves((engine.model, engine.local_model)))
    caches = engine.model.state_specs(engine.scheduler_config)
    pool = sum(cache.size * cache.dtype.itemsize for cache in caches)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"The target's peak memory is {peak / 1e9:.2f} GB, with {weights / 1e9:.2f} GB of weights "
        f"and room for {pool / 1e9:.2f} GB of its KV."
    )


def main() -> bool:
    args, start = _arguments(), time.monotonic()
    for batch in args.batches:
        check_int("--batches", batch, 1)
    settings = [SamplingParams(temperature=each, max_new_tokens=args.max_new_tokens) for each in args.temperatures]
    texts, same = chosen_prompts(args), True
    with contextlib.ExitStack() as stack:
        needs_process = not {"plain", "default", "ngram"}.issuperset(args.modes)
        contenders = Contenders(
            args.model, _options(args), stack, pin=args.pin, remote_model=args.remote_model, needs_process=needs_process
        )
        target = contenders.target
        print(f"{args.model} and its drafter {args.draft_model} are ready after {time.monotonic() - start:.0f} s.")
        prompts = [encode_question(target.tokenizer, text) for text in texts]
        for batch, params in itertools.product(args.batches, settings):
            turns = _turns(prompts, batch, dataclasses.replace(params, ignore_eos=batch > 1))
            same &= _compare(args, target, contenders, list(turns))
    return same


if __name__ == "__main__":
    run(main)
