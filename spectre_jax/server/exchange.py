"""What an API gives the server for one HTTP request: the work to do, and how to word the answer."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

from spectre_jax.core.params import SamplingParams
from spectre_jax.frontend.generation import Generation

Json = dict[str, Any]


class Exchange(abc.ABC):
    """A subclass is built from a request's body, off the event loop, and raises `InputError` to refuse it."""

    id: str
    stream: bool
    jobs: list[tuple[list[int], SamplingParams]]
    grammar_after: int | None = None  # the token until which output is free of its schema

    def is_named(self, index: int, rid: str) -> bool:
        """Whether `/abort_request` means this job."""
        return rid == self.id

    @abc.abstractmethod
    def answer(self, generations: Sequence[Generation]) -> Json | list[Json]:
        """The unstreamed answer."""

    @abc.abstractmethod
    def events(self, advanced: Generation, generations: Sequence[Generation]) -> Iterator[Json]:
        """What to stream now that one of the generations has advanced."""
