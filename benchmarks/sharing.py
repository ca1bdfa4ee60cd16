"""What a target and the drafter's own users cost each other, with speculative priority on and off.

python -m benchmarks.sharing --prompts gsm8k_test.jsonl

Each model has a core. The users arrive at random, at a rate that alone would keep the drafter busy for `--load` of
the time. Every condition gets the same arrivals, and they take turns on each prompt.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import os
import random
import statistics
import threading
import time
from collections.abc import Iterator

from benchmarks.script import chosen_prompts, pair_parser, run
from benchmarks.server_process import ServerProcess
from spectre_jax.config.options import MODES, EngineOptions
from spectre_jax.core.errors import check_number
from spectre_jax.core.params import SamplingParams
from spectre_jax.engine.build import RunningEngine, build_engine
from spectre_jax.frontend.chat import encode_question
from spectre_jax.frontend.generation import stream
from spectre_jax.tools.bench.contenders import two_cores

_USER_TOKENS = 16  # in a prompt, and in its answer
_CONDITIONS = {"no users": None, "priority on (K=10)": 10, "priority off (K=1)": 1}


class Users:
    def __init__(self, drafter: RunningEngine, load: float) -> None:
        self._drafter = drafter
        self.seconds_alone = statistics.median(self._request() for _ in range(9))
        self.rate = load / self.seconds_alone

    @contextlib.contextmanager
    def arriving(self, seed: int, latencies: list[float]) -> Iterator[None]:
        stop, rng = threading.Event(), random.Random(seed)

        def arrive() -> None:
            while not stop.wait(rng.expovariate(self.rate)):
                threads.submit(lambda: latencies.append(self._request()))

        with concurrent.futures.ThreadPoolExecutor(64) as threads:
            arrivals = threads.submit(arrive)
            try:
                yield
            finally:
                stop.set()
                arrivals.result()

    def _request(self) -> float:
        prompt, start = random.choices(range(256), k=_USER_TOKENS), time.monotonic()
        list(stream(self._drafter, [(prompt, SamplingParams(max_new_tokens=_USER_TOKENS, ignore_eos=True))]))
        return time.monotonic() - start


@dataclasses.dataclass
class Record:
    seconds: list[float] = dataclasses.field(default_factory=list)  # of the target, for each prompt
    outputs: list[list[int]] = dataclasses.field(default_factory=list)
    passes: int = 0  # of the target, after prefill
    waited: float = 0.0  # by the target, for drafts
    latencies: list[float] = dataclasses.field(default_factory=list)  # of the users


def _generate(target: ServerProcess, prompt: list[int], new_tokens: int, tenant: str, record: Record) -> None:
    def waited() -> float:
        return target.call("/server_info")["internal_states"][0]["waited_seconds"]

    body = {
        "input_ids": prompt,
        "cache_salt": tenant,
        "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens},
    }
    before, start = waited(), time.monotonic()
    answer = target.call("/generate", body)
    record.seconds.append(time.monotonic() - start)
    record.outputs.append(answer["output_ids"])
    record.passes += answer["meta_info"].get("spec_verify_ct", len(answer["output_ids"]) - 1)
    record.waited += waited() - before


def _compare(args: argparse.Namespace, prompts: list[str], target: ServerProcess, drafter: RunningEngine) -> bool:
    target.call("/server_info")
    users, records = Users(drafter, args.load), {name: Record() for name in _CONDITIONS}
    print(f"A user's request takes {users.seconds_alone:.2f} s alone, and {users.rate:.2f} arrive a second.")
    for number, text in enumerate(prompts):
        prompt, names = encode_question(drafter.tokenizer, text), list(_CONDITIONS)
        for name in names[number % 3 :] + names[: number % 3]:
            # Both sides cache the prompt, for a tenant that has no earlier answer to look up.
            _generate(target, prompt, 4, name, Record())
            drafter.loop.engine.priority_steps = _CONDITIONS[name] or 1
            with users.arriving(number, records[name].latencies) if _CONDITIONS[name] else contextlib.nullcontext():
                _generate(target, prompt, args.max_new_tokens, name, records[name])

    alone = records["no users"]
    for name, record in records.items():
        ratios, total = [a / b for a, b in zip(alone.seconds, record.seconds, strict=True)], sum(record.seconds)
        error = statistics.pstdev(ratios) / max(1, len(ratios) - 1) ** 0.5
        slowdown = statistics.mean(record.latencies or [users.seconds_alone]) / users.seconds_alone
        tokens = sum(map(len, record.outputs))
        per_verify = (tokens - len(record.outputs)) / max(1, record.passes)
        print(
            f"{name}: the target has {sum(alone.seconds) / total:.3f}x ± {error:.3f} its speed "
            f"({tokens / total:.2f} tokens/s, {per_verify:.2f} tokens per verify), and waits "
            f"{record.waited / total:.1%} of the time | "
            f"{len(record.latencies)} users take {slowdown:.2f}x as long as one alone"
        )
    same = all(record.outputs == alone.outputs for record in records.values())
    print("The tokens are the same." if same else "TOKENS DIFFER")
    return same


def main() -> bool:
    parser = pair_parser(__doc__, num_prompts=9, max_new_tokens=64)
    parser.add_argument("--load", type=float, default=0.2)
    parser.add_argument("--mode", choices=MODES, default="hybrid", help="the target's")
    parser.add_argument("--paper", action="store_true", help="the paper's chains, in place of trees")
    args = parser.parse_args()
    check_number("--load", args.load, 0.01, 1)
    prompts, (target_core, drafter_core) = chosen_prompts(args), two_cores()
    with contextlib.ExitStack() as stack:
        os.sched_setaffinity(0, drafter_core)
        options = EngineOptions(max_running_requests=8, chunked_prefill_size=32)
        drafter = build_engine(args.draft_model, options, draft_address=("127.0.0.1", 0), progress=True)
        stack.callback(drafter.close)
        os.sched_setaffinity(0, target_core)
        flags = [f"--mode={args.mode}", "--max-running-requests=1", "--chunked-prefill-size=32"]
        flags += ["--speculative-branches=0", "--speculative-num-draft-tokens=8"] if args.paper else []
        target = ServerProcess(f"--model={args.model}", f"--drafter=127.0.0.1:{drafter.draft_port}", *flags)
        stack.callback(target.close)
        os.sched_setaffinity(0, drafter_core)
        return _compare(args, prompts, target, drafter)


if __name__ == "__main__":
    run(main)
