"""The flags that choose a model, and say how to run it."""

import argparse
from collections.abc import Callable
from typing import Any

from spectre_jax.config.options import (
    ALGORITHMS,
    ATTENTION_BACKENDS,
    DTYPES,
    KV_CACHE_DTYPES,
    MODES,
    MOE_BACKENDS,
    PLACEMENTS,
    QUANTIZATIONS,
)


def add_source_flags(add: Callable[..., Any]) -> None:
    add("--revision", help="a branch, tag or commit of a Hugging Face id")
    add("--json-model-override-args", metavar="JSON", help="settings that replace config.json's, such as rope_scaling")
    add("--quantization", choices=QUANTIZATIONS, help="int8 quantizes the weights; an FP8 checkpoint needs no flag")


def add_model_flags(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", "--model-path", required=required, help="a Hugging Face id, or a folder, converted or not")
    add_source_flags(add)
    add("--dtype", choices=DTYPES, help="auto is bfloat16; a CPU keeps such weights, and computes in float32")
    add("--kv-cache-dtype", choices=KV_CACHE_DTYPES, help="auto is --dtype; fp8_e4m3 takes a byte for each value")
    add("--attention-backend", choices=ATTENTION_BACKENDS, help="auto is pallas, or on a CPU its own kernel or xla")
    add("--moe-runner-backend", choices=MOE_BACKENDS, help="for experts and 8-bit weights; auto is as for attention")
    add("--fp8-activations", action="store_true", default=None, help="round an FP8 model's activations too, on a GPU")
    add("--context-length", type=int, metavar="N", help="(default: the model's, if the KV pool holds it)")


def add_ep_flag(add: Callable[..., Any]) -> None:
    add(
        "--ep-size",
        "--expert-parallel-size",
        "--ep",
        type=int,
        metavar="N",
        help="groups of devices that hold different experts; 1 splits each by width (default: the fastest)",
    )


def add_engine_flags(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    add_model_flags(parser, required=required)
    add = parser.add_argument_group("devices and hosts").add_argument
    add(
        "--tp-size",
        "--tensor-parallel-size",
        "--tp",
        type=int,
        metavar="N",
        help="devices to split the model over, on all hosts (default: 1)",
    )
    add_ep_flag(add)
    add("--cuda-graph-collectives", action="store_true", default=None, help="capture all-reduces in CUDA graphs too")
    add("--draft-tp-size", "--draft-tp", type=int, metavar="N", help="the same for a drafter process (default: 1)")
    add("--watchdog-timeout", type=float, metavar="SECONDS", help="that a step may take before we exit (default: 300)")
    add("--nnodes", type=int, metavar="N", help="hosts, each running this command (default: 1)")
    add("--node-rank", type=int, metavar="R", help="this host's number; 0 leads, and the others follow (default: 0)")
    add("--dist-init-addr", metavar="HOST:PORT", help="where the leader listens: on PORT and PORT + 1")
    add("--dist-token", metavar="TOKEN", help="shared by the hosts (default: $SPECTRE_DIST_TOKEN, or the API key)")
    add("--open-dist-port", action="store_true", default=None, help="let hosts join beyond loopback with no token")

    add = parser.add_argument_group("speculation").add_argument
    add_draft_model_flags(add)
    add("--draft-placement", choices=PLACEMENTS, help="auto is a process on a spare device, or else the target's own")
    add("--drafter", action="append", metavar="HOST:PORT", help="use a running drafter; may be given several times")
    add("--drafter-tls-ca", metavar="PEM", help="reach drafters by TLS, and trust these certificates")
    add("--drafter-plaintext", action="store_true", default=None, help="allow drafters beyond loopback with no TLS")
    add(
        "--draft-token",
        metavar="TOKEN",
        help="shared by a drafter and its targets (default: $SPECTRE_DRAFT_TOKEN, or the API key)",
    )
    add("--draft-prompt-share", type=float, metavar="F", help="of a prompt to send to a drafter (default: 1)")
    add("--draft-prompt-cap", type=int, metavar="N", help="the most prompt tokens to send (default: all that fit)")
    add("--mode", choices=MODES, help="(default: hybrid)")
    add_shape_flags(add)

    add = parser.add_argument_group("reuse between requests").add_argument
    add("--lookup-across-prompts", action="store_true", default=None, help="draft from any output: for one tenant only")
    add("--disable-radix-cache", action="store_true", default=None, help="reuse no other request's KV or output")
    add_memory_flags(parser)


def add_draft_model_flags(add: Callable[..., Any]) -> None:
    add("--draft-model", metavar="MODEL", help="a small model, or an EAGLE-3, DFlash or DSpark head")
    add(
        "--speculative-draft-model-path",
        "--speculative-draft-model",
        metavar="MODEL",
        help="the same, and always on the target's devices",
    )
    add("--speculative-algorithm", choices=ALGORITHMS, help="NGRAM is lookup alone; the others follow from the models")


def add_shape_flags(add: Callable[..., Any]) -> None:
    add("--speculative-num-steps", type=int, metavar="N", help="a draft's depth (default: tuned each round)")
    add(
        "--speculative-num-draft-tokens",
        type=int,
        metavar="N",
        help="positions verified for a request (default: tuned)",
    )
    add("--speculative-eagle-topk", type=int, metavar="N", help="the most children of a node; 1 verifies chains")
    add(
        "--speculative-branches", type=int, metavar="N", help="side branches drafted in a step; 0 is the paper's method"
    )


def add_memory_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("batching and memory").add_argument
    add("--max-running-requests", type=int, metavar="N", help="(default: 16 on a CPU, else 128)")
    add("--chunked-prefill-size", type=int, metavar="N", help="prompt tokens a step (default: CPU 128, H100 8192)")
    add("--max-total-tokens", type=int, metavar="N", help="the KV pool's size (default: from the memory at hand)")
    add("--page-size", type=int, metavar="N", help="tokens in a KV page (default: CPU 16, GPU 64, TPU 128)")
    add("--mem-fraction-static", type=float, metavar="F", help="for weights and KV (default: all that steps leave)")
