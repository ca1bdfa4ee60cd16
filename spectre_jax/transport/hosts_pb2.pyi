from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FollowerMessage(_message.Message):
    __slots__ = ("join", "ready", "failure", "weights", "proof")
    JOIN_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    join: Join
    ready: bool
    failure: str
    weights: Weights
    proof: bytes
    def __init__(self, join: _Optional[_Union[Join, _Mapping]] = ..., ready: _Optional[bool] = ..., failure: _Optional[str] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., proof: _Optional[bytes] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("rank", "terms", "draft_model", "nonce")
    class TermsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    RANK_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_MODEL_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    rank: int
    terms: _containers.ScalarMap[str, str]
    draft_model: str
    nonce: bytes
    def __init__(self, rank: _Optional[int] = ..., terms: _Optional[_Mapping[str, str]] = ..., draft_model: _Optional[str] = ..., nonce: _Optional[bytes] = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("fingerprint", "problem", "bad_input")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    BAD_INPUT_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    problem: str
    bad_input: bool
    def __init__(self, fingerprint: _Optional[str] = ..., problem: _Optional[str] = ..., bad_input: _Optional[bool] = ...) -> None: ...

class LeaderMessage(_message.Message):
    __slots__ = ("all_joined", "worker_config", "calls", "stop", "failure", "stage_weights", "drop_weights", "challenge", "proof")
    ALL_JOINED_FIELD_NUMBER: _ClassVar[int]
    WORKER_CONFIG_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    STAGE_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DROP_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    all_joined: bool
    worker_config: str
    calls: Calls
    stop: bool
    failure: str
    stage_weights: str
    drop_weights: bool
    challenge: bytes
    proof: bytes
    def __init__(self, all_joined: _Optional[bool] = ..., worker_config: _Optional[str] = ..., calls: _Optional[_Union[Calls, _Mapping]] = ..., stop: _Optional[bool] = ..., failure: _Optional[str] = ..., stage_weights: _Optional[str] = ..., drop_weights: _Optional[bool] = ..., challenge: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...

class Calls(_message.Message):
    __slots__ = ("calls",)
    CALLS_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[Call]
    def __init__(self, calls: _Optional[_Iterable[_Union[Call, _Mapping]]] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("program", "bucket", "buffer")
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    program: str
    bucket: int
    buffer: bytes
    def __init__(self, program: _Optional[str] = ..., bucket: _Optional[int] = ..., buffer: _Optional[bytes] = ...) -> None: ...
