"""Engine options: the keyword arguments of `LLM`, and the flags of the `spectre` command."""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from typing import Any

from spectre_jax.core.draft_messages import MAX_WIDTH
from spectre_jax.core.errors import InputError, check_choice, check_int, check_number, check_token, split_address
from spectre_jax.core.tree import MAX_NODES

MODES = ("hybrid", "ordinary", "parallel", "plain")
LOCAL_ALGORITHMS = ("STANDALONE", "EAGLE3", "DFLASH", "DSPARK")
ALGORITHMS = ("SPECTRE", "NGRAM", *LOCAL_ALGORITHMS)
PLACEMENTS = ("auto", "process", "shared")
DTYPES = ("auto", "float32", "bfloat16")
ATTENTION_BACKENDS = ("auto", "pallas", "triton", "xla")
QUANTIZATIONS = ("int8", "fp8")
KV_CACHE_DTYPES = ("auto", "fp8_e4m3")
MOE_BACKENDS = ("auto", "pallas", "triton", "xla")
UNIX_SCHEME = "unix:/"  # It starts the address of a drafter that is our own child.

_ROPE = ("rope_scaling", "rope_parameters")
# What we read, and a config may leave out.
_OPTIONAL = {*_ROPE, "rope_theta", "head_dim", "rms_norm_eps", "tie_word_embeddings", "norm_topk_prob", "eos_token_id"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None picks a default for the hardware. docs/usage.md describes each option."""

    revision: str | None = None
    json_model_override_args: str | dict[str, Any] | None = None
    quantization: str | None = None
    draft_model: str | None = None
    draft_placement: str = "auto"
    drafter: str | Sequence[str] | None = None
    drafter_tls_ca: str | None = None
    drafter_plaintext: bool = False
    draft_token: str | None = dataclasses.field(default=None, repr=False)
    open_draft_port: bool = False
    draft_tls_cert: str | None = None
    draft_tls_key: str | None = None
    draft_priority_steps: int = 10  # the paper's K
    draft_load_limit: int | None = None
    draft_prompt_share: float = 1.0
    draft_prompt_cap: int | None = None
    mode: str = "hybrid"
    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    speculative_num_steps: int | None = None
    speculative_num_draft_tokens: int | None = None
    speculative_eagle_topk: int | None = None
    speculative_branches: int | None = None
    lookup_across_prompts: bool = False
    disable_radix_cache: bool = False
    watchdog_timeout: float = 300.0  # seconds, as in SGLang
    tp_size: int = 1
    draft_tp_size: int = 1
    ep_size: int | None = None
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: str | None = None
    dist_token: str | None = dataclasses.field(default=None, repr=False)
    open_dist_port: bool = False
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    attention_backend: str = "auto"
    moe_runner_backend: str = "auto"
    fp8_activations: bool = False
    cuda_graph_collectives: bool = False
    context_length: int | None = None
    max_running_requests: int | None = None
    chunked_prefill_size: int | None = None
    max_total_tokens: int | None = None
    page_size: int | None = None
    mem_fraction_static: float | None = None

    def __post_init__(self) -> None:
        parse_overrides(self.json_model_override_args)
        if self.quantization is not None:
            check_choice("quantization", self.quantization, QUANTIZATIONS)
        check_choice("mode", self.mode, MODES)
        check_choice("draft_placement", self.draft_placement, PLACEMENTS)
        check_choice("dtype", self.dtype, DTYPES)
        check_choice("kv_cache_dtype", self.kv_cache_dtype, KV_CACHE_DTYPES)
        check_choice("attention_backend", self.attention_backend, ATTENTION_BACKENDS)
        check_choice("moe_runner_backend", self.moe_runner_backend, MOE_BACKENDS)
        if self.mem_fraction_static is not None:
            check_number("mem_fraction_static", self.mem_fraction_static, 0, 1)
        check_int("tp_size", self.tp_size, 1)
        check_int("draft_tp_size", self.draft_tp_size, 1)
        check_int("draft_priority_steps", self.draft_priority_steps, 1)
        check_number("draft_prompt_share", self.draft_prompt_share, 0, 1)
        check_number("watchdog_timeout", self.watchdog_timeout, 1, math.inf)
        if self.lookup_across_prompts and self.disable_radix_cache:
            raise InputError("lookup_across_prompts shares outputs between requests, which disable_radix_cache forbids")
        self._check_hosts()
        self._check_link()
        for name, *bounds in (
            ("ep_size", 1),
            ("context_length", 2),
            ("max_running_requests", 1),
            ("chunked_prefill_size", 1),
            ("max_total_tokens", 2),
            ("page_size", 1),
            ("draft_load_limit", 0),
            ("draft_prompt_cap", 2),
            ("speculative_num_steps", 1, MAX_NODES - 1),
            ("speculative_num_draft_tokens", 2, MAX_NODES),
            ("speculative_eagle_topk", 1, MAX_NODES - 1),
            ("speculative_branches", 0, MAX_WIDTH - 1),
        ):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), *bounds)

        if self.ep_size and self.tp_size % self.ep_size:
            raise InputError(f"ep_size ({self.ep_size}) must divide tp_size ({self.tp_size})")
        self._check_placement()
        if self.draft_tp_size > 1 and not self.draft_model:
            raise InputError("draft_tp_size goes with draft_model; a drafter that runs on its own takes --tp")
        self._check_speculation()

    def _check_placement(self) -> None:
        if path := self.speculative_draft_model_path:
            if self.draft_model not in (None, os.fspath(path)):
                raise InputError("draft_model and speculative_draft_model_path name different models: give only one")
            object.__setattr__(self, "draft_model", os.fspath(path))
        if self.speculative_algorithm in LOCAL_ALGORITHMS and not self.draft_model:
            raise InputError(f"speculative_algorithm {self.speculative_algorithm} needs --speculative-draft-model-path")
        if self.draft_placement != "auto" and not self.draft_model:
            raise InputError("draft_placement goes with draft_model")
        if self.shares_devices and (flag := self.needs_draft_process):
            reason = "beside --drafter" if self.drafter else "with these flags"
            raise InputError(
                f"{flag} is for a drafter process, and {reason} the draft model shares the target's devices"
            )

    def _check_speculation(self) -> None:
        algorithm, has_drafter = self.speculative_algorithm, bool(self.draft_model or self.drafter)
        if algorithm is not None:
            check_choice("speculative_algorithm", algorithm, ALGORITHMS)
        if self.mode in ("ordinary", "parallel") and not has_drafter:
            raise InputError(f"mode {self.mode} needs a drafter: give --draft-model or --drafter")
        if algorithm == "SPECTRE" and not has_drafter:
            raise InputError("speculative_algorithm SPECTRE needs a drafter: give --draft-model or --drafter")
        if algorithm == "NGRAM" and has_drafter:
            raise InputError("speculative_algorithm NGRAM takes no drafter; with a drafter, lookup is on already")
        steps, tokens = self.speculative_num_steps, self.speculative_num_draft_tokens
        if steps and tokens and tokens != steps + 1 and self.speculative_eagle_topk == 1:
            raise InputError(f"a chain of {steps} steps makes speculative_num_draft_tokens {steps + 1}, not {tokens}")

    def _check_hosts(self) -> None:
        check_int("nnodes", self.nnodes, 1)
        check_token("dist_token", self.dist_token)
        check_int("node_rank", self.node_rank, 0, self.nnodes - 1)
        if self.tp_size % self.nnodes:
            raise InputError(
                f"tp_size ({self.tp_size}) counts the devices of all hosts, so nnodes ({self.nnodes}) must divide it"
            )
        if self.dist_init_addr is not None:
            split_address("dist_init_addr", self.dist_init_addr, last_port=65534)  # The next port is used too.
        elif self.nnodes > 1:
            raise InputError("several hosts need dist_init_addr, a HOST:PORT on the host of rank 0")

    def _check_link(self) -> None:
        if not isinstance(self.drafter, Sequence | None):
            raise InputError(f"drafter is HOST:PORT or a list of those, not {self.drafter!r}")
        for address in self.drafters:
            if not (isinstance(address, str) and address.startswith(UNIX_SCHEME)):
                split_address("a drafter's address", address)
            if self.drafters.count(address) > 1:
                raise InputError(f"the drafter {address} is given twice")
        if self.drafter_tls_ca is not None and not self.drafter:
            raise InputError("drafter_tls_ca goes with drafter")
        if (self.draft_tls_cert is None) != (self.draft_tls_key is None):
            raise InputError("draft_tls_cert and draft_tls_key go together")
        check_token("draft_token", self.draft_token)
        for name in ("drafter_plaintext", "open_draft_port", "open_dist_port"):
            if not isinstance(getattr(self, name), bool):  # The string "false" would waive a protection.
                raise InputError(f"{name} must be True or False, not {getattr(self, name)!r}")

    def public(self) -> dict[str, Any]:
        """Without secrets."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.repr}

    @property
    def drafters(self) -> tuple[str, ...]:
        return (self.drafter,) if isinstance(self.drafter, str) else tuple(self.drafter or ())

    @property
    def shares_devices(self) -> bool:
        """Whether the flags put `draft_model` on the target's own devices."""
        is_sglangs = self.speculative_draft_model_path or self.speculative_algorithm in LOCAL_ALGORITHMS
        return bool(self.draft_model and (self.draft_placement == "shared" or is_sglangs or self.drafter))

    @property
    def needs_draft_process(self) -> str | None:
        """A flag that makes no sense unless `draft_model` has a process of its own."""
        flags = {
            "--draft-placement process": self.draft_placement == "process",
            "--draft-tp": self.draft_tp_size > 1,
            "--mode parallel": self.mode == "parallel" and not self.drafter,
            "--speculative-algorithm SPECTRE": self.speculative_algorithm == "SPECTRE" and not self.drafter,
        }
        return next((flag for flag, given in flags.items() if given), None)

    @property
    def speculates(self) -> bool:
        return self.mode != "plain" and bool(self.draft_model or self.drafter or self.speculative_algorithm)

    @property
    def verifies_chains(self) -> bool:
        """Without `speculative_eagle_topk`, sizes that a chain can have ask for one, and so does having no branches."""
        steps, tokens = self.speculative_num_steps, self.speculative_num_draft_tokens
        if self.speculative_eagle_topk:
            return self.speculative_eagle_topk == 1
        return tokens == steps + 1 if steps and tokens else bool(steps or tokens or self.speculative_branches == 0)

    @property
    def draft_tokens(self) -> int | None:
        """γ, if it was given, or follows from the length of a chain."""
        steps = self.speculative_num_steps
        return self.speculative_num_draft_tokens or (steps + 1 if steps and self.verifies_chains else None)


def parse_overrides(given: object) -> dict[str, Any]:
    try:
        overrides = json.loads(given) if isinstance(given, str) else given
    except json.JSONDecodeError as error:
        raise InputError(f"json_model_override_args is not valid JSON: {error}") from error
    if not isinstance(overrides, dict | None):
        raise InputError(f"json_model_override_args must be a JSON object, not {given!r}")
    return overrides or {}


def apply_overrides(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """An override of RoPE works in either spelling, whichever one the config uses."""
    if unknown := overrides.keys() - raw.keys() - _OPTIONAL:
        raise InputError(f"json_model_override_args sets {min(unknown)}, which this model's config.json does not have")
    result = dict(raw)
    if overrides.keys() & {*_ROPE, "rope_theta"}:
        for key in reversed(_ROPE):
            settings = result.get(key)
            if isinstance(settings, dict) and "rope_theta" in settings:  # It must outlive the object that holds it.
                result[key] = {name: value for name, value in settings.items() if name != "rope_theta"}
                result["rope_theta"] = settings["rope_theta"]
            if overrides.keys() & set(_ROPE):
                result.pop(key, None)
    return result | overrides
