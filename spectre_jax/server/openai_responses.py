"""OpenAI's `/v1/responses`."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response

from spectre_jax.core.errors import SpectreError
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.blocks import Block, BlockExchange
from spectre_jax.server.bodies import JsonResponse, check_messages, load_conversation
from spectre_jax.server.errors import error_body
from spectre_jax.server.exchange import Json
from spectre_jax.server.response_store import Key, Stored
from spectre_jax.server.responses_body import ResponsesBody, as_messages
from spectre_jax.server.service import Service, service_of

router = APIRouter()
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


@router.get("/v1/responses/{name}")
async def retrieve(http: Request, name: str) -> Response:
    stored = service_of(http).stored_responses.get(Key(name, http.query_params.get("cache_salt", "")))
    return Response(stored.response, media_type="application/json")


@router.delete("/v1/responses/{name}")
async def delete(http: Request, name: str) -> Response:
    service_of(http).stored_responses.delete(Key(name, http.query_params.get("cache_salt", "")))
    return JsonResponse({"id": name, "object": "response", "deleted": True})


class Responses(BlockExchange):
    def __init__(self, data: bytes, service: Service) -> None:
        parsed = load_conversation(data, service.options, "input")
        body, store = ResponsesBody.read(parsed), service.stored_responses
        previous = body.previous_response_id
        earlier = json.loads(store.get(Key(previous, body.cache_salt)).messages) if previous else []
        self._messages = earlier + as_messages(body.input)
        check_messages(len(self._messages), service.options)
        super().__init__(body.as_chat(parsed, self._messages), service, "resp")
        self.id = f"resp_{uuid.uuid4().hex}"  # Whoever knows it can read the answer, so it is never the client's `rid`.
        self._key = Key(self.id, body.cache_salt)
        self._store = store if body.store else None
        self._numbers = itertools.count()
        _, params = self.prompts[0]
        echoed = (
            "instructions",
            "previous_response_id",
            "store",
            "metadata",
            "max_output_tokens",
            "parallel_tool_calls",
        )
        self._envelope = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self._model_name,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [tool.model_dump(exclude_none=True) for tool in body.tools],
            "error": None,
            **body.model_dump(include={*echoed, "tool_choice"}),
        }

    def error_event(self, error: SpectreError) -> Json:
        """OpenAI's reference has the fields at the top, and its client looks for them under `error`."""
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
            messages = self._messages + as_messages(response["output"])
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
        return {
            "type": "function_call",
            "call_id": f"call_{block.id}",
            "name": block.name,
            "arguments": block.text,
            **item,
        }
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
