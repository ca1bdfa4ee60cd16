"""Engine options: the keyword arguments of `LLM`, and the flags of the `spectre` command."""

# ruff: noqa: RUF009 (The calls in the class make fields, not defaults.)

import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from typing import Any, Self

from pydantic import SkipValidation

from spectre_jax.config.model import ROPE_SPELLINGS
from spectre_jax.core.addresses import split_address
from spectre_jax.core.declarations import declarations, option, public_fields, validate
from spectre_jax.core.draft_messages import MAX_WIDTH
from spectre_jax.core.errors import InputError, check_int, check_token
from spectre_jax.core.tree import MAX_CHAIN, MAX_NODES

MODES = ("hybrid", "ordinary", "parallel", "plain")
LOCAL_ALGORITHMS = ("STANDALONE", "EAGLE3", "DFLASH", "DSPARK")
MTP = "NEXTN"  # SGLang's name for the head in the model's own checkpoint. It takes EAGLE for the same.
ALGORITHMS = ("SPECTRE", "NGRAM", *LOCAL_ALGORITHMS, MTP, "EAGLE")
PLACEMENTS = ("auto", "process", "shared")
UNIX_SCHEME = "unix:/"  # A drafter that is our own child process has such an address.

_DTYPES = ("auto", "float32", "bfloat16")
_BACKENDS = ("auto", "pallas", "triton", "xla")
# An override may set these even where config.json leaves them out.
_OPTIONAL = {
    *ROPE_SPELLINGS,
    "rope_theta",
    "head_dim",
    "rms_norm_eps",
    "tie_word_embeddings",
    "norm_topk_prob",
    "eos_token_id",
}

Name = SkipValidation[str | None]  # A path object will do too. Whatever opens it reports a bad one.
Switch = SkipValidation[bool]  # Any truth value will do. One that waives a protection is a strict `bool`.

