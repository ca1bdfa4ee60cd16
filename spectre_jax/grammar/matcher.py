"""Constrained output: llguidance says which tokens may follow each node of a tree, and the rest are masked."""

import collections
import dataclasses
import functools
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import llguidance
import numpy as np

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import Constraint
from spectre_jax.core.tree import ROOT, TokenTree
from spectre_jax.grammar.dry_run import DryRun, checked_matcher, reason, try_grammar
from spectre_jax.grammar.source import CallSyntax, framed
from spectre_jax.weights.checkpoint import Checkpoint
from spectre_jax.weights.tokenizer import Tokenizer

_T = TypeVar("_T")

MASK_SECONDS = 0.025  # the CPU time that a grammar's masks may take on average. Most take under a millisecond.
_MOST_CREDIT_SECONDS = 1.0


class _Memo(Generic[_T]):
    """An LRU cache that makes each result once. A thread waits only for those that ask for the same key."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._results = collections.OrderedDict[Hashable, _T]()
        self._turns = weakref.WeakValueDictionary[Hashable, threading.Semaphore]()
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._results

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        with self._lock:
            turn = self._turns.setdefault(key, threading.Semaphore())
        with turn:
            with self._lock:
                if key in self._results:
                    self._results.move_to_end(key)
                    return self._results[key]
            result = make()
            with self._lock:
                self._results[key] = result
                if len(self._results) > self._size:
                    self._results.popitem(last=False)
            return result


_dry_runs = _Memo[DryRun](256)


@dataclasses.dataclass
class _Compiled:
    """A compiled grammar and its budget of CPU time, which all of a tenant's requests with that grammar share."""

    start: llguidance.LLMatcher  # only ever copied
    # Every request waits for each mask, and llguidance's own limits let an ambiguous grammar's take seconds.
    credit: float = _MOST_CREDIT_SECONDS

    def charge(self, seconds: float) -> bool:
        """Charges the time of one mask, and tells whether the grammar is still within its budget."""
        self.credit = min(max(0.0, self.credit) + MASK_SECONDS - seconds, _MOST_CREDIT_SECONDS)
        return self.credit >= 0


def check_grammar(
    constraint: Constraint | None,
    *,
    after_thinking: bool = False,
    calls: CallSyntax | None = None,
    tenant: bytes = b"",
    abandoned: Callable[[], bool] = lambda: False,
) -> str:
    """Gives each new part of a grammar a dry run, and returns the source for `Grammars.load` or raises `InputError`.

    Tenants share no results, or the time that this takes would tell one of another's schemas.
    """

    def checked(part: Constraint) -> str:
        result = _dry_runs.get((tenant, part), lambda: try_grammar(part, abandoned))
        if result.error:
            raise InputError(result.error)
        return result.source

    answer = checked(constraint) if constraint else None
    return framed(answer, after_thinking=after_thinking, calls=calls, call=checked(calls.inside) if calls else "")


def is_new_grammar(constraint: Constraint, tenant: bytes) -> bool:
    """Tells whether `check_grammar` would have to wait for a dry run."""
    return (tenant, constraint) not in _dry_runs


class Grammars:
    """Compiles grammars for one vocabulary, each of them once for each tenant."""

    def __init__(self, tokenizer: Tokenizer, checkpoint: Checkpoint) -> None:
        """This holds the GIL for up to half a second, so call it before serving starts."""
        self._compiled = _Memo[_Compiled | str](64)  # or why this vocabulary can't follow the grammar
        self._tokenizer: llguidance.LLTokenizer | str  # or why there is none
        size = max(tokenizer.vocab_size, checkpoint.config.vocab_size)  # Either may have tokens that the other lacks.
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer.definition, size, sorted(checkpoint.eos_ids) or None)
        except ValueError as error:
            self._tokenizer = str(error)

    def is_compiled(self, source: str, tenant: bytes) -> bool:
        return (tenant, source) in self._compiled

    def load(
        self, source: str, *, stop_ids: frozenset[int], after: int | None = None, tenant: bytes = b""
    ) -> "MatcherGrammar":
        """Returns one request's grammar. It applies from the token `after` on, and ends with one of `stop_ids`."""
        tokenizer = self._tokenizer
        if isinstance(tokenizer, str):
            raise InputError(f"constrained output doesn't work with this model's tokenizer: {tokenizer}")
        compiled = self._compiled.get((tenant, source), lambda: _compile(tokenizer, source))
        if isinstance(compiled, str):
            raise InputError(compiled)
        return MatcherGrammar(compiled, tokenizer, stop_ids, after)


