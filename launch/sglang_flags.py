"""Lets `spectre serve` take a command line that was written for SGLang, or for its SPECTRE branch (the reference).

Each flag that we don't have under the same name is translated, dropped with a note, or refused with what to do instead.
"""

import argparse
import functools
import logging
import re
import socket
from typing import NamedTuple

from spectre_jax.core.errors import InputError
from spectre_jax.transport.ports import host_port

logger = logging.getLogger("spectre_jax.serve")

_DEFAULT_PORT = 30009
_SAME_MACHINE = (None, "127.0.0.1", "0.0.0.0", "localhost", "::1")
_BY_THRESHOLD = "the measured threshold r* decides when to wait for drafts, and --mode ordinary or parallel pins that"
_NOT_NEEDED = {
    "spectre_reject_interval": "a drafter that refuses work is tried again with back-off; see its --draft-load-limit",
    "spectre_no_draft_ratio": "measured step times decide when to decode plainly, and --mode plain pins that",
    "spectre_retry_fail_ratio": _BY_THRESHOLD,
    "spectre_retry_min_count": _BY_THRESHOLD,
}


class Rule(NamedTuple):
    pattern: str  # for the start of "--flag value", up to the end of a word
    why: str = ""
    ours: str | None = None  # what takes the place of the part that matched
    refused: bool = False


def _becomes(pattern: str, ours: str, why: str = "") -> Rule:
    return Rule(pattern, why, ours)


_no_effect = Rule
_refused = functools.partial(Rule, refused=True)
_DP = "--(dp|dp-size|data-parallel-size)"
_PP = "--(pp|pp-size|pipeline-parallel-size)"
_KERNELS = "kernels are checked and chosen at start-up"

