from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TargetMessage(_message.Message):
    __slots__ = ("hello", "order")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    order: Order
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., order: _Optional[_Union[Order, _Mapping]] = ...) -> None: ...

class DrafterMessage(_message.Message):
    __slots__ = ("welcome", "reply")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    reply: Reply
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "tokenizer_fingerprint")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    tokenizer_fingerprint: str
    def __init__(self, protocol_version: _Optional[int] = ..., tokenizer_fingerprint: _Optional[str] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("context_length",)
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    context_length: int
    def __init__(self, context_length: _Optional[int] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("round_id", "jobs", "released", "growth")
    ROUND_ID_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    GROWTH_FIELD_NUMBER: _ClassVar[int]
    round_id: int
    jobs: _containers.RepeatedCompositeFieldContainer[Job]
    released: _containers.RepeatedScalarFieldContainer[int]
    growth: Growth
    def __init__(self, round_id: _Optional[int] = ..., jobs: _Optional[_Iterable[_Union[Job, _Mapping]]] = ..., released: _Optional[_Iterable[int]] = ..., growth: _Optional[_Union[Growth, _Mapping]] = ...) -> None: ...

class Growth(_message.Message):
    __slots__ = ("width", "least_steps", "seconds", "floor")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    LEAST_STEPS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    FLOOR_FIELD_NUMBER: _ClassVar[int]
    width: int
    least_steps: int
    seconds: float
    floor: float
    def __init__(self, width: _Optional[int] = ..., least_steps: _Optional[int] = ..., seconds: _Optional[float] = ..., floor: _Optional[float] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("request_id", "keep", "tokens", "steps", "sampling")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    keep: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    steps: int
    sampling: Sampling
    def __init__(self, request_id: _Optional[int] = ..., keep: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., steps: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("seed", "temperature", "top_k", "top_p", "min_p", "skipped", "salt_digest")
    SEED_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    SALT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    skipped: int
    salt_digest: bytes
    def __init__(self, seed: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., skipped: _Optional[int] = ..., salt_digest: _Optional[bytes] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("round_id", "drafts", "lost", "steps", "drafting_seconds", "reading_seconds", "refused", "load")
    ROUND_ID_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    DRAFTING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    READING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    round_id: int
    drafts: _containers.RepeatedCompositeFieldContainer[Tree]
    lost: _containers.RepeatedScalarFieldContainer[int]
    steps: int
    drafting_seconds: float
    reading_seconds: float
    refused: bool
    load: int
    def __init__(self, round_id: _Optional[int] = ..., drafts: _Optional[_Iterable[_Union[Tree, _Mapping]]] = ..., lost: _Optional[_Iterable[int]] = ..., steps: _Optional[int] = ..., drafting_seconds: _Optional[float] = ..., reading_seconds: _Optional[float] = ..., refused: _Optional[bool] = ..., load: _Optional[int] = ...) -> None: ...

class Tree(_message.Message):
    __slots__ = ("request_id", "tokens", "parents", "chances")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    CHANCES_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    parents: _containers.RepeatedScalarFieldContainer[int]
    chances: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, request_id: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., parents: _Optional[_Iterable[int]] = ..., chances: _Optional[_Iterable[float]] = ...) -> None: ...