def _compile(tokenizer: llguidance.LLTokenizer, source: str) -> _Compiled | str:
    try:
        return _Compiled(checked_matcher(tokenizer, source, "the grammar"))
    except InputError as error:
        return str(error)


@functools.lru_cache(maxsize=16)
def _mask_without(tokens: frozenset[int], vocab_size: int) -> np.ndarray:
    allowed = np.arange(-(-vocab_size // 32) * 32) < vocab_size
    allowed[list(tokens)] = False
    return np.packbits(allowed, bitorder="little").view(np.uint32)


class MatcherGrammar:
    """Follows one request's output through its grammar. It implements `core.request.Grammar`."""

    def __init__(
        self, compiled: _Compiled, tokenizer: llguidance.LLTokenizer, stop_ids: frozenset[int], after: int | None
    ) -> None:
        self._compiled = compiled
        self._matcher = compiled.start.deep_copy()
        self._eos_ids, self._stop_ids = tokenizer.eos_tokens, stop_ids
        # An output that ended before the document began would have no answer.
        self._mask_before = _mask_without(stop_ids - {after}, tokenizer.vocab_size)
        self._after = after  # None once that token has come
        self._seen = 0  # how many of the output's tokens have been read
        self._document: list[int] = []  # the output's tokens that the matcher has taken
        self._failures: dict[tuple[int, ...], str] = {}

    def masks(self, output: list[int], tree: TokenTree) -> dict[int, np.ndarray]:
        for token in output[self._seen :]:
            if self._after is None:
                self._matcher.consume_token(token)
                self._document.append(token)
            elif token == self._after:
                self._after = None
        self._seen, self._failures = len(output), {}
        masks: dict[int, np.ndarray] = {}

        def visit(node: int, path: tuple[int, ...], taken: tuple[int, ...] | None) -> None:
            """`taken` is the part of `path` that belongs to the document, or None before the document starts."""
            if taken is None:
                mask = self._mask_before
            else:
                started = time.thread_time()
                mask = self._mask()
                if not self._compiled.charge(time.thread_time() - started):
                    self._failures[path] = f"it needs more than {MASK_SECONDS * 1e3:g} ms for each token"
                    return
                if self._matcher.is_error():
                    self._failures[path] = reason(self._matcher)
                    return
            masks[node] = mask
            for child in (child for child, parent in enumerate(tree.parents) if parent == node):
                token = tree.tokens[child]
                if token in self._stop_ids or not mask[token // 32] >> token % 32 & 1:
                    continue
                if taken is None:
                    visit(child, (*path, token), () if token == self._after else None)
                else:
                    self._matcher.consume_token(token)
                    visit(child, (*path, token), (*taken, token))
                    # A matcher never leaves an error, which must not fail a request that goes another way.
                    if self._matcher.is_error() or not self._matcher.rollback(1):
                        self._matcher = self._compiled.start.deep_copy()
                        self._matcher.consume_tokens([*self._document, *taken])

        visit(ROOT, (), () if self._after is None else None)
        return masks

    def failure(self, tokens: list[int]) -> InputError | None:
        why = self._failures.get(tuple(tokens[:-1]))
        return None if why is None else InputError(f"the schema or grammar is too complex to follow: {why}")

    def _mask(self) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
        for token in self._eos_ids:
            mask[token // 32] &= ~np.uint32(1 << token % 32)
        for token in self._stop_ids if self._matcher.is_accepting() else ():
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask
