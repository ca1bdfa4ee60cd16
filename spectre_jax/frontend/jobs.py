"""Makes a request for the engine, and the text stream that its output goes through."""

import itertools
import secrets
from collections.abc import Callable
from typing import NamedTuple

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import Constraint, SamplingParams
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.engine.client import ServedModel
from spectre_jax.engine.messages import NewRequest
from spectre_jax.frontend.chat_parser import ChatFormat
from spectre_jax.frontend.prompts import check_ids
from spectre_jax.frontend.text_stream import TextStream
from spectre_jax.frontend.thinking import END_THINK, THINK
from spectre_jax.frontend.tool_calls import CALL, END_CALL
from spectre_jax.sampling.grammar import check_grammar
from spectre_jax.sampling.grammar_source import CallSyntax
from spectre_jax.weights.tokenizer import Tokenizer

_PLAIN_TEXT = ChatFormat(continues=True)
_request_ids = itertools.count(1)


class Job(NamedTuple):
    request: NewRequest
    stream: TextStream


def make_job(
    deployment: ServedModel,
    tokens: list[int],
    params: SamplingParams,
    chat: ChatFormat | None = None,
    abandoned: Callable[[], bool] = lambda: False,
) -> Job:
    """`tokens` are from `encode_prompt`. A new grammar takes a while, which is cut short once it is `abandoned`."""
    config, tokenizer, chat = deployment.scheduler_config, deployment.tokenizer, chat or _PLAIN_TEXT
    check_ids((*params.stop_token_ids, *params.logit_bias, *params.token_ids_logprob), config.vocab_size)
    stop_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else deployment.checkpoint.eos_ids)
    seed = secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64
    source = after = None
    if constraint := params.constraint:
        if not stop_ids:
            raise InputError(f"{constraint.kind} needs a token to end with, so it can't go with ignore_eos")
        source, after = _grammar(tokenizer, constraint, chat, abandoned)
    request = NewRequest(
        id=next(_request_ids),
        prompt=tokens,
        sampling=SamplingMetadata(params, seed, len(tokens), stop_ids),
        max_len=min(len(tokens) + int(params.max_new_tokens), config.context_length),
        grammar_source=source,
        grammar_after=after,
    )
    return Job(request, _text_stream(tokenizer, tokens, params, chat))


def _grammar(
    tokenizer: Tokenizer, constraint: Constraint, chat: ChatFormat, abandoned: Callable[[], bool]
) -> tuple[str, int | None]:
    """Its source, and the token until which the output is free of it."""
    after = calls = None
    if chat.thinking == "begun" and (after := tokenizer.token_id(END_THINK)) is None:
        raise InputError(f"{constraint.kind} can't follow this model's thinking: {END_THINK} is not a token")
    if chat.tools and not chat.forced:
        opening, closing = (tokenizer.token_id(marker) or marker for marker in (CALL, END_CALL))
        calls = CallSyntax(tuple(chat.tools), opening, closing, chat.several)
    return check_grammar(constraint, after_thinking=after is not None, calls=calls, abandoned=abandoned), after


def _text_stream(tokenizer: Tokenizer, prompt: list[int], params: SamplingParams, chat: ChatFormat) -> TextStream:
    # The parser needs its markers, which some tokenizers count as special.
    markers = (THINK, END_THINK) * (chat.thinking != "off") + (CALL, END_CALL) * bool(chat.tools)
    shown = {token for token in map(tokenizer.token_id, markers) if token is not None}
    return TextStream(
        tokenizer.decode,
        params.stop,
        prompt if chat.continues else (),  # A new turn's first word has no space before it.
        special=tokenizer.special_texts,
        shown=shown if params.skip_special_tokens else tokenizer.special_texts,
        thinking=chat.thinking,
        keeps_stop=params.no_stop_trim,
    )
