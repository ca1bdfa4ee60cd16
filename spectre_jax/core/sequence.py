"""A run of tokens and the KV pages behind it."""

import dataclasses


@dataclasses.dataclass(eq=False)
class PagedSequence:
    tokens: list[int]
    computed: int = 0  # leading tokens whose KV is in `pages`
    pages: list[int] = dataclasses.field(default_factory=list)
    digests: list[bytes] = dataclasses.field(default_factory=list)  # of the leading pages offered for reuse
    known_digests: list[bytes] | None = None  # all that were ever computed; None if its tokens may be rewritten
    tenant: bytes = b""  # Only sequences of one tenant share pages.
    draft_computed: int | None = None  # as `computed`, for a local draft model, whose KV has the same page numbers

    @property
    def num_uncomputed(self) -> int:
        """Tokens that the model has yet to see. It is 1 while decoding."""
        return len(self.tokens) - self.computed


def common_prefix(left: list[int], right: list[int], known: int = 0) -> int:
    """How many leading tokens two lists share, given that they share the first `known`."""
    end = min(len(left), len(right))
    return next((index for index in range(known, end) if left[index] != right[index]), end)
