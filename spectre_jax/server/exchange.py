"""What an API gives the server for one HTTP request: the work to do, and how to word the answer."""

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from spectre_jax.core.errors import SpectreError
from spectre_jax.core.params import SamplingParams
from spectre_jax.frontend.chat_parser import ChatFormat
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.errors import error_body

Json = dict[str, Any]


class Name(NamedTuple):
    """What `/abort_request` was given."""

    id: str
    salt: str | None  # under which a client chose it. None matches only the ids that the server made.


class Exchange(abc.ABC):
    """A subclass is built from a request's body, off the event loop, and raises `InputError` to refuse it.

    Each prompt has `n` generations, one after another. In what it words, an iterator may stand for a long list.
    """

    names_events: ClassVar[bool] = False
    is_cumulative: ClassVar[bool] = False  # whether each event repeats the whole answer
    id: str
    rid: str | None = None  # the client's own name for it, which may also be its `id`
    stream: bool
    prompts: list[tuple[list[int], SamplingParams]]
    chat: ChatFormat | None = None

    @functools.cached_property
    def size(self) -> int:
        return sum(params.n for _, params in self.prompts)

    def is_named(self, index: int, name: Name, params: SamplingParams) -> bool:
        """Whether `/abort_request` means this generation, which has those `params`."""
        made, chosen = self._names(index)
        return name.id in made or (name.id in chosen and name.salt == (params.cache_salt or ""))

    def _names(self, index: int) -> tuple[Sequence[str], Sequence[str]]:
        """A generation's ids that the server made, which nobody can guess, and those that the client chose."""
        return [self.id] * (self.id != self.rid), [self.rid] if self.rid else []

    @abc.abstractmethod
    def answer(self, generations: Sequence[Generation]) -> Json | list[Json]:
        """The unstreamed answer."""

    @abc.abstractmethod
    def events(self, advanced: Generation, generations: Sequence[Generation]) -> Iterator[Json]:
        """What to stream now that one of the generations has advanced."""

    def error_event(self, error: SpectreError) -> Json:
        return error_body(error)
