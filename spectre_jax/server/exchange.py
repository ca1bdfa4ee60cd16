"""What an API gives the server for one HTTP request: the work to do, and how to word the answer."""

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from spectre_jax.core.errors import SpectreError
from spectre_jax.core.params import SamplingParams
from spectre_jax.frontend.chat_parser import ChatFormat
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.errors import error_body

Json = dict[str, Any]


class Exchange(abc.ABC):
    """A subclass is built from a request's body, off the event loop, and raises `InputError` to refuse it.

    Each prompt has `n` generations, one after another. In what it words, an iterator may stand for a long list.
    """

    names_events: ClassVar[bool] = False
    is_cumulative: ClassVar[bool] = False  # whether each event repeats the whole answer
    id: str
    stream: bool
    prompts: list[tuple[list[int], SamplingParams]]
    chat: ChatFormat | None = None

    @functools.cached_property
    def size(self) -> int:
        return sum(params.n for _, params in self.prompts)

    def is_named(self, index: int, rid: str) -> bool:
        """Whether `/abort_request` means this generation."""
        return rid == self.id

    @abc.abstractmethod
    def answer(self, generations: Sequence[Generation]) -> Json | list[Json]:
        """The unstreamed answer."""

    @abc.abstractmethod
    def events(self, advanced: Generation, generations: Sequence[Generation]) -> Iterator[Json]:
        """What to stream now that one of the generations has advanced."""

    def error_event(self, error: SpectreError) -> Json:
        return error_body(error)
