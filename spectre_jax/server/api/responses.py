"""OpenAI's `/v1/responses`. A request is translated into a chat request, and its answer is a list of items."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

import pydantic
from fastapi import APIRouter
from fastapi.responses import Response

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.frontend.generation import Generation
from spectre_jax.grammar.schema_limits import MAX_NESTING
from spectre_jax.server.api.blocks import Block, BlockExchange
from spectre_jax.server.api.bodies import Many, OpenBody, Parts, check_messages, load_conversation
from spectre_jax.server.api.openai_bodies import ChatBody, function_tool, schema_format
from spectre_jax.server.http.errors import error_body
from spectre_jax.server.http.wire import Json, JsonResponse
from spectre_jax.server.service import CurrentService, Key, Service, Stored

router = APIRouter()
_ECHOED = ("instructions", "previous_response_id", "store", "metadata", "max_output_tokens", "parallel_tool_calls")
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _Part(OpenBody):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Item(OpenBody):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts[_Part] = pydantic.Field([])
    summary: Many[_Part] = pydantic.Field([])
    call_id: str | None = None
    name: str = ""
    arguments: str = "{}"
    output: Parts[_Part] = pydantic.Field([])


class _Tool(OpenBody):
    """A tool on offer, or the one that `tool_choice` names."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @pydantic.field_validator("parameters")
    @classmethod
    def _can_be_echoed(cls, parameters: Json) -> Json:
        level: list[Any] = [parameters]
        for _ in range(MAX_NESTING):
            containers = (each for each in level if isinstance(each, dict | list))
            level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
        if level:
            raise ValueError(f"the schema is nested more than {MAX_NESTING} levels deep")
        return parameters

    def as_chat(self) -> Json:
        if self.type != "function":
            raise InputError(f"tools of the type {self.type} are not supported, only functions")
        return function_tool(self.name, self.description, self.parameters, strict=bool(self.strict))


class _Format(OpenBody):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = pydantic.Field(default=None, alias="schema")


class _Text(OpenBody):
    format: _Format = _Format()


class _Reasoning(OpenBody):
    effort: str | None = None


class _ResponsesBody(OpenBody):
    neutral: ClassVar[Mapping[str, object]] = {
        **dict.fromkeys(("conversation", "prompt")),
        **{"background": False, "top_logprobs": 0},
    }

    input: Many[_Item] = pydantic.Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    cache_salt: str = ""
    store: bool = True
    metadata: dict[str, str] = pydantic.Field({})
    max_output_tokens: pydantic.NonNegativeInt | None = None
    tools: Many[_Tool] = pydantic.Field([])
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()

    @pydantic.field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def as_chat(self, parsed: Json, messages: list[Json]) -> ChatBody:
        output, choice = self.text.format, self.tool_choice
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return ChatBody.translated(
            parsed,
            messages=system + messages,
            max_tokens=self.max_output_tokens,
            tools=[tool.as_chat() for tool in self.tools if not tool.type.startswith("web_search")],
            tool_choice=choice if isinstance(choice, str) else choice.as_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=schema_format(output.definition) if output.type == "json_schema" else {"type": output.type},
            reasoning_effort=self.reasoning.effort,
        )


def _as_messages(items: list[Any]) -> list[Json]:
    """Translates items into chat messages. An assistant's thinking, text and calls become one message."""
    messages: list[Json] = []
    for item in map(_Item.model_validate, items):
        text = "\n".join(part.text for part in item.content or item.summary or item.output)
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": text})
        else:
            if item.type == "reasoning" or not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            if item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
            elif item.type == "reasoning":
                messages[-1]["reasoning_content"] = text
            else:
                messages[-1]["content"].append(text)
    return [each | {"content": "".join(each["content"])} if each["role"] == "assistant" else each for each in messages]


@router.get("/v1/responses/{name}")
async def retrieve(service: CurrentService, name: str, cache_salt: str = "") -> Response:
    return Response(service.stored_responses.get(Key(name, cache_salt)).response, media_type="application/json")


