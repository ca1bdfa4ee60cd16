"""Tokenises and checks prompts."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from spectre_jax.core.errors import InputError, check_int
from spectre_jax.engine.ipc.client import ServedModel

Prompt = str | Sequence[int]
_CUT_SLACK = 64  # more tokens than cutting a text in mid-word can add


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
