"""Our default against `transformers`, plain and assisted, and against llama.cpp if `--gguf` names the same model.

python -m benchmarks.compare_engines --prompts gsm8k_test.jsonl [--gguf model-f16.gguf [--draft-gguf drafter-f16.gguf]]

Every engine has all the cores, and decodes greedily. They take turns on each prompt. Speeds leave out prefill.
"""

import argparse
import collections
import contextlib
import functools
import shutil
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import transformers

from benchmarks.contenders import Contenders
from benchmarks.cpu_limits import Limits
from benchmarks.llama_drafted import DraftedLlama
from benchmarks.script import chosen_prompts, pair_parser, run
from spectre_jax import SamplingParams
from spectre_jax.config.options import EngineOptions
from spectre_jax.engine.build import RunningEngine
from spectre_jax.frontend.chat import encode_question
from spectre_jax.frontend.generation import stream
from spectre_jax.platform.cpu import kernel_threads
from spectre_jax.speculation.proposer import RoundStats

Stamped = list[tuple[int, float]]  # tokens, each with the time at which it came
Generate = Callable[[list[int], int], Stamped]  # takes a prompt and a limit
Decode = Callable[[list[int], int], tuple[str, int, float]]  # gives the whole text, the tokens timed, and their seconds


def stamped_answer(engine: RunningEngine, prompt: list[int], limit: int) -> Stamped:
    stamped: Stamped = []
    for generation in stream(engine, [(prompt, SamplingParams(temperature=0, max_new_tokens=limit))]):
        stamped += [(token, time.monotonic()) for token in generation.output_ids[len(stamped) :]]
    return stamped


def ours(contenders: Contenders, mode: str) -> Generate:
    def generate(prompt: list[int], limit: int) -> Stamped:
        contenders.use(mode, RoundStats())
        return stamped_answer(contenders.target, prompt, limit)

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

    cores = kernel_threads()
    model = Llama(path, n_ctx=1024, n_threads=cores, n_threads_batch=cores, verbose=False)

    def generate(prompt: list[int], limit: int) -> Stamped:
        stamped = []
        for token in model.generate(prompt, temp=0.0, repeat_penalty=1.0):
            stamped.append((token, time.monotonic()))
            if len(stamped) == limit or token == model.token_eos():
                break
        return stamped

    return generate


def _arguments() -> argparse.Namespace:
    parser = pair_parser(__doc__, num_prompts=4, max_new_tokens=96)
    parser.add_argument("--no-transformers", action="store_true", help="it takes most of the time and the memory")
    parser.add_argument("--gguf", help="needs llama-cpp-python")
    parser.add_argument("--draft-gguf", help="needs --gguf, and llama.cpp's llama-speculative-simple")
    parser.add_argument("--llama-speculative", default="llama-speculative-simple", help="where that program is")
    parser.add_argument(
        "--llama-drafts", nargs="+", default=["3"], metavar="N[:P]", help="its --spec-draft-n-max and -p-min"
    )
    args = parser.parse_args()
    if args.draft_gguf and not (args.gguf and shutil.which(args.llama_speculative)):
        parser.error(f"--draft-gguf needs --gguf, and the program {args.llama_speculative}")
    return args


def _engines(args: argparse.Namespace, contenders: Contenders) -> dict[str, Decode]:
    def spell(tokens: list[int]) -> str:
        return contenders.target.tokenizer.decode(tokens, skip_special_tokens=False)

    def timed(generate: Generate, prompt: list[int], limit: int) -> tuple[str, int, float]:
        tokens, times = zip(*generate(prompt, limit), strict=True)
        return spell([*prompt, *tokens]), sum(when > times[0] for when in times), times[-1] - times[0]

    def from_text(llama: DraftedLlama, prompt: list[int], limit: int) -> tuple[str, int, float]:
        return llama.decode(spell(prompt), limit)

    generators = {"ours": ours(contenders, "default"), "ours, plain": ours(contenders, "plain")}
    if args.gguf:
        generators["llama.cpp"] = llama_cpp(args.gguf)
    if not args.no_transformers:
        large, small = (
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            for name in (args.model, args.draft_model)
        )
        generators |= {"transformers": hugging_face(large, None), "transformers, assisted": hugging_face(large, small)}
    engines: dict[str, Decode] = {name: functools.partial(timed, each) for name, each in generators.items()}
    for setting in args.llama_drafts if args.draft_gguf else ():
        llama = DraftedLlama(args.llama_speculative, args.gguf, args.draft_gguf, setting, kernel_threads())
        engines[f"llama.cpp, drafts of {setting}"] = functools.partial(from_text, llama)
    return engines


def _weights(args: argparse.Namespace, contenders: Contenders) -> dict[str, list[np.ndarray]]:
    """Returns views of the memory that each plain step reads. llama.cpp maps its file, so these are its pages."""
    model = contenders.target.model
    weights = {"ours, plain": [np.asarray(each) for each in jax.tree.leaves((model.blocks, model.output_layer))]}
    return weights | ({"llama.cpp": [np.memmap(args.gguf, mode="r")]} if args.gguf else {})


def main() -> bool:
    args = _arguments()
    texts, limits = chosen_prompts(args), Limits()
    options = EngineOptions(draft_model=args.draft_model, context_length=1024)
    with contextlib.ExitStack() as stack:
        contenders = Contenders(args.model, options, stack, needs_process=False)
        target = contenders.target
        print(f"Our drafter {'shares the cores' if target.local_model else 'has a process'}.")
        engines = _engines(args, contenders)
        tokens, matches = collections.Counter[str](), collections.Counter[str]()
        seconds = collections.defaultdict[str, float](float)
        weights, bandwidths = _weights(args, contenders), collections.defaultdict[str, list[float]](list)
        for number, text in enumerate(texts):
            prompt, answers = encode_question(target.tokenizer, text), {}
            for name in list(engines)[:: -1 if number % 2 else 1]:
                answers[name], count, took = engines[name](prompt, args.max_new_tokens)
                tokens[name] += count
                seconds[name] += took
                if name in weights:
                    bandwidths[name].append(limits.bytes_per_second(weights[name]))
                print(f"[{number + 1}/{len(texts)}] {name}: {count / took:.2f} tokens/s", flush=True)
            # llama.cpp's drafting may run past the limit, and doesn't print an end token.
            ends = [target.tokenizer.decode([token], skip_special_tokens=False) for token in target.checkpoint.eos_ids]
            expected = functools.reduce(str.removesuffix, ends, answers["ours"])
            matches.update(name for name, answer in answers.items() if answer.startswith(expected))

    rates = {name: tokens[name] / seconds[name] for name in engines}
    for name, rate in rates.items():
        print(
            f"{name}: {rate:.2f} tokens/s, and ours is {rates['ours'] / rate:.2f}x that | "
            f"{matches[name]} of {len(texts)} answers equal ours"
        )
    if args.gguf:
        print(f"Our plain decoding is {rates['ours, plain'] / rates['llama.cpp']:.2f}x llama.cpp's.")
    for name, buffers in weights.items():
        used, bandwidth = sum(each.nbytes for each in buffers) * rates[name], statistics.median(bandwidths[name])
        print(f"{name}: {used / 1e9:.1f} GB/s, of the {bandwidth / 1e9:.1f} of a loop that only reads the same memory")
    return all(matches[name] == len(texts) for name in engines.keys() & {"ours, plain", "transformers"})


if __name__ == "__main__":
    run(main)
