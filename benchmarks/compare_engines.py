"""Our default against `transformers`, plain and assisted, and against llama.cpp if `--gguf` names the same model.

python -m benchmarks.compare_engines --prompts gsm8k_test.jsonl [--gguf model-f16.gguf]

Every engine has all the cores, and decodes greedily. They take turns on each prompt. Speeds leave out prefill.
"""

import collections
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.script import chosen_prompts, pair_parser, run
from spectre_jax import SamplingParams
from spectre_jax.core.options import EngineOptions
from spectre_jax.engine.startup import Deployment
from spectre_jax.frontend.chat import encode_question
from spectre_jax.frontend.generation import stream

Stamped = list[tuple[int, float]]  # tokens, each with the time at which it came
Generate = Callable[[list[int], int], Stamped]  # takes a prompt and a limit


def ours(target: Deployment) -> Generate:
    def generate(prompt: list[int], limit: int) -> Stamped:
        stamped: Stamped = []
        for generation in stream(target, [(prompt, SamplingParams(temperature=0, max_new_tokens=limit))]):
            stamped += [(token, time.monotonic()) for token in generation.output_ids[len(stamped) :]]
        return stamped

    return generate


def hugging_face(model: Any, assistant: Any) -> Generate:
    class Stamper(Stamped):
        def put(self, tokens: torch.Tensor) -> None:
            now = time.monotonic()
            self.extend((token, now) for token in tokens.flatten().tolist())

        def end(self) -> None:
            pass

    def generate(prompt: list[int], limit: int) -> Stamped:
        stamped = Stamper()
        options = {"do_sample": False, "max_new_tokens": limit, "assistant_model": assistant, "streamer": stamped}
        model.generate(torch.tensor([prompt]), attention_mask=torch.ones(1, len(prompt), dtype=torch.long), **options)
        return stamped[len(prompt) :]

    return generate


def llama_cpp(path: str) -> Generate:
    from llama_cpp import Llama

    cores = len(os.sched_getaffinity(0))
    model = Llama(path, n_ctx=1024, n_threads=cores, n_threads_batch=cores, verbose=False)

    def generate(prompt: list[int], limit: int) -> Stamped:
        stamped = []
        for token in model.generate(prompt, temp=0.0, repeat_penalty=1.0):
            stamped.append((token, time.monotonic()))
            if len(stamped) == limit or token == model.token_eos():
                break
        return stamped

    return generate


def main() -> bool:
    parser = pair_parser(__doc__, num_prompts=4, max_new_tokens=96)
    parser.add_argument("--gguf", help="needs llama-cpp-python")
    args = parser.parse_args()
    texts = chosen_prompts(args)
    large, small = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (args.model, args.draft_model)
    )
    options = EngineOptions(
        draft_model=args.draft_model, max_running_requests=1, chunked_prefill_size=32, context_length=1024
    )
    with contextlib.closing(Deployment(args.model, options)) as target:
        engines = {"ours": ours(target), "transformers": hugging_face(large, None)}
        engines["transformers, assisted"] = hugging_face(large, small)
        if args.gguf:
            engines["llama.cpp"] = llama_cpp(args.gguf)
        tokens = collections.Counter[str]()
        seconds = collections.defaultdict[str, float](float)
        matches = collections.Counter[str]()
        for text in texts:
            prompt = encode_question(target.tokenizer, text)
            outputs = {}
            for name, generate in engines.items():
                outputs[name], times = zip(*generate(prompt, args.max_new_tokens), strict=True)
                tokens[name] += sum(when > times[0] for when in times)
                seconds[name] += times[-1] - times[0]
                matches[name] += outputs[name] == outputs["ours"]
    rates = {name: tokens[name] / seconds[name] for name in engines}
    for name, rate in rates.items():
        print(
            f"{name}: {rate:.2f} tokens/s, and ours is {rates['ours'] / rate:.2f}x that | "
            f"{matches[name]} of {len(texts)} answers equal ours"
        )
    return matches["transformers"] == len(texts)


if __name__ == "__main__":
    run(main)
