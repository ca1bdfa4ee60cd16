"""Prompt lookup: a draft copied from where the request's last few tokens stood before."""

import sys

from spectre_jax.core.request import Request
from spectre_jax.core.sequence import common_prefix
from spectre_jax.speculation.policy.estimates import Acceptance

_SHORTEST = 2  # tokens that must match
_PRIORS = (0.3, 0.45, 0.6)  # that the next token follows too, for each length of match from there
_WINDOW = 8192  # tokens searched
_SCORED_DEPTH = 7
_SCORED_EACH_ROUND = 4


class Lookup:
    """Tokens are kept as the characters of a string, so that a search is one `rfind`."""

    def __init__(self) -> None:
        self.kinds = [Acceptance(prior) for prior in _PRIORS]  # by length of match
        self._texts: dict[int, tuple[str, int]] = {}  # with the number of tokens that each ends at
        self._turn = 0

    def find(self, request: Request, back: int = 0) -> tuple[int, int] | None:
        """The longest, latest match: its kind, and how far back it is. `back` pretends that the last tokens are due."""
        text = self._text(request)
        end, found = len(text) - back, None
        limit = end - 1
        for kind in range(min(len(_PRIORS), end - _SHORTEST)):
            length = _SHORTEST + kind
            start = text.rfind(text[end - length : end], 0, limit)
            if start < 0:
                break
            limit = start + length
            found = (kind, end - limit)
        return found

    def learn(self, requests: list[Request]) -> None:
        """Scores in hindsight what lookup would have drafted for a few requests, so it needs no verify to improve."""
        for _ in range(min(len(requests), _SCORED_EACH_ROUND)):
            self._turn += 1
            request = requests[self._turn % len(requests)]
            tokens = request.sequence.tokens
            end = len(tokens) - _SCORED_DEPTH
            if end > request.sampling.prompt_len and (found := self.find(request, _SCORED_DEPTH)):
                kind, distance = found
                guessed = continuation(tokens[end - distance : end], distance, _SCORED_DEPTH)
                self.kinds[kind].record([(_SCORED_DEPTH, range(common_prefix(guessed, tokens[end:])))])

    def release(self, request: Request) -> None:
        self._texts.pop(request.id, None)

    def _text(self, request: Request) -> str:
        tokens = request.sequence.tokens
        text, known = self._texts.get(request.id) or ("", max(0, len(tokens) - _WINDOW))
        if known < len(tokens):
            text = (text + "".join([chr(token % sys.maxunicode) for token in tokens[known:]]))[-_WINDOW:]
            self._texts[request.id] = (text, len(tokens))
        return text


def continuation(tokens: list[int], distance: int, count: int) -> list[int]:
    """The next `count` tokens, if each repeats the one `distance` before it."""
    start = len(tokens) - distance
    return (tokens[start : start + count] * -(-count // distance))[:count]