@router.delete("/v1/responses/{name}")
async def delete(service: CurrentService, name: str, cache_salt: str = "") -> Response:
    service.stored_responses.delete(Key(name, cache_salt))
    return JsonResponse({"id": name, "object": "response", "deleted": True})


class Responses(BlockExchange):
    def __init__(self, data: bytes, service: Service) -> None:
        parsed = load_conversation(data, service.options, "input")
        body, store = _ResponsesBody.read(parsed), service.stored_responses
        previous = body.previous_response_id
        earlier = json.loads(store.get(Key(previous, body.cache_salt)).messages) if previous else []
        self._messages = earlier + _as_messages(body.input)
        check_messages(len(self._messages), service.options)
        super().__init__(body.as_chat(parsed, self._messages), service, "resp")
        self.id = f"resp_{uuid.uuid4().hex}"  # Whoever knows it can read the answer, so it is never the client's `rid`.
        self._key = Key(self.id, body.cache_salt)
        self._store = store if body.store else None
        self._numbers = itertools.count()
        params = self.prompts[0].params
        self._envelope = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model_name,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [tool.model_dump(exclude_none=True) for tool in body.tools],
            "error": None,
            **body.model_dump(include={*_ECHOED, "tool_choice"}),
        }

    def error_event(self, error: SpectreError) -> Json:
        """Gives the error twice: OpenAI's reference has its fields at the top, and its client looks under `error`."""
        body = error_body(error)
        return self._event("error", code=body["error"]["type"], message=body["error"]["message"], param=None, **body)

    def _whole(self, generation: Generation) -> Json:
        is_cut = generation.finish_reason == "length"
        return self._envelope | {
            "status": "completed" if generation.finish_reason == "stop" else "incomplete",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [_item(block) for block in self._blocks],
            "usage": _usage(generation),
            "weight_version": generation.weight_version,
        }

    def _start(self, generation: Generation) -> Iterator[Json]:
        response = self._whole(generation) | {"status": "in_progress", "incomplete_details": None, "usage": None}
        yield self._event("response.created", response=response)
        yield self._event("response.in_progress", response=response)

    def _open(self, block: Block) -> Iterator[Json]:
        empty: Json = {} if block.kind == "call" else {"content": []}
        item = _item(block) | {"status": "in_progress"} | empty
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._block_event("content_part.added", block, part=_part(block))

    def _delta(self, block: Block, text: str) -> Json:
        return self._block_event(f"{_EVENT_STEMS[block.kind]}.delta", block, delta=text, **_no_logprobs(block))

    def _close(self, block: Block) -> Iterator[Json]:
        done = f"{_EVENT_STEMS[block.kind]}.done"
        if block.kind == "call":
            yield self._block_event(done, block, name=block.name, arguments=block.text)
        else:
            yield self._block_event(done, block, text=block.text, **_no_logprobs(block))
            yield self._block_event("content_part.done", block, part=_part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=_item(block))

    def _end(self, generation: Generation) -> Iterator[Json]:
        response = self._whole(generation)
        if self._store:
            messages = self._messages + _as_messages(response["output"])
            self._store.put(self._key, Stored(json.dumps(response), json.dumps(messages)))
        yield self._event(f"response.{response['status']}", response=response)

    def _block_event(self, kind: str, block: Block, **fields: Any) -> Json:
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._event(f"response.{kind}", item_id=_item_id(block), output_index=block.index, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _item(block: Block) -> Json:
    item = {"id": _item_id(block), "status": "completed"}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return {"type": "function_call", **call, **item}
    if block.kind == "reasoning":
        return {"type": "reasoning", "summary": [], "content": [_part(block)], **item}
    return {"type": "message", "role": "assistant", "content": [_part(block)], **item}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _no_logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}


def _usage(generation: Generation) -> Json:
    return {
        "input_tokens": generation.prompt_tokens,
        "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(generation.output_ids),
        "output_tokens_details": {"reasoning_tokens": generation.stream.reasoning_tokens},
        "total_tokens": generation.prompt_tokens + len(generation.output_ids),
    }
