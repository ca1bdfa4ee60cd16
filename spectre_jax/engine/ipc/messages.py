"""All that an engine and its client say to each other, in one process or across two. Importing it loads no JAX."""

import dataclasses
import uuid
from collections.abc import Mapping
from typing import Any

from spectre_jax.core.errors import SpectreError
from spectre_jax.core.request import EngineOutput, SamplingMetadata


@dataclasses.dataclass(frozen=True)
class NewRequest:
    """A request that has been tokenised and checked."""

    id: int
    prompt: list[int]
    sampling: SamplingMetadata  # without its grammar, which the engine's process compiles
    max_len: int  # of prompt and output together
    grammar_source: str | None = None  # from `check_grammar`
    grammar_after: int | None = None  # The grammar applies only after this token.


@dataclasses.dataclass(frozen=True)
class AddRequests:
    requests: list[NewRequest]


@dataclasses.dataclass(frozen=True)
class Abort:
    request_id: int  # It may have finished already.


@dataclasses.dataclass(frozen=True)
class Ping:
    """Asks whether the engine is alive. The answer is None, and comes even in the middle of a step."""


@dataclasses.dataclass(frozen=True)
class GetStatus:
    """Asks for the engine's `Status`, as a dict. The answer comes even in the middle of a step."""


@dataclasses.dataclass(frozen=True)
class GetHistory:
    since: float


@dataclasses.dataclass(frozen=True)
class FlushCache:
    """Empties the prefix cache. The answer tells whether that was possible."""


@dataclasses.dataclass(frozen=True)
class StartProfile:
    """Starts the JAX profiler. The answer is the profile's folder."""

    output_dir: str
    with_stack: bool


@dataclasses.dataclass(frozen=True)
class StopProfile:
    """Writes the profile out. The answer is its folder."""


@dataclasses.dataclass(frozen=True)
class StopDrafting:
    """Closes the draft port, so that its targets move on."""


@dataclasses.dataclass(frozen=True)
class UpdateWeights:
    """Loads new weights. The answer is their version, once they serve. After an error the old weights still serve."""

    source: str | Mapping[str, Any]  # a folder or a hub id; or, within one process, arrays by their checkpoint names
    version: str | None = None  # None counts the updates: "1", "2" and so on
    abort_all: bool = False  # whether to end every request, once the weights have been read and checked
    id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)


@dataclasses.dataclass(frozen=True)
class CancelUpdate:
    """Makes an `UpdateWeights` end with an error, unless its weights serve already."""

    id: uuid.UUID


Command = (
    Ping
    | GetStatus
    | GetHistory
    | FlushCache
    | StartProfile
    | StopProfile
    | StopDrafting
    | UpdateWeights
    | CancelUpdate
)


@dataclasses.dataclass(frozen=True)
class Query:
    """A command that gets one `Reply`."""

    id: int
    command: Command


@dataclasses.dataclass(frozen=True)
class Reply:
    query_id: int
    value: Any = None
    error: SpectreError | None = None


@dataclasses.dataclass(frozen=True)
class Failure:
    """The engine has stopped. No request or query that is open will get anything more."""

    error: SpectreError


ToEngine = AddRequests | Abort | Query
FromEngine = list[EngineOutput] | Reply | Failure  # A list holds one step's outputs.
