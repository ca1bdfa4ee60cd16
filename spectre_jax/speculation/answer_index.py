"""Recent answers, and a hash table from their n-grams to where each last stood. Both have a fixed size.

Nothing here takes time in proportion to an answer's length. An answer is one flat array, so evicting it frees one
object. Its entries stay in the table until they are overwritten, and a reader checks the tokens that it is pointed to.
"""

import array
import collections
import dataclasses
from typing import NamedTuple

import numpy as np

CAPACITY = 1 << 20  # tokens, of all tenants together
CONTEXT = 32  # tokens that are kept from before an answer
GRAM = 16  # tokens in the longest key
_OVERHEAD = 96  # what an answer's objects weigh, in tokens, so that many short answers are bounded too

# Each position has four keys: the length of an n-gram, and which of `Origin.scopes` it is hashed with.
# Two tokens say little about any answer, but much about one to the same prompt.
_LENGTHS, _SCOPES = (GRAM, 6, 4, 2), [0, 1, 0, 1]
_WEIGHTS = np.random.default_rng(0).integers(0, 2**63, (GRAM, len(_LENGTHS)), np.int64) * 2 + 1
_WEIGHTS *= np.arange(GRAM, 0, -1)[:, None] <= _LENGTHS
_MIXER = 0x2545F4914F6CDD1D

# An entry of the table is an answer's number, a position in it, and more bits of the key's hash.
_NUMBER_BITS, _POSITION_BITS, _CHECK_BITS = 23, 24, 16
_CHECK = (1 << _CHECK_BITS) - 1


class Origin(NamedTuple):
    """What an answer was generated from."""

    tenant: bytes
    scopes: tuple[int, int]  # signed 64-bit hashes: of the tenant, and of the tenant with the prompt
    noise: tuple[float, int] | None  # the temperature and the seed; None if greedy


@dataclasses.dataclass(slots=True)
class Answer:
    origin: Origin
    tokens: "array.array[int]"  # `CONTEXT` of them, and then the output


class AnswerIndex:
    def __init__(self, capacity: int = CAPACITY) -> None:
        self.answers: collections.OrderedDict[int, Answer] = collections.OrderedDict()  # by number, oldest first
        self._capacity = capacity
        self._size = 0
        self._last_number = 0
        self._table = np.zeros(1 << (len(_LENGTHS) * capacity - 1).bit_length(), np.int64)
        # Runs of tokens are hashed together, since a NumPy call costs as much as a hundred keys.
        self._runs = array.array("i")
        self._run_headers: list[tuple[int, int, int, int]] = []  # the new tokens, the first's place, and the scopes

    def open(self, origin: Origin, context: list[int]) -> int:
        """Starts an answer after `CONTEXT` tokens, and returns its number, which is never 0."""
        number = self._last_number = self._last_number % ((1 << _NUMBER_BITS) - 1) + 1
        self.answers[number] = Answer(origin, array.array("i", context))
        self._grow(len(context) + _OVERHEAD)
        return number

    def extend(self, number: int, tokens: list[int]) -> None:
        """Appends to an answer that has not been evicted. Its keys enter the table at the next `update`."""
        answer = self.answers[number]
        start = len(answer.tokens)
        answer.tokens.fromlist(tokens)
        self._runs += answer.tokens[start - GRAM :]
        self._run_headers.append((len(tokens), number << _POSITION_BITS | start, *answer.origin.scopes))
        self._grow(len(tokens))

    def update(self) -> None:
        if not self._run_headers:
            return
        headers, tokens = np.array(self._run_headers, np.int64), np.array(self._runs, np.int64)
        self._runs = array.array("i")
        self._run_headers = []
        counts = headers[:, 0]
        run = np.repeat(np.arange(len(counts)), counts)  # for each new token
        index = np.arange(len(run))
        places = (headers[:, 1] - (np.cumsum(counts) - counts))[run] + index
        grams = tokens[(index + GRAM * run)[:, None] + np.arange(GRAM)]
        slots, checks = self._hash(grams, headers[run, 2:])
        self._table[slots] = places[:, None] << _CHECK_BITS | checks

    def places(self, grams: list[int], scopes: list[int]) -> list[tuple[int, int, int]]:
        """Where texts may have stood before: which text, in which answer, and the position of the token after it.

        For each text, `grams` has its last `GRAM` tokens and `scopes` its two scopes. Hashes collide and answers are
        evicted, so the caller must check the tenant and the tokens.
        """
        self.update()
        slots, checks = self._hash(_matrix(grams, GRAM), _matrix(scopes, 2))
        entries = self._table[slots]
        texts, keys = np.nonzero((entries & _CHECK == checks) & (entries != 0))
        numbers, positions = np.divmod(entries[texts, keys] >> _CHECK_BITS, 1 << _POSITION_BITS)
        return list(zip(texts.tolist(), numbers.tolist(), positions.tolist(), strict=True))

    def clear(self) -> None:
        self.answers.clear()
        self._size = 0

    def _grow(self, tokens: int) -> None:
        self._size += tokens
        while self._size > self._capacity:
            _, oldest = self.answers.popitem(last=False)
            self._size -= len(oldest.tokens) + _OVERHEAD

    def _hash(self, grams: np.ndarray, scopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slots and check bits `[N, keys]` of `grams [N, GRAM]` in `scopes [N, 2]`. Products wrap around."""
        hashes = grams @ _WEIGHTS + scopes[:, _SCOPES]
        hashes = (hashes ^ hashes >> 32) * _MIXER
        return hashes >> 36 & len(self._table) - 1, hashes >> 20 & _CHECK


def _matrix(values: list[int], width: int) -> np.ndarray:
    return np.frombuffer(array.array("q", values), np.int64).reshape(-1, width)
