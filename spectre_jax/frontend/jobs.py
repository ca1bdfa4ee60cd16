"""Makes a request for the engine, and the text stream that its output goes through."""

import itertools
import secrets
from collections.abc import Callable
from typing import NamedTuple

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import Constraint, SamplingParams, tenant_of
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.engine.ipc.client import ServedModel
from spectre_jax.engine.ipc.messages import NewRequest
from spectre_jax.frontend.chat_parser import ChatFormat
from spectre_jax.frontend.prompts import check_ids
from spectre_jax.frontend.text_stream import END_THINK, THINK, TextStream
from spectre_jax.frontend.tool_calls import CALL, END_CALL
from spectre_jax.grammar.matcher import check_grammar, is_new_grammar
from spectre_jax.grammar.source import CallSyntax, Marker
from spectre_jax.weights.tokenizer import Tokenizer

_PLAIN_TEXT = ChatFormat(continues=True)
_request_ids = itertools.count(1)


class Job(NamedTuple):
    request: NewRequest
    stream: TextStream


def make_job(
    served: ServedModel,
    tokens: list[int],
    params: SamplingParams,
    chat: ChatFormat | None = None,
    abandoned: Callable[[], bool] = lambda: False,
) -> Job:
    """`tokens` are from `encode_prompt`. A new grammar takes a while, which is cut short once it is `abandoned`."""
    config, tokenizer, chat = served.scheduler_config, served.tokenizer, chat or _PLAIN_TEXT
    check_ids((*params.stop_token_ids, *params.logit_bias, *params.token_ids_logprob), config.vocab_size)
    stop_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else served.checkpoint.eos_ids)
    seed = secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64
    source = after = None
    if params.constraint and not stop_ids:
        raise InputError(f"{params.constraint.kind} needs a token to end with, so it can't go with ignore_eos")
    if params.constraint or chat.offer.strict:
        source, after = _grammar(tokenizer, params, chat, abandoned)
    request = NewRequest(
        id=next(_request_ids),
        prompt=tokens,
        sampling=SamplingMetadata(params, seed, len(tokens), stop_ids),
        max_len=min(len(tokens) + int(params.max_new_tokens), config.context_length),
        grammar_source=source,
        grammar_after=after,
    )
    return Job(request, _text_stream(tokenizer, tokens, params, chat))


def needs_dry_run(params: SamplingParams, chat: ChatFormat | None) -> bool:
    """Whether `make_job` will wait for a new grammar to be tried."""
    parts = (params.constraint, _call_constraint(params, chat or _PLAIN_TEXT))
    return any(is_new_grammar(part, tenant_of(params)) for part in parts if part)


def _grammar(
    tokenizer: Tokenizer, params: SamplingParams, chat: ChatFormat, abandoned: Callable[[], bool]
) -> tuple[str, int | None]:
    """Its source, and the token until which the output is free of it."""
    after = calls = None
    if chat.thinking == "begun" and (after := tokenizer.token_id(END_THINK)) is None:
        kind = params.constraint.kind if params.constraint else "a strict tool"
        raise InputError(f"{kind} can't follow this model's thinking: {END_THINK} is not a token")
    if inside := _call_constraint(params, chat):
        opening, closing = (Marker(text, tokenizer.token_id(text)) for text in (CALL, END_CALL))
        calls = CallSyntax(inside, opening, closing, chat.several)
    source = check_grammar(
        params.constraint, after_thinking=after is not None, calls=calls, tenant=tenant_of(params), abandoned=abandoned
    )
    return source, after


def _call_constraint(params: SamplingParams, chat: ChatFormat) -> Constraint | None:
    """For the calls that the model may choose to make. Forced ones are in the schema of `params`."""
    if chat.offer.tools and not chat.forced and (params.constraint or chat.offer.strict):
        return chat.offer.constraint
    return None


def _text_stream(tokenizer: Tokenizer, prompt: list[int], params: SamplingParams, chat: ChatFormat) -> TextStream:
    # The parser needs its markers, which some tokenizers count as special.
    markers = (THINK, END_THINK) * (chat.thinking != "off") + (CALL, END_CALL) * bool(chat.offer.tools)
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
