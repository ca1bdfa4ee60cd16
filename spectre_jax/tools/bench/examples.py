"""One prompt of a dataset, and how it becomes tokens."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any, Self

from spectre_jax.core.errors import InputError
from spectre_jax.frontend.chat import encode_chat, encode_question
from spectre_jax.weights.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Messages = list[dict[str, Any]]
_SPARE_TOKENS = 32  # SGLang keeps some of the context back, for its drafts among other things.


@dataclasses.dataclass(frozen=True)
class Example:
    prompt: str | Messages
    answer: str | None = None  # GSM8K's final number
    place: str = dataclasses.field(default="", compare=False)  # its file and line
    raw: bool = False  # Its task takes no chat template.
    may_be_cut: bool = False  # Its dataset's rules drop the middle of a prompt that is too long.

    @property
    def messages(self) -> Messages:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def text(self) -> str:
        """Returns the question, which in a conversation is the last turn."""
        return self.messages[-1]["content"]

    def encode(self, tokenizer: Tokenizer, *, raw: bool = False) -> list[int]:
        with self.named():
            if isinstance(self.prompt, str):
                return encode_question(tokenizer, self.prompt, raw=raw or self.raw)
            if raw:
                raise InputError("a conversation needs the chat template, so it can't be raw")
            return encode_chat(tokenizer, self.prompt)

    def cut_to(self, room: int, tokenizer: Tokenizer) -> Self:
        """Cuts the middle out of the prompt until it fits `room` tokens, chat template included."""
        tokens = tokenizer.encode(self.text, add_special_tokens=False)
        kept = min(len(tokens), room)
        text = self.text if kept == len(tokens) else _ends(tokens, kept, tokenizer)
        while kept and (excess := len(encode_question(tokenizer, text)) - room) > 0:
            kept = max(0, kept - excess)
            text = _ends(tokens, kept, tokenizer)
        return self if text == self.text or not text else dataclasses.replace(self, prompt=text)

    def named(self) -> contextlib.AbstractContextManager[None]:
        """Adds the example's file and line to any InputError in the block."""
        return named(self.place)


def fit(examples: Sequence[Example], tokenizer: Tokenizer, context_length: int, new_tokens: int) -> list[Example]:
    """Cuts the examples that may be cut, so that their answers fit too. An answer gets at most half of the context."""
    room = max(context_length - new_tokens - _SPARE_TOKENS, context_length // 2)
    fitted = []
    for example in examples:
        with example.named():
            fitted.append(example.cut_to(room, tokenizer) if example.may_be_cut else example)
    if count := sum(after is not before for before, after in zip(examples, fitted, strict=True)):
        logger.warning("cut the middle out of %d prompt(s), to fit a context of %d tokens", count, context_length)
    return fitted


@contextlib.contextmanager
def named(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}" if place else str(error)) from error


def _ends(tokens: list[int], count: int, tokenizer: Tokenizer) -> str:
    tail = count // 2
    return tokenizer.decode(tokens[: count - tail]) + tokenizer.decode(tokens[len(tokens) - tail :])
