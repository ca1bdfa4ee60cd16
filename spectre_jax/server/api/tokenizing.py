"""The routes that use the tokenizer and the chat template, but not the engine."""

from collections.abc import Callable, Sequence
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response

from spectre_jax.core.errors import InputError
from spectre_jax.frontend.jobs import check_ids, naming_prompt
from spectre_jax.server.api.anthropic import read_messages_body
from spectre_jax.server.api.bodies import Body, check_choices, load_conversation, split_batch
from spectre_jax.server.api.openai_bodies import ChatBody
from spectre_jax.server.call import parse_off_loop
from spectre_jax.server.http.wire import Json, JsonResponse
from spectre_jax.server.options import MAX_TOKENIZED
from spectre_jax.server.service import CurrentService, Service

router = APIRouter()
_Work = Callable[[bytes, Service], Json]


class _TokenizeBody(Body):
    ignored = frozenset({"model"})

    prompt: Any
    add_special_tokens: bool = True


class _DetokenizeBody(Body):
    ignored = frozenset({"model"})

    tokens: list[Any] = []  # noqa: RUF012
    skip_special_tokens: bool = True


def _route(*paths: str) -> Callable[[_Work], None]:
    """Serves a function of the request's body at these paths. It runs on a thread."""

    def add(work: _Work) -> None:
        async def answer(service: CurrentService, http: Request) -> Response:
            with service.admit() as call:  # Bodies that wait for a thread must not pile up without limit.
                data = await service.receive_body(call, http)
                return await parse_off_loop(data, lambda: JsonResponse(work(data, service)))

        for path in paths:
            router.post(path)(answer)

    return add


@_route("/tokenize", "/v1/tokenize")
def _tokenize(data: bytes, service: Service) -> Json:
    served, parsed = service.loaded(), load_conversation(data, service.options)
    limit = {"max_model_len": served.scheduler_config.context_length}
    if isinstance(parsed, dict) and parsed.get("messages"):
        tokens = _encode_chat(ChatBody.read(parsed), service)
        return {"tokens": tokens, "count": len(tokens), **limit}
    body = _TokenizeBody.read(parsed)
    texts, batched = split_batch("prompt", body.prompt, (str,), "a string")
    _check_size(texts, "characters", service)
    each = [served.tokenizer.encode(str(text), add_special_tokens=body.add_special_tokens) for text in texts]
    counts = [len(tokens) for tokens in each]
    return {"tokens": each if batched else each[0], "count": counts if batched else counts[0], **limit}


@_route("/detokenize", "/v1/detokenize")
def _detokenize(data: bytes, service: Service) -> Json:
    served, body = service.loaded(), _DetokenizeBody.parse(data)
    batched = bool(body.tokens) and all(isinstance(tokens, list) for tokens in body.tokens)
    each, texts = body.tokens if batched else [body.tokens], []
    _check_size(each, "tokens", service)
    for index, tokens in enumerate(each):
        with naming_prompt(index, len(each)):
            check_ids(tokens, max(served.tokenizer.vocab_size, served.scheduler_config.vocab_size))
        texts.append(served.tokenizer.decode(tokens, skip_special_tokens=body.skip_special_tokens))
    return {"text": texts if batched else texts[0]}


@_route("/v1/messages/count_tokens")
def _count_tokens(data: bytes, service: Service) -> Json:
    return {"input_tokens": len(_encode_chat(read_messages_body(data, service.options), service))}


def _encode_chat(body: ChatBody, service: Service) -> list[int]:
    text = body.render(service)
    _check_size([text], "characters", service)
    return service.loaded().tokenizer.encode(text, add_special_tokens=False)


def _check_size(inputs: Sequence[Sequence[Any]], unit: str, service: Service) -> None:
    check_choices(len(inputs), service.options)
    if (size := sum(map(len, inputs))) > MAX_TOKENIZED:
        raise InputError(f"the input has {size} {unit}, and the limit is {MAX_TOKENIZED}")