# The first that matches counts. docs/migration.md has a row for each group.
RULES = (
    # Other spellings. SGLang takes any abbreviation, and these are the ones in its guides.
    _becomes("--mem-frac(tion)?", "--mem-fraction-static"),
    _becomes("--speculative-algo", "--speculative-algorithm"),
    _becomes("--speculative-draft(-path)?", "--speculative-draft-model-path"),
    _becomes("--(dist-init|nccl-init(-addr)?)", "--dist-init-addr"),
    _becomes("--chunked-prefill", "--chunked-prefill-size"),
    _becomes("--dtype float", "--dtype float32"),
    _becomes("--tool-call-parser qwen3", "--tool-call-parser qwen3_coder"),
    # Logs
    _becomes("--log-level warn", "--log-level warning"),
    _becomes("--log-level-http (info|debug)", "--access-log"),
    _becomes("--log-requests", "--access-log", "prompts and answers are never logged"),
    _no_effect("--log-level-http|--log-requests-.*?", "--access-log logs each request, without its text"),
    _no_effect("--decode-log-interval", "statistics are logged by time, not by steps: see --log-interval SECONDS"),
    # Parallelism
    _no_effect(f"({_DP}|{_PP}) 1|--base-gpu-id 0", "that is the default"),
    _refused(
        f"{_DP}|--load-balance-method",
        "start one `spectre serve` for each replica behind sglang-router; they can share one --drafter",
    ),
    _refused(_PP, "there is no pipeline parallelism: split the model with --tp, and over hosts with --nnodes"),
    _no_effect("--enable-dp-(attention|lm-head)|--moe-dense-tp-size", "attention and dense layers are split by --tp"),
    _no_effect(
        "--enable-(ep|deepep)-moe|--moe-a2a-backend|--deepep-.*?|--enable-eplb|--eplb-.*?|--ep-(num|dispatch)-.*?",
        "experts are split in the cheapest way, unless --ep-size pins it",
    ),
    _refused("--disaggregation-.*?", "each server does both prefill and decoding: start plain replicas"),
    _no_effect("--device (cuda|tpu|auto)", "JAX uses the accelerator that it finds"),
    _refused("--device", "we run on NVIDIA GPUs, TPUs and CPUs; JAX_PLATFORMS=cpu asks for the last"),
    _refused("--base-gpu-id|--gpu-id-step", "choose the cards with CUDA_VISIBLE_DEVICES"),
    # Kernels and compiling
    _refused(
        "--attention-backend dual_chunk_flash_attn",
        "dual chunk attention is not supported: use the model's own config.json, and its native context or YaRN",
    ),
    _no_effect(
        r"--attention-backend (fa\d?|flash\w+|trtllm\w+|aiter|wave|ascend|intel\w+|\w*native|flex_attention)", _KERNELS
    ),
    _no_effect(r"--moe-runner-backend (flashinfer\w+|deep_gemm|cutlass|triton_kernel|aiter|marlin)", _KERNELS),
    _no_effect(r"--(prefill|decode|speculative-draft|mm)-attention-backend|--speculative-attention-mode", _KERNELS),
    _no_effect(
        r"--(sampling|fp8-gemm|fp4-gemm|speculative-moe-runner)-backend|--enable-(flashinfer|aiter)-.*?", _KERNELS
    ),
    _no_effect(
        "--cuda-graph-(max-)?bs.*?|--(disable|enable|enforce)-(piecewise-)?cuda-graph.*?|--piecewise-cuda-graph-.*?"
        "|--enable-torch-compile|--torch-compile-max-bs",
        "XLA compiles every batch size up to --max-running-requests at start-up",
    ),
    _no_effect(
        "--disable-custom-all-reduce|--enable-(symm-mem|nccl-nvls|p2p-check)|--nccl-port", "XLA runs collectives"
    ),
    _no_effect("--skip-server-warmup", "every program is compiled before /health answers 200"),
    # Scheduling and caches
    _no_effect("--chunked-prefill-size -1", "prefill is always chunked, and a larger size makes fewer chunks"),
    _no_effect("--max-prefill-tokens", "--chunked-prefill-size bounds the prompt tokens in a step"),
    _no_effect(
        "--schedule-(policy|conservativeness)|--disable-overlap-schedule|--enable-(mixed-chunk|\\w+-batch-overlap)"
        "|--num-continuous-decode-steps|--stream-interval|--dist-timeout|--tokenizer-worker-num",
        "it tunes SGLang's own scheduler",
    ),
    _no_effect("--enable-hierarchical-cache|--hicache-.*?", "the KV cache stays in the device's memory"),
    _no_effect("--kv-cache-dtype (bf16|bfloat16)", "the KV cache follows --dtype"),
    _refused(r"--kv-cache-dtype (fp8_e5m2|fp4\w+)", "use fp8_e4m3"),
    # Models
    _no_effect("--trust-remote-code", "no code from a checkpoint is ever run"),
    _no_effect("--load-format (auto|safetensors)|--model-loader-extra-config", "safetensors are read in parallel"),
    _refused("--load-format", "safetensors load as they are, and `spectre convert` takes PyTorch files"),
    _refused("--download-dir", "set HF_HUB_CACHE to that folder"),
    _refused("--tokenizer-path", "put the tokenizer's files in the model's folder"),
    _refused("--dtype (half|float16)", "use bfloat16"),
    _refused(
        r"--quantization (awq\w*|gptq\w*|modelopt\w*|w\d\w+|moe_wna16|compressed-tensors|gguf|bitsandbytes|mxfp4)",
        "use the model's original release or its FP8 one, or --quantization int8",
    ),
    _refused("--enable-lora|--lora-.*?|--max-lora.*?", "merge the adapter into the weights, and serve those"),
    _no_effect(
        "--mamba-.*?|--max-mamba-cache-size|--enable-(int8-mamba|linear-replayssm).*?|--hybrid-cache-.*?",
        "a running request has one float32 state, and the prefix cache sizes its own pool of them",
    ),
    _no_effect("--linear-attn-.*?", _KERNELS),
    _no_effect("--language-(model-)?only", "a vision tower is never loaded"),
    _refused("--is-embedding", "only text generation is served: keep SGLang for embeddings"),
    # The API
    _no_effect("--(tool-call|reasoning)-parser auto", "the chat template decides already"),
    _no_effect("--grammar-backend", "llguidance constrains the output"),
    _no_effect("--enable-cache-report", "usage always has the cached tokens"),
    _no_effect("--random-seed", "give each request a seed"),
    _refused(
        "--enable-deterministic-inference|--rl-on-policy-target",
        "our kernels aren't batch-invariant, so a batch's shape can decide between two tokens that nearly tie. "
        "A request's seed fixes everything else",
    ),
    _refused("--allow-auto-truncate", "a prompt past the context gets a 400, so shorten it in the client"),
    _refused("--ssl-.*?", "put a proxy that ends TLS in front of the server"),
    _refused("--config", "give the file's settings as flags"),
)


class Translation(NamedTuple):
    arguments: list[str]
    notes: list[str]
    refusals: list[str]


def translate(arguments: list[str]) -> Translation:
    """Applies the rules to a command that has only flags: whatever follows one, up to the next, is its value."""
    result = Translation([], [], [])
    for words in _by_flag(arguments):
        flag, equals, value = words[0].partition("=")
        spelled = [flag, value] if equals else words
        for rule in RULES:
            if match := re.match(f"({rule.pattern})(?= |$)", " ".join(spelled)):
                _apply(rule, match[0], spelled, result)
                break
        else:
            result.arguments.extend(words)
    return result


