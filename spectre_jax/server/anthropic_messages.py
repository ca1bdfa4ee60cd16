"""Anthropic's `/v1/messages`."""

import json
from collections.abc import Iterator

from spectre_jax.core.errors import SpectreError
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.anthropic_body import read_messages_body
from spectre_jax.server.blocks import Block, BlockExchange
from spectre_jax.server.errors import anthropic_error_body
from spectre_jax.server.exchange import Json
from spectre_jax.server.service import Service

# A delta's type, and the field that has its text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Some clients drop thinking that has none, and we never check one.


class Messages(BlockExchange):
    def __init__(self, data: bytes, service: Service) -> None:
        super().__init__(read_messages_body(data, service.options), service, "msg")

    def error_event(self, error: SpectreError) -> Json:
        return anthropic_error_body(error)

    def _whole(self, generation: Generation) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [_content(block) for block in self._blocks],
            **self._stop(generation),
            "usage": _usage(generation),
            "weight_version": generation.weight_version,
        }

    def _start(self, generation: Generation) -> Iterator[Json]:
        yield {
            "type": "message_start",
            "message": self._whole(generation) | {"stop_reason": None, "stop_sequence": None},
        }

    def _open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _delta(self, block: Block, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, generation: Generation) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(generation), "usage": _usage(generation)}
        yield {"type": "message_stop"}

    def _stop(self, generation: Generation) -> Json:
        if generation.finish_reason != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}  # The API has no other word for "cut short".
        if any(block.kind == "call" for block in self._blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        stop = generation.stream.stopped_by
        return {"stop_reason": "stop_sequence" if stop else "end_turn", "stop_sequence": stop}


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.text else ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": json.loads(block.text or "{}")}


def _usage(generation: Generation) -> Json:
    """Here the three counts of input add up to the prompt."""
    return {
        "input_tokens": generation.prompt_tokens - generation.cached_tokens,
        "cache_read_input_tokens": generation.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(generation.output_ids),
    }