# Each is a heading of --help. A command takes the flags of whole groups.
_model = functools.partial(option, group="model")
_kernels = functools.partial(option, group="types and kernels", inherited=True)
_devices = functools.partial(option, group="devices and hosts")
_speculation = functools.partial(option, group="speculation")
_shape = functools.partial(option, group="size of drafts (tuned each round, unless given)")
_remote = functools.partial(option, group="remote drafters")
_drafting = functools.partial(option, group="drafting for other servers")
_reuse = functools.partial(option, group="reuse between requests")
_memory = functools.partial(option, group="batching and memory")
_TOKEN: dict[str, Any] = {"metavar": "TOKEN", "parse": check_token, "secret": True}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeculationConfig:
    """What the flags of speculation ask for, once those that imply one another are resolved."""

    enabled: bool
    algorithm: str | None  # as it was asked for; None follows from the draft model
    draft_model: str | None
    drafters: tuple[str, ...]  # the addresses of running drafters
    takes_own_head: bool  # whether the flags leave room for the model's MTP head, should it have one
    runs_own_head: bool  # whether that head is to draft
    shares_devices: bool  # whether the flags put `draft_model` on the target's own devices
    process_flag: str | None  # a flag that makes no sense unless `draft_model` has a process of its own
    verifies_chains: bool  # rather than trees
    draft_tokens: int | None  # γ, if it was given or follows from the length of a chain


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """How to run a model. None picks a default for the hardware."""

    revision: Name = _model(None, "the branch, tag or commit of a Hugging Face id")
    json_model_override_args: SkipValidation[str | dict[str, Any] | None] = _model(
        None, "settings that replace those of config.json, such as rope_scaling", "JSON"
    )
    quantization: str | None = _model(None, "int8 quantizes the weights; FP8 needs no flag", choices=("int8", "fp8"))

    dtype: str = _kernels("auto", "the model's type; auto is bfloat16, but a CPU computes in float32", choices=_DTYPES)
    kv_cache_dtype: str = _kernels("auto", "the KV cache's type; auto is --dtype", choices=("auto", "fp8_e4m3"))
    attention_backend: str = _kernels("auto", "attention's kernels; auto suits the hardware", choices=_BACKENDS)
    moe_runner_backend: str = _kernels("auto", "the kernels of experts and 8-bit weights", choices=_BACKENDS)
    fp8_activations: Switch = _kernels(False, "round an FP8 model's activations to FP8 too, on a GPU")

    tp_size: int = _devices(
        1, "devices to split the model over, on all hosts", ge=1, aliases=("--tensor-parallel-size", "--tp")
    )
    ep_size: int | None = _devices(
        None,
        "groups of devices that hold different experts; 1 splits each by width (default: the fastest)",
        ge=1,
        aliases=("--expert-parallel-size", "--ep"),
    )
    draft_tp_size: int = _devices(1, "devices for the process of --draft-model", ge=1, aliases=("--draft-tp",))
    cuda_graph_collectives: Switch = _devices(False, "capture all-reduces in CUDA graphs too", inherited=True)
    watchdog_timeout: float = _devices(300.0, "exit if a step takes longer than this", "SECONDS", ge=1, inherited=True)
    nnodes: int = _devices(1, "the number of hosts, each of which runs this command", ge=1)
    node_rank: int = _devices(0, "this host's number; 0 leads, and the others follow")
    dist_init_addr: Name = _devices(None, "where the leader listens for hosts: on PORT and PORT + 1", "HOST:PORT")
    dist_token: str | None = _devices(
        None, "the hosts' secret (default: $SPECTRE_DIST_TOKEN, or the API key)", **_TOKEN
    )
    open_dist_port: bool = _devices(False, "let hosts join from beyond loopback with no token")

    draft_model: Name = _speculation(None, "draft with this small model, or EAGLE-3, DFlash or DSpark head", "MODEL")
    speculative_draft_model_path: Name = _speculation(
        None, "--draft-model, always on the target's own devices", "MODEL", aliases=("--speculative-draft-model",)
    )
    speculative_draft_model_quantization: str = _speculation(
        "auto",
        "a drafter's weights; auto is int8 where that is faster",
        choices=("auto", "int8", "unquant"),
        inherited=True,
    )
    speculative_algorithm: str | None = _speculation(
        None,
        "NGRAM drafts by lookup alone, and NEXTN by the model's MTP head (default: the draft model's, or NEXTN)",
        choices=ALGORITHMS,
    )
    draft_placement: str = _speculation(
        "auto", "where --draft-model runs; auto is a process if a device is spare, else shared", choices=PLACEMENTS
    )
    mode: str = _speculation(
        "hybrid", "ordinary waits for drafts, parallel doesn't, plain has none, and hybrid chooses", choices=MODES
    )

    speculative_num_steps: int | None = _shape(None, "the greatest depth of a draft", ge=1, le=MAX_CHAIN)
    speculative_num_draft_tokens: int | None = _shape(None, "positions verified for each request", ge=2, le=MAX_NODES)
    speculative_eagle_topk: int | None = _shape(None, "a node's most children; 1 makes chains", ge=1, le=MAX_CHAIN)
    speculative_branches: int | None = _shape(
        None, "side branches in a draft step; 0 is the paper's method", ge=0, le=MAX_WIDTH - 1
    )

    drafter: SkipValidation[str | Sequence[str] | None] = _remote(
        None, "get drafts from a server that has --draft-port; may be repeated", "HOST:PORT", flag={"action": "append"}
    )
    drafter_tls_ca: Name = _remote(None, "reach drafters by TLS, and trust these certificates", "PEM")
    drafter_plaintext: bool = _remote(False, "allow drafters beyond loopback with no TLS")
    draft_token: str | None = _remote(
        None, "a drafter's secret (default: $SPECTRE_DRAFT_TOKEN, or the API key)", **_TOKEN
    )
    draft_prompt_share: float = _remote(1.0, "the share of each prompt to send to a drafter", ge=0, le=1)
    draft_prompt_cap: int | None = _remote(None, "the most prompt tokens to send (default: all that fit)", ge=2)

    open_draft_port: bool = _drafting(False, "let anyone use --draft-port from beyond loopback, with no token")
    draft_tls_cert: Name = _drafting(None, "the certificate that turns TLS on for --draft-port", "PEM")
    draft_tls_key: Name = _drafting(None, "the private key of that certificate", "PEM")
    draft_priority_steps: int = _drafting(10, "draft steps for each step of this server's own requests", "K", ge=1)
    draft_load_limit: int | None = _drafting(
        None, "refuse to draft above N requests of our own (default: --max-running-requests)", ge=0
    )

    lookup_across_prompts: Switch = _reuse(False, "draft from any earlier output; only for a server with one tenant")
    disable_radix_cache: Switch = _reuse(False, "reuse no other request's KV or output")

    context_length: int | None = _memory(
        None, "the most tokens in a prompt and its answer (default: the model's, if the KV pool holds it)", ge=2
    )
    max_running_requests: int | None = _memory(
        None, "the largest batch; more requests wait (default: up to 16 on a CPU, else 128)", ge=1, inherited=True
    )
    chunked_prefill_size: int | None = _memory(
        None, "prompt tokens in a step (default: 128 on a CPU, 8192 on an H100)", ge=1, inherited=True
    )
    max_total_tokens: int | None = _memory(None, "tokens in the KV pool (default: from the memory at hand)", ge=2)
    max_snapshots: int | None = _memory(
        None, "recurrent states that a hybrid's prefix cache holds (default: from the memory at hand)", ge=0
    )
    page_size: int | None = _memory(
        None, "KV tokens in a page (default: CPU 16, GPU 64, TPU 128)", ge=1, inherited=True
    )
    mem_fraction_static: float | None = _memory(
        None, "the share of a device's memory for weights and KV (default: all that steps leave)", ge=0, le=1
    )

    public = public_fields

    def __post_init__(self) -> None:
        validate(self)
        parse_overrides(self.json_model_override_args)
        if self.lookup_across_prompts and self.disable_radix_cache:
            raise InputError("lookup_across_prompts shares outputs between requests, which disable_radix_cache forbids")
        if not isinstance(self.drafter, Sequence | None):
            raise InputError(f"drafter is HOST:PORT or a list of those, not {self.drafter!r}")
        if path := self.speculative_draft_model_path:
            if self.draft_model not in (None, os.fspath(path)):
                raise InputError("draft_model and speculative_draft_model_path name different models: give only one")
            object.__setattr__(self, "draft_model", os.fspath(path))
        for name in ("attention_backend", "moe_runner_backend"):
            if getattr(self, name) == "triton":  # SGLang's name for its portable kernels. We choose ours.
                object.__setattr__(self, name, "auto")
        if self.speculative_algorithm == "EAGLE" and not self.draft_model:
            object.__setattr__(self, "speculative_algorithm", MTP)
        self._check_hosts()
        self._check_links()
        self._check_speculation()

    @functools.cached_property
    def speculation(self) -> SpeculationConfig:
        algorithm = self.speculative_algorithm
        steps, tokens = self.speculative_num_steps, self.speculative_num_draft_tokens
        if self.speculative_eagle_topk:
            chains = self.speculative_eagle_topk == 1
        elif steps and tokens:
            chains = tokens == steps + 1
        else:  # A size that a chain can have asks for one, and so does having no branches.
            chains = bool(steps or (tokens and tokens <= 1 + MAX_CHAIN) or self.speculative_branches == 0)
        as_in_sglang = self.speculative_draft_model_path or algorithm in LOCAL_ALGORITHMS
        must_share = self.draft_placement == "shared" or as_in_sglang or self.drafter
        process_flags = {
            "--draft-placement process": self.draft_placement == "process",
            "--draft-tp": self.draft_tp_size > 1,
            "--mode parallel": self.mode == "parallel" and not self.drafter,
            "--speculative-algorithm SPECTRE": algorithm == "SPECTRE" and not self.drafter,
        }
        is_papers_method = bool(self.drafter) and self.speculative_branches == 0
        return SpeculationConfig(
            enabled=self.mode != "plain" and bool(self.draft_model or self.drafter or algorithm),
            algorithm=algorithm,
            draft_model=self.draft_model,
            drafters=(self.drafter,) if isinstance(self.drafter, str) else tuple(self.drafter or ()),
            takes_own_head=self.mode != "plain" and not (algorithm or self.draft_model or is_papers_method),
            runs_own_head=self.mode != "plain" and algorithm == MTP,
            shares_devices=bool(self.draft_model and must_share),
            process_flag=next((flag for flag, given in process_flags.items() if given), None),
            verifies_chains=chains,
            draft_tokens=tokens or (steps + 1 if steps and chains else None),
        )

    def for_drafter(self) -> Self:
        """Returns the options of the process in which this target runs its draft model."""
        inherited = {name: getattr(self, name) for name, declared in declarations(self).items() if declared.inherited}
        return type(self)(tp_size=self.draft_tp_size, **inherited)

    def _check_hosts(self) -> None:
        check_int("node_rank", self.node_rank, 0, self.nnodes - 1)
        if self.tp_size % self.nnodes:
            raise InputError(
                f"tp_size ({self.tp_size}) counts the devices of all hosts, so nnodes ({self.nnodes}) must divide it"
            )
        if self.ep_size and self.tp_size % self.ep_size:
            raise InputError(f"ep_size ({self.ep_size}) must divide tp_size ({self.tp_size})")
        if self.dist_init_addr is not None:
            split_address("dist_init_addr", self.dist_init_addr, last_port=65534)  # The next port is used too.
        elif self.nnodes > 1:
            raise InputError("several hosts need dist_init_addr, a HOST:PORT on the host of rank 0")

    def _check_links(self) -> None:
        for address in self.speculation.drafters:
            if not (isinstance(address, str) and address.startswith(UNIX_SCHEME)):
                split_address("a drafter's address", address)
            if self.speculation.drafters.count(address) > 1:
                raise InputError(f"the drafter {address} is given twice")
        if self.drafter_tls_ca is not None and not self.drafter:
            raise InputError("drafter_tls_ca goes with drafter")
        if (self.draft_tls_cert is None) != (self.draft_tls_key is None):
            raise InputError("draft_tls_cert and draft_tls_key go together")

    def _check_speculation(self) -> None:
        algorithm, has_drafter = self.speculative_algorithm, bool(self.draft_model or self.drafter)
        if algorithm in LOCAL_ALGORITHMS and not self.draft_model:
            raise InputError(f"speculative_algorithm {algorithm} needs --speculative-draft-model-path")
        if algorithm in (MTP, "EAGLE") and self.draft_model:
            raise InputError(
                f"speculative_algorithm {algorithm} is for the MTP head in the model's own checkpoint, and takes no "
                "draft model; for an EAGLE-3 head, use EAGLE3"
            )
        if self.draft_placement != "auto" and not self.draft_model:
            raise InputError("draft_placement goes with draft_model")
        if self.speculation.shares_devices and (flag := self.speculation.process_flag):
            why = "beside --drafter" if self.drafter else "with these flags"
            raise InputError(f"{flag} is for a drafter process, and {why} the draft model shares the target's devices")
        if self.draft_tp_size > 1 and not self.draft_model:
            raise InputError("draft_tp_size goes with draft_model; a drafter that runs on its own takes --tp")
        if not has_drafter and (self.mode == "parallel" or (self.mode == "ordinary" and algorithm != MTP)):
            raise InputError(f"mode {self.mode} needs a drafter: give --draft-model or --drafter")
        if algorithm == "SPECTRE" and not has_drafter:
            raise InputError("speculative_algorithm SPECTRE needs a drafter: give --draft-model or --drafter")
        if algorithm == "NGRAM" and has_drafter:
            raise InputError("speculative_algorithm NGRAM takes no drafter; with a drafter, lookup is on already")
        steps, tokens = self.speculative_num_steps, self.speculative_num_draft_tokens
        if steps and tokens and tokens != steps + 1 and self.speculative_eagle_topk == 1:
            raise InputError(f"a chain of {steps} steps makes speculative_num_draft_tokens {steps + 1}, not {tokens}")
        if tokens and tokens > 1 + MAX_CHAIN and (self.speculation.verifies_chains or algorithm == "NGRAM"):
            raise InputError(
                f"these flags draft chains, so speculative_num_draft_tokens is at most {1 + MAX_CHAIN}, not {tokens}"
            )


