"""The host's work for one step, in this checkout and in another.

python -m benchmarks.host_time --baseline DIR

It is the CPU time of the engine's thread, whether the device waits for it or not. The thread that decodes the
drafter's replies is shown apart. The models are tiny, and the checkouts take turns.

A tiny target's pass ends before its drafter's reply, so rounds would not overlap. Unless `--serial` is given, an engine
that can overlap them is made to, as it would with a drafter that keeps up.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.http_streams import TINY_SIZES
from benchmarks.script import run
from spectre_jax.core.errors import SpectreError
from tests.support.checkpoints import write_checkpoint

_PARALLEL = {"mode": "parallel", "speculative_num_draft_tokens": 4}
_CASES: dict[str, dict[str, Any]] = {
    "plain": {"mode": "plain"},
    "chains": _PARALLEL | {"speculative_branches": 0},
    "trees": _PARALLEL | {"speculative_eagle_topk": 4, "speculative_branches": 3},
}


def start_probe(checkout: Path, options: dict[str, Any], stack: contextlib.ExitStack) -> subprocess.Popen[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("host_time_probe.py")), json.dumps(options)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    pipe = subprocess.PIPE
    return stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment))


def take_turn(probe: subprocess.Popen[str], batch: int) -> dict[str, float]:
    assert probe.stdin
    assert probe.stdout
    print(batch, file=probe.stdin, flush=True)
    if not (line := probe.stdout.readline()):
        raise SpectreError("the engine under test has exited")
    return json.loads(line)


def report(label: str, turns: dict[str, list[dict[str, float]]]) -> None:
    print(label)
    medians = [{key: statistics.median(turn[key] for turn in taken) for key in taken[0]} for taken in turns.values()]
    for name, each in zip(turns, medians, strict=True):
        times = f"engine {each['engine'] * 1e3:.2f} ms, link {each['link'] * 1e3:.2f} ms"
        print(f"  {name}: {times}, {each['tokens']:.2f} tokens a pass")
    print(f"  ratio, engine: {medians[0]['engine'] / medians[1]['engine']:.2f}", flush=True)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, required=True, metavar="DIR", help="the checkout to compare with")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 128])
    parser.add_argument("--serial", action="store_true", help="never overlap rounds")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()

    checkouts = {"this checkout": Path(__file__).parents[1], "baseline": args.baseline}
    with tempfile.TemporaryDirectory() as folder:
        models = {
            "model": write_checkpoint(Path(folder, "large"), **TINY_SIZES),
            "draft_model": write_checkpoint(Path(folder, "small"), noise=0.04, **TINY_SIZES),
        }
        sizes = {"max_running_requests": max(args.batches), "chunked_prefill_size": 512}
        for case in args.cases:
            with contextlib.ExitStack() as stack:
                options = models | sizes | _CASES[case] | {"overlaps": not args.serial}
                probes = {name: start_probe(checkout, options, stack) for name, checkout in checkouts.items()}
                for probe in probes.values():
                    take_turn(probe, 1)  # Untimed: the other may still be compiling.
                for batch in args.batches:
                    turns: dict[str, list[dict[str, float]]] = {name: [] for name in probes}
                    for _ in range(args.turns):
                        for name, probe in probes.items():
                            turns[name].append(take_turn(probe, batch))
                    report(f"{case}, batch {batch}", turns)
    return True


if __name__ == "__main__":
    run(main)
