"""Turns prompts into jobs. A job is a request for the engine, and the text stream that its output goes through."""

import itertools
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import Constraint, SamplingParams, tenant_of
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.engine.ipc.client import ServedModel
from spectre_jax.engine.ipc.messages import NewRequest
from spectre_jax.frontend.chat import Conversation
from spectre_jax.frontend.chat_parser import ChatFormat
from spectre_jax.frontend.prompts import check_ids, encode_prompt, naming_prompt
from spectre_jax.frontend.text_stream import END_THINK, THINK, TextStream
from spectre_jax.frontend.tool_calls import CALL, END_CALL
from spectre_jax.grammar.matcher import check_grammar, is_new_grammar
from spectre_jax.grammar.source import CallSyntax, Marker
from spectre_jax.weights.tokenizer import Tokenizer

_PLAIN_TEXT = ChatFormat(continues=True)
_request_ids = itertools.count(1)


class PreparedPrompt(NamedTuple):
    """A prompt that has been tokenised and checked. It becomes one job for each of its `n` samples."""

    tokens: list[int]
    params: SamplingParams
    chat: ChatFormat = _PLAIN_TEXT

    @property
    def needs_dry_run(self) -> bool:
        """Tells whether making its jobs will wait for the dry run of a new grammar."""
        parts = (self.params.constraint, _call_constraint(self.params, self.chat))
        return any(is_new_grammar(part, tenant_of(self.params)) for part in parts if part)


class Job(NamedTuple):
    request: NewRequest
    stream: TextStream


def prepare_chat(served: ServedModel, conversation: Conversation, params: SamplingParams) -> PreparedPrompt:
    text, chat = conversation.render(served.tokenizer, constrained=bool(params.constraint))
    return PreparedPrompt(encode_prompt(served, text, add_special_tokens=False), params, chat)


def make_jobs(
    served: ServedModel, prompts: Sequence[PreparedPrompt], abandoned: Callable[[], bool] = lambda: False
) -> list[Job]:
    """Makes a job for each sample of each prompt. A grammar's dry run is cut short once `abandoned` returns true."""
    jobs = []
    for index, (tokens, params, chat) in enumerate(prompts):
        with naming_prompt(index, len(prompts)):
            jobs += [make_job(served, tokens, sample, chat, abandoned) for sample in params.samples()]
    return jobs


def make_job(
    served: ServedModel,
    tokens: list[int],
    params: SamplingParams,
    chat: ChatFormat = _PLAIN_TEXT,
    abandoned: Callable[[], bool] = lambda: False,
) -> Job:
    config, tokenizer = served.scheduler_config, served.tokenizer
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


def _grammar(
    tokenizer: Tokenizer, params: SamplingParams, chat: ChatFormat, abandoned: Callable[[], bool]
) -> tuple[str, int | None]:
    """Returns the grammar's source, and the token that ends the thinking if the grammar starts only there."""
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
    """Returns the constraint on calls that the model chooses to make. Forced calls are in the schema of `params`."""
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