def parse_overrides(given: object) -> dict[str, Any]:
    try:
        overrides = json.loads(given) if isinstance(given, str) else given
    except json.JSONDecodeError as error:
        raise InputError(f"json_model_override_args is not valid JSON: {error}") from error
    if not isinstance(overrides, dict | None):
        raise InputError(f"json_model_override_args must be a JSON object, not {given!r}")
    return overrides or {}


def apply_overrides(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns config.json with the overrides. One of RoPE works in either spelling, whichever the config uses."""
    if overrides and isinstance(nested := raw.get("text_config"), dict):
        # The language model's keys may be given in text_config, as Qwen's model cards do, or without it.
        outer = {key: value for key, value in overrides.items() if key in raw and key != "text_config"}
        inner = {key: value for key, value in overrides.items() if key not in raw or key in nested}
        return raw | outer | {"text_config": apply_overrides(nested, inner | _nested_overrides(overrides))}
    if unknown := overrides.keys() - raw.keys() - _OPTIONAL:
        raise InputError(f"json_model_override_args sets {min(unknown)}, which this model's config.json does not have")
    result = dict(raw)
    if overrides.keys() & {*ROPE_SPELLINGS, "rope_theta"}:
        for key in reversed(ROPE_SPELLINGS):
            if isinstance(settings := result.get(key), dict):  # These two must outlive the object that holds them.
                lasting = {name: settings[name] for name in ("rope_theta", "partial_rotary_factor") if name in settings}
                result |= lasting | {key: {name: value for name, value in settings.items() if name not in lasting}}
            if overrides.keys() & set(ROPE_SPELLINGS):
                result.pop(key, None)
    return result | overrides


def _nested_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    nested = overrides.get("text_config", {})
    if not isinstance(nested, dict):
        raise InputError(f"json_model_override_args must give text_config as a JSON object, not {nested!r}")
    return nested
