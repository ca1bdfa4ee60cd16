"""A target's speed with its drafter frozen, and then killed, against the same engine with no drafter at all.

python -m benchmarks.dead_drafter --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import contextlib
import functools
import itertools
import os
import signal
import statistics
import time

from benchmarks.script import chosen_prompts, pair_parser, run
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.params import SamplingParams
from spectre_jax.engine.build import build_engine
from spectre_jax.frontend.chat import encode_question
from spectre_jax.frontend.generation import stream


def main() -> bool:
    parser = pair_parser(__doc__, num_prompts=1, max_new_tokens=16)
    parser.add_argument("--turns", type=int, default=40, help="of each, for each fault")
    args = parser.parse_args()
    prompts = itertools.cycle(chosen_prompts(args))
    params = SamplingParams(temperature=0, max_new_tokens=args.max_new_tokens, ignore_eos=True)
    options = EngineOptions(
        draft_model=args.draft_model, draft_placement="process", max_running_requests=1, chunked_prefill_size=32
    )

    with contextlib.closing(build_engine(args.model, options, progress=True)) as target:
        engine, speculator, same = target.loop.engine, target.loop.engine.speculator, True
        assert target.drafters.process
        assert speculator

        def timed(prompt: str, *, plain: bool) -> tuple[float, list[int]]:
            speculator.lookup.flush()  # Prompts repeat.
            engine.speculator, start = None if plain else speculator, time.monotonic()
            *_, generation = stream(target, [(encode_question(target.tokenizer, prompt), params)])
            return time.monotonic() - start, generation.output_ids

        for prompt in itertools.islice(prompts, args.num_prompts):  # The prompts are cached, and the drafter timed.
            timed(prompt, plain=False)
        freeze = functools.partial(os.kill, target.drafters.process.pid, signal.SIGSTOP)
        # After a mere signal it would be restarted.
        for fault, inflict in (("frozen", freeze), ("killed", target.drafters.process.close)):
            inflict()
            turns = [
                {plain: timed(prompt, plain=plain) for plain in (bool(turn % 2), not turn % 2)}
                for turn, prompt in zip(range(max(2, args.turns)), prompts, strict=False)
            ]
            same &= all(turn[True][1] == turn[False][1] for turn in turns)
            alone, bereft = ([turn[plain][0] for turn in turns] for plain in (True, False))
            error = statistics.stdev(a / b for a, b in zip(alone, bereft, strict=True)) / len(turns) ** 0.5
            print(f"{fault}: {sum(alone) / sum(bereft):.3f}x ± {error:.3f} plain speed, with the time to notice")
    print("The tokens are the same." if same else "TOKENS DIFFER")
    return same


if __name__ == "__main__":
    run(main)
