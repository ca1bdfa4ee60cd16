"""What the Python API returns."""

import dataclasses

from spectre_jax.core.request import FIRST_WEIGHT_VERSION, FinishReason, Logprob


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """One answer to one prompt."""

    text: str  # without the stop string or stop token
    output_ids: list[int]  # with the token that stopped it
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int  # prompt tokens whose KV was reused
    spec_verify_ct: int  # passes of the target after prefill
    logprobs: list[Logprob] | None = None  # for each of `output_ids`, if they were asked for
    prompt_ids: list[int] = dataclasses.field(default_factory=list, repr=False)
    # For each of `prompt_ids[logprob_start_len:]`, if they were asked for. The first is None, as in SGLang.
    prompt_logprobs: list[Logprob | None] | None = None
    weight_version: str = FIRST_WEIGHT_VERSION
    # The parts of `text`, which only `chat` fills in.
    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
