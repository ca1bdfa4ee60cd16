"""JSON-schema output: llguidance says which tokens may follow each node of a tree, and the rest are masked."""

import json

import llguidance
import numpy as np

from spectre_jax.core.errors import InputError
from spectre_jax.core.tree import ROOT, TokenTree
from spectre_jax.sampling.schema_refs import resolve_references

# Unbounded white space would let a model pad for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x09\x0A\x0D]{1,32}"}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Grammars:
    """Compiles schemas for one vocabulary."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: frozenset[int]) -> None:
        """Holds the GIL for up to half a second, so it must come before serving."""
        self._tokenizer: llguidance.LLTokenizer | str  # or why there is none
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer_json, vocab_size, sorted(eos_ids) or None)
        except ValueError as error:
            self._tokenizer = str(error)

    def check(self, schema: str, *, stop_ids: frozenset[int], after: int | None = None) -> str:
        """Raises `InputError` unless the schema can be followed. Returns its grammar's source, for `load`.

        It holds the GIL while it walks the schema, so a server calls it outside the engine's process.
        """
        source = self._source(schema, stop_ids, after)
        self._matcher(source)
        return source

    def load(self, source: str, *, stop_ids: frozenset[int], after: int | None = None) -> "JsonGrammar":
        """For one request. Its output is free up to the token `after`, and ends with one of `stop_ids`."""
        return JsonGrammar(self._matcher(source), self._usable_tokenizer().eos_tokens, stop_ids, after)

    def compile(self, schema: str, *, stop_ids: frozenset[int], after: int | None = None) -> "JsonGrammar":
        """`check` and `load` in one."""
        return self.load(self._source(schema, stop_ids, after), stop_ids=stop_ids, after=after)

    def _usable_tokenizer(self) -> llguidance.LLTokenizer:
        if isinstance(self._tokenizer, str):
            raise InputError(f"json_schema doesn't work with this model's tokenizer: {self._tokenizer}")
        return self._tokenizer

    def _source(self, schema: str, stop_ids: frozenset[int], after: int | None) -> str:
        self._usable_tokenizer()
        if not stop_ids:
            raise InputError("json_schema needs a token to end with, so it can't go with ignore_eos")
        parsed = json.loads(schema) | {"x-guidance": dict(_JSON_OPTIONS)}
        resolve_references(parsed)
        # Models are trained to leave a blank line after their thinking.
        gap = "" if after is None else r"/\n{1,2}/?"
        return f"start: {gap} document\ndocument: %json {json.dumps(parsed)}"

    def _matcher(self, source: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._usable_tokenizer(), source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some faults show only now.
        if matcher.is_error():
            raise InputError(f"json_schema is not a schema that we can follow: {_reason(matcher)}")
        return matcher


class JsonGrammar:
    """A `core.request.Grammar`."""

    def __init__(
        self, matcher: llguidance.LLMatcher, eos_ids: list[int], stop_ids: frozenset[int], after: int | None
    ) -> None:
        self._start, self._matcher = matcher.deep_copy(), matcher
        self._eos_ids, self._stop_ids = eos_ids, stop_ids
        self._after = after  # None once it has come
        self._seen = 0  # tokens of the output
        self._document: list[int] = []  # those of them that the matcher has taken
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
            if taken is not None:
                mask = self._mask()
                if self._matcher.is_error():
                    self._failures[path] = _reason(self._matcher)
                    return
                masks[node] = mask
            for child in (child for child, parent in enumerate(tree.parents) if parent == node):
                token = tree.tokens[child]
                if taken is None:
                    visit(child, (*path, token), () if token == self._after else None)
                elif mask[token // 32] >> token % 32 & 1 and token not in self._stop_ids:
                    self._matcher.consume_token(token)
                    visit(child, (*path, token), (*taken, token))
                    # A matcher never leaves an error, which must not fail a request that goes another way.
                    if self._matcher.is_error() or not self._matcher.rollback(1):
                        self._matcher = self._start.deep_copy()
                        self._matcher.consume_tokens([*self._document, *taken])

        visit(ROOT, (), () if self._after is None else None)
        return masks

    def failure(self, tokens: list[int]) -> InputError | None:
        reason = self._failures.get(tuple(tokens[:-1]))
        return None if reason is None else InputError(f"json_schema is too complex to follow: {reason}")

    def _mask(self) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
        for token in self._eos_ids:
            mask[token // 32] &= ~np.uint32(1 << token % 32)
        for token in self._stop_ids if self._matcher.is_accepting() else ():
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask


def _reason(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().strip().partition("\n")[0][:300]