def _apply(rule: Rule, matched: str, words: list[str], result: Translation) -> None:
    """Adds a rule's outcome to `result`. Messages repeat only the part that matched, since the rest may be a secret."""
    if rule.refused:
        result.refusals.append(f"{matched} is not supported: {rule.why}")
    elif rule.ours:
        result.arguments.extend([*rule.ours.split(), *words[len(matched.split()) :]])
        if rule.why:
            result.notes.append(f"{matched} is taken as {rule.ours}: {rule.why}")
    else:
        result.notes.append(f"{matched} has no effect: {rule.why}")


def _by_flag(arguments: list[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for word in arguments:
        if word.startswith("--") or word == "-h" or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def add_sglang_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("accepted for SGLang's command lines").add_argument
    reasoning, calls = ("qwen3", "qwen3-thinking", "deepseek-r1"), ("qwen", "qwen25", "hermes", "qwen3_coder")
    add("--reasoning-parser", choices=reasoning, help="no effect: thinking is always told apart from the answer")
    add("--tool-call-parser", choices=calls, help="no effect: tool calls are always parsed")
    add("--enable-metrics", action="store_true", help="no effect: /metrics is always on")
    add("--spectre-role", choices=("target", "draft"), help="which side of the link the next two flags describe")
    add("--spectre-zmq-addr", metavar="HOST", help="on a target, the host in --drafter")
    add("--spectre-zmq-port", type=int, metavar="PORT", help=f"the drafter's port (default: {_DEFAULT_PORT})")
    add("--spectre-max-batch-size", type=int, metavar="N", help="on a drafter, the same as --draft-load-limit")
    add("--spectre-draft-priority", action="store_true", help="no effect: drafting always has priority")
    add("--spectre-max-draft-priority-steps", type=int, metavar="K", help="the same as --draft-priority-steps")
    for name, why in _NOT_NEEDED.items():
        add(_flag(name), type=float, metavar="X", help=f"no effect: {why}")


def adopt_reference_flags(args: argparse.Namespace) -> None:
    """Sets our own flags from the `--spectre-*` ones, and warns of those that have no effect."""

    def adopt(ours: str, value: object, theirs: str) -> None:
        if value is not None:
            if getattr(args, ours) not in (None, value):
                raise InputError(f"{_flag(theirs)} and {_flag(ours)} disagree: give only one")
            setattr(args, ours, value)

    def ignore(name: str, why: str) -> None:
        if getattr(args, name) is not None:
            logger.warning("%s has no effect: %s", _flag(name), why)

    role, host, port = args.spectre_role, args.spectre_zmq_addr, args.spectre_zmq_port
    if not role and (host or port is not None):
        raise InputError(
            "--spectre-zmq-addr and --spectre-zmq-port need --spectre-role; "
            "our own flags are --draft-port on the drafter, and --drafter HOST:PORT on the target"
        )
    port = _DEFAULT_PORT if port is None else port
    if role == "target" and (host or args.spectre_zmq_port is not None or not args.drafter):
        dialled = "127.0.0.1" if host in (None, "0.0.0.0") else host
        adopt("drafter", [host_port(dialled, port)], "spectre_zmq_port")
        if host not in _SAME_MACHINE and _is_own_address(host):
            logger.warning(
                "--spectre-zmq-addr %s is this machine, so this target dials itself, and decodes plainly unless "
                "the drafter is here too. %s",
                host,
                _two_machines(port),
            )
    elif role == "draft":
        if args.spectre_zmq_port is not None or args.draft_port is None:
            adopt("draft_port", port, "spectre_zmq_port")
        if host not in _SAME_MACHINE:
            ignore("spectre_zmq_addr", f"a drafter dials nobody. {_two_machines(args.draft_port)}")
    if args.draft_port is None:
        ignore("spectre_max_batch_size", _NOT_NEEDED["spectre_no_draft_ratio"])
    else:
        adopt("draft_load_limit", args.spectre_max_batch_size, "spectre_max_batch_size")
    if role == "draft" and args.speculative_algorithm == "SPECTRE":
        args.speculative_algorithm = None
    # The reference's 0 means a number of its own choosing.
    adopt("draft_priority_steps", args.spectre_max_draft_priority_steps or None, "spectre_max_draft_priority_steps")
    for name, why in _NOT_NEEDED.items():
        ignore(name, why)


def _two_machines(port: int) -> str:
    return (
        "In the reference the drafter dials the target, and here the target dials the drafter. On two machines, "
        f"replace --spectre-role and --spectre-zmq-*: run `spectre serve --model SMALL --draft-host 0.0.0.0 "
        f"--draft-port {port}` on the drafter's, and `spectre serve --model LARGE --drafter DRAFTER_HOST:{port}` "
        "on the target's. Give both the same SPECTRE_DRAFT_TOKEN, and the target --drafter-tls-ca or "
        "--drafter-plaintext"
    )


def _is_own_address(host: str) -> bool:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as unconnected:
        try:
            unconnected.bind((host, 0))
        except OSError:
            return False
    return True


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
