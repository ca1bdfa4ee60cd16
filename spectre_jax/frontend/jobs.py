"""Tokenises and checks a prompt, and makes the engine's request and the text stream for its output."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from spectre_jax.core.errors import InputError, check_int
from spectre_jax.core.params import Constraint, SamplingParams, tenant_of
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.engine.ipc.client import ServedModel
from spectre_jax.engine.ipc.messages import NewRequest
from spectre_jax.frontend.chat import Conversation
from spectre_jax.frontend.chat_parser import ChatFormat
from spectre_jax.frontend.text_stream import END_THINK, THINK, TextStream
from spectre_jax.frontend.tool_calls import CALL, END_CALL
from spectre_jax.grammar.matcher import check_grammar, is_new_grammar
from spectre_jax.grammar.source import CallSyntax, Marker
from spectre_jax.weights.tokenizer import Tokenizer

Prompt = str | Sequence[int]
_CUT_SLACK = 64  # more tokens than cutting a text in mid-word can add

_PLAIN_TEXT = ChatFormat(continues=True)
_request_ids = itertools.count(1)


def encode_prompt(served: ServedModel, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
    """Returns a prompt's token ids. Raises `InputError` if one is invalid, or if they don't fit the context."""
    tokenizer, config = served.tokenizer, served.scheduler_config
    if not isinstance(prompt, str | Sequence):
        raise InputError(f"a prompt is a string or a list of token ids, not {type(prompt).__name__}")
    # Megabytes take seconds to tokenise, and the start of such a text is enough to refuse it.
    cut = 6 * config.context_length
    while isinstance(prompt, str) and cut < len(prompt):
        if len(tokenizer.encode(prompt[:cut])) > config.context_length + _CUT_SLACK:
            raise _too_long(f"over {config.context_length}", config.context_length)
        cut *= 2
    tokens = tokenizer.encode(prompt, add_special_tokens=add_special_tokens) if isinstance(prompt, str) else prompt
    check_length(tokens, config.context_length)
    check_ids(tokens, config.vocab_size)
    return [int(token) for token in tokens]


def check_length(prompt: Sequence[int], context_length: int) -> None:
    if not prompt:
        raise InputError("the prompt is empty")
    if len(prompt) >= context_length:
        raise _too_long(str(len(prompt)), context_length)


def check_ids(tokens: Iterable[Any], vocab_size: int) -> None:
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocab_size:  # The full check is slow for a long prompt.
            check_int("a token id", token, 0, vocab_size - 1)


@contextlib.contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Puts the prompt's index before any `InputError` from the block, if the batch has several prompts."""
    try:
        yield
    except InputError as error:
        if count == 1:
            raise
        raise InputError(f"prompt {index}: {error}") from error


def _too_long(tokens: str, context_length: int) -> InputError:
    """Words the error with Anthropic's phrase, SGLang's and OpenAI's. Clients look for one, and shorten the chat."""
    return InputError(
        f"prompt is too long: the input ({tokens} tokens) is longer than the model's context length, or leaves no room "
        f"for an answer. This model's maximum context length is {context_length} tokens."
    )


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
