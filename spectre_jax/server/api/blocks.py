"""What OpenAI's Responses and Anthropic's Messages share: one chat answer, as blocks that open, grow and close."""

import abc
import dataclasses
import uuid
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

from spectre_jax.frontend.chat_parser import ChatParser
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.api.openai_bodies import ChatBody
from spectre_jax.server.call import Exchange
from spectre_jax.server.http.wire import Json
from spectre_jax.server.service import Service

Kind = Literal["reasoning", "text", "call"]


@dataclasses.dataclass
class Block:
    index: int
    kind: Kind
    name: str  # of the tool that a call is to
    text: str = ""  # for a call, its arguments as JSON
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)


class BlockExchange(Exchange):
    """Builds the blocks, and has a subclass word each event. An unstreamed answer is what the events build."""

    names_events: ClassVar[bool] = True

    def __init__(self, body: ChatBody, service: Service, id_prefix: str) -> None:
        self.id = body.rid or f"{id_prefix}_{uuid.uuid4().hex}"
        self.rid = body.rid
        self.stream = body.stream
        self.prompts = [body.prepare(service)]
        self._model_name = service.model_name
        self._blocks: list[Block] = []
        self._parser = ChatParser(self.prompts[0].chat)
        self._characters = 0  # given out so far
        self._begun = False

    def answer(self, generations: Sequence[Generation]) -> Json:
        for _ in self.events(generations[0], generations):
            pass
        return self._whole(generations[0])

    def events(self, advanced: Generation, generations: Sequence[Generation]) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self._start(advanced)
        text = advanced.stream.text[self._characters :]
        self._characters += len(text)
        parts = self._parser.feed(text, last=advanced.finish_reason is not None, cut=advanced.is_cut)
        yield from self._add("reasoning", parts.reasoning)
        start = 0
        for call, offset in zip(parts.calls, parts.offsets, strict=True):
            yield from self._add("text", parts.content[start:offset])
            yield from self._add("call", call.arguments, call.name)
            start = offset
        yield from self._add("text", parts.content[start:])
        if advanced.finish_reason:
            yield from self._close_last()
            yield from self._end(advanced)

    def _add(self, kind: Kind, text: str, name: str = "") -> Iterator[Json]:
        if not text:
            return
        if kind == "call" or not self._blocks or self._blocks[-1].kind != kind:
            yield from self._close_last()
            self._blocks.append(Block(len(self._blocks), kind, name))
            yield from self._open(self._blocks[-1])
        self._blocks[-1].text += text
        yield self._delta(self._blocks[-1], text)

    def _close_last(self) -> Iterator[Json]:
        if self._blocks:
            yield from self._close(self._blocks[-1])

    @abc.abstractmethod
    def _whole(self, generation: Generation) -> Json:
        """Returns the answer so far. The methods below word the events of the answer, and of each block."""

    @abc.abstractmethod
    def _start(self, generation: Generation) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _delta(self, block: Block, text: str) -> Json: ...

    @abc.abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abc.abstractmethod
    def _end(self, generation: Generation) -> Iterator[Json]: ...
