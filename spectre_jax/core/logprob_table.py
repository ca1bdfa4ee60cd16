"""Logprobs as the device gives them. They become Python objects only when read, which is off the engine's thread."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from spectre_jax.core.request import Logprob


class LogprobTable(Sequence[Logprob]):
    """A row of int32 for each position, with every logprob as the bits of a float32.

    A row has the token's own logprob, then an id and a logprob for each alternative, then one for each listed id.
    """

    __slots__ = ("_listed", "_rows")

    def __init__(self, rows: np.ndarray, listed: Sequence[int] = ()) -> None:
        self._rows = rows
        self._listed = listed

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Logprob: ...

    @overload
    def __getitem__(self, index: slice) -> "LogprobTable": ...

    def __getitem__(self, index: int | slice) -> "Logprob | LogprobTable":
        if isinstance(index, slice):
            return LogprobTable(self._rows[index], self._listed)
        return self._read(self._rows[index])

    def __iter__(self) -> Iterator[Logprob]:
        return map(self._read, self._rows)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """Bytes pickle several times faster than a small array."""
        return _from_bytes, (self._rows.tobytes(), self._rows.shape, self._listed)

    @property
    def is_finite(self) -> bool:
        """Tells whether every position's own logprob is a number. A NaN anywhere in a row of logits spoils it."""
        return bool(np.isfinite(self._rows[:, 0].view(np.float32)).all())

    def _read(self, row: np.ndarray) -> Logprob:
        values = row.view(np.float32).tolist()
        listed_at = len(values) - len(self._listed)
        top = zip(row[1:listed_at:2].tolist(), values[2:listed_at:2], strict=True)
        possible = tuple([pair for pair in top if pair[1] > -math.inf])  # The rest is the vocabulary's padding.
        return Logprob(values[0], possible, tuple(zip(self._listed, values[listed_at:], strict=True)))


def _from_bytes(data: bytes, shape: tuple[int, ...], listed: Sequence[int]) -> LogprobTable:
    return LogprobTable(np.frombuffer(data, np.int32).reshape(shape), listed)
