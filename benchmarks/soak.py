"""Sends a tiny pair thousands of mixed requests, some of them aborted, and fails if its memory grows.

python -m benchmarks.soak [REQUESTS]
"""

import concurrent.futures
import contextlib
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.chat_model import write_chat_model
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import eventually, prompt
from tests.support.processes import Server, serve

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
OPTIONS: list[dict[str, Any]] = [{}, {"temperature": 0}, {"frequency_penalty": 0.5}, {"stop": ["a", "bc"]}, {"n": 2}]
MOST_GROWTH_BYTES = 1000  # for each request, once the first fifth has warmed the allocators


def send(http: httpx.Client, seed: int) -> None:
    rng = random.Random(seed)
    length, ids = rng.randint(1, 40), prompt(rng.randint(1, 80), rng.randrange(200))
    options = rng.choice(OPTIONS)
    sglang = {"input_ids": ids, "rid": f"r{seed}", "sampling_params": {"max_new_tokens": length, **options}}
    chat = {"messages": [{"role": "user", "content": f"{seed}"}], "max_tokens": length, **options}
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA | {"title": f"{seed}"}}}
    path, body, status = rng.choice(
        [
            ("/generate", sglang, 200),
            ("/generate", sglang | {"return_logprob": True, "top_logprobs_num": 3}, 200),
            ("/v1/completions", {"prompt": ids, "max_tokens": length, **options}, 200),
            ("/v1/chat/completions", chat, 200),
            ("/v1/chat/completions", chat | {"response_format": schema}, 200),
            ("/v1/chat/completions", chat | {"top_p": 7}, 400),
        ]
    )
    fate = rng.choice(["whole", "whole", "streamed", "disconnected", "aborted"])
    with http.stream("POST", path, json=body | {"stream": fate != "whole"}) as response:
        assert response.status_code == status, response.read()
        for number, line in enumerate(response.iter_lines()):
            assert status == 400 or '"error"' not in line, line
            if fate == "disconnected":
                break
            if fate == "aborted" and not number:
                http.post("/abort_request", json={"rid": f"r{seed}"}).raise_for_status()


def resident_bytes_when_idle(http: httpx.Client, server: Server) -> float:
    def read() -> float:
        families = text_string_to_metric_families(http.get(f"{server.url}/metrics").text)
        metrics = {sample.name: sample.value for family in families for sample in family.samples}
        held = metrics["spectre_num_used_tokens"] + metrics["spectre_lending_requests"]
        return not held and metrics["process_resident_memory_bytes"] + metrics["http_process_resident_memory_bytes"]

    return eventually(read, 20)


def main(requests: int = 5000) -> bool:
    """Returns whether memory grew."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        large = write_chat_model(write_checkpoint(folder / "base"), folder / "target")
        drafter = stack.enter_context(
            serve("--model", write_checkpoint(folder / "small", noise=0.04), "--draft-port=0")
        )
        flags = ["--drafter", drafter.draft_address, "--mode=ordinary", "--max-running-requests=4"]
        target = stack.enter_context(serve("--model", large, *flags))
        http = stack.enter_context(httpx.Client(base_url=target.url, timeout=120, trust_env=False))
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(16))
        sizes = []
        tenth = requests // 10
        for end in range(tenth, requests + 1, tenth):
            list(threads.map(lambda seed: send(http, seed), range(end - tenth, end)))
            sizes.append([resident_bytes_when_idle(http, server) for server in (target, drafter)])
            print(
                f"{end} requests: target {sizes[-1][0] / 1e6:.1f} MB, drafter {sizes[-1][1] / 1e6:.1f} MB", flush=True
            )
        assert "Traceback" not in target.log + drafter.log, target.log + drafter.log
    growth = [(last - early) / (8 * tenth) for early, last in zip(sizes[1], sizes[-1], strict=True)]
    print(f"Growth for each request: target {growth[0]:.0f} bytes, drafter {growth[1]:.0f} bytes.")
    return max(growth) > MOST_GROWTH_BYTES


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
