"""The share of time that a device idles while it serves HTTP streams, with the engine's overlap and without.

python -m benchmarks.device_idle [--mode plain parallel] [--trees]

Real: both of the server's processes, the drafter's process and its gRPC link, and all of their host work, down to
JAX's dispatch of every program. Draft selection, sampling and acceptance really run, on the same cores.

Stood in: the model and the target's clock. The decoder's layers are skipped, which leaves an embedding and a head of
264 tokens. A target's pass ends 10 ms after it was queued, or after the one before it ended if that is later. The
drafter has the same weights, so its first draft token is always right, and its steps take only their real time.

The device idles from the end of a pass until the next is queued. Only passes in which every stream decodes count.
Other flags go to `spectre serve`.
"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.http_streams import PROMPT_TOKENS, ROUTES, take_turn, write_model
from benchmarks.script import run
from benchmarks.server_process import ServerProcess
from spectre_jax.core.errors import check_int, check_number
from spectre_jax.tools.bench.timeline import IDLE_GOAL, Pace, TimedStep, steady_pace

_MODES = ("plain", "parallel")
_STAND_IN = "benchmarks.stand_in_device"
_CHAINS = ("--speculative-num-steps=2", "--speculative-branches=0")
_TREES = ("--speculative-num-steps=2", "--speculative-branches=1", "--speculative-eagle-topk=2")


@dataclasses.dataclass
class Target:
    server: ServerProcess
    timeline: Path
    paces: list[Pace] = dataclasses.field(default_factory=list)  # of each turn

    def steps(self) -> list[TimedStep]:
        return [TimedStep(*json.loads(line)) for line in self.timeline.read_text().splitlines()]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--mode", nargs="+", choices=_MODES, default=_MODES)
    parser.add_argument("--trees", action="store_true", help="the drafter grows trees, in place of chains of two")
    parser.add_argument("--pass-ms", type=float, default=10)
    parser.add_argument("--route", choices=ROUTES, default=ROUTES[0])
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=400)
    parser.add_argument("--turns", type=int, default=5)
    args, serve_flags = parser.parse_known_args()
    args.serve_flags = serve_flags
    check_number("--pass-ms", args.pass_ms, 0.1, 1000)
    check_int("--streams", args.streams, 1)
    check_int("--max-new-tokens", args.max_new_tokens, 8)
    check_int("--turns", args.turns, 1)
    return args


def _start(stack: contextlib.ExitStack, *flags: str) -> ServerProcess:
    """Waits for it, so that the next finds its programs in the compile cache."""
    server = stack.enter_context(contextlib.closing(ServerProcess(*flags, module=_STAND_IN)))
    server.port()
    return server


def _compare(args: argparse.Namespace, mode: str, model: str, folder: Path) -> bool:
    """The two targets take turns, so that a noisy machine slows both alike."""
    flags = [f"--model={model}", f"--max-running-requests={args.streams}", *args.serve_flags]
    targets = {}
    with contextlib.ExitStack() as stack:
        if mode == "parallel":
            drafter = _start(stack, *flags, "--draft-port=0")
            flags += [f"--drafter={drafter.draft_address()}", *(_TREES if args.trees else _CHAINS)]
        flags += [f"--mode={mode}", f"--pass-ms={args.pass_ms}"]
        for name, own_flags in {"overlapped": [], "in series": ["--no-overlap"]}.items():
            timeline = folder / f"{mode}, {name}.jsonl"
            targets[name] = Target(_start(stack, *flags, *own_flags, f"--timeline={timeline}"), timeline)
            take_turn(targets[name].server, args, seed=0)  # Untimed: the policy has measured nothing yet.
        for seed in range(1, 1 + args.turns):
            for name in sorted(targets, reverse=bool(seed % 2)):
                target = targets[name]
                earlier = len(target.steps())
                take_turn(target.server, args, seed)
                target.paces.append(steady_pace(target.steps()[earlier:], args.streams))
        speculated = [_report(mode, name, target) > 1 for name, target in targets.items()]
    if mode == "parallel" and not all(speculated):
        print("NO DRAFT WAS ACCEPTED, so those were not parallel rounds.")
        return False
    return True


def _report(mode: str, name: str, target: Target) -> float:
    """Returns the tokens that a request gained in a pass."""
    (state,) = target.server.call("/server_info")["internal_states"]
    tokens = state.get("avg_spec_accept_length", 1.0)
    shares = [pace.idle_share for pace in target.paces]
    seconds = statistics.median(pace.step_seconds for pace in target.paces)
    print(
        f"{mode}, {name}: idle {statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%}) | "
        f"{seconds * 1e3:.2f} ms a step | {tokens:.2f} tokens a pass",
        flush=True,
    )
    return tokens


def main() -> bool:
    args = _arguments()
    with tempfile.TemporaryDirectory() as folder:
        # The drafter needs room past the end of an answer.
        model = write_model(Path(folder, "model"), PROMPT_TOKENS + args.max_new_tokens + 128)
        passed = [_compare(args, mode, model, Path(folder)) for mode in args.mode]
    print(f"The goal, overlapped, is at most {IDLE_GOAL:.0%}.")
    return all(passed)


if __name__ == "__main__":
    run(main)
