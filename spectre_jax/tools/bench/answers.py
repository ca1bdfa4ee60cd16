"""Records a server's greedy answers to fixed token ids, with their logprobs, for `spectre compare`."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from spectre_jax import logs
from spectre_jax.tools.bench import servers
from spectre_jax.tools.bench.client import Client, ServerError
from spectre_jax.tools.bench.files import now, read_model

_TOP_LOGPROBS = 10


class Question(pydantic.BaseModel):
    place: str
    text: str
    input_ids: list[int] = pydantic.Field(min_length=1)
    solution: str | None


class Answer(pydantic.BaseModel):
    text: str
    output_ids: list[int]
    logprobs: list[dict[int, float]]  # of the likeliest tokens at each position; empty if the server gave none
    passes: int | None  # the target's forward passes after prefill


class Recording(pydantic.BaseModel):
    """One server's answers, as `spectre compare --record` writes them to a file."""

    format: Literal[1]
    server: str
    about: dict[str, str] = {}  # the server, and the date
    warnings: list[str] = []
    max_new_tokens: int = pydantic.Field(ge=1)
    concurrency: int = pydantic.Field(ge=1)
    seconds: float = pydantic.Field(gt=0)
    questions: list[Question] = pydantic.Field(min_length=1)
    answers: list[Answer]

    @pydantic.model_validator(mode="after")
    def _is_whole(self) -> Self:
        if len(self.answers) != len(self.questions):
            raise ValueError("it must have an answer for each question")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_model(path, cls, "a recording from `spectre compare --record`")

    @classmethod
    async def make(cls, client: Client, questions: Sequence[Question], max_new_tokens: int, concurrency: int) -> Self:
        about = await servers.describe(client) | {"date": now()}
        cap = asyncio.Semaphore(concurrency)

        async def ask(question: Question) -> Answer:
            body = {
                "input_ids": question.input_ids,
                "sampling_params": {"temperature": 0, "max_new_tokens": max_new_tokens},
                "return_logprob": True,
                "top_logprobs_num": _TOP_LOGPROBS,
                "logprob_start_len": -1,
            }
            try:
                async with cap:
                    reply = await client.call("/generate", body)
                advance(1)
                with client.explaining("/generate"):
                    return _answer(reply)
            except ServerError as error:
                raise ServerError(f"{question.place}: {error}") from error

        async with servers.watching_drafters(client) as absent:
            start = time.perf_counter()
            try:
                with logs.progress(f"asking {client.url}", len(questions), "prompts") as advance:
                    async with asyncio.TaskGroup() as group:
                        tasks = [group.create_task(ask(question)) for question in questions]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            seconds = time.perf_counter() - start
        model = (await client.offered("/get_model_info")).get("model_path", "a model")
        return cls(
            format=1,
            server=f"{model} at {client.url}",
            about=about,
            warnings=[servers.absence_warning(address) for address in sorted(absent)],
            max_new_tokens=max_new_tokens,
            concurrency=concurrency,
            seconds=seconds,
            questions=list(questions),
            answers=[task.result() for task in tasks],
        )


def _answer(reply: Any) -> Answer:
    """Parses a reply of /generate, in which a logprob is `[value, token id, text]`."""
    meta = reply["meta_info"]
    if meta["finish_reason"]["type"] == "abort":
        raise ServerError(f"the request was aborted: {meta['finish_reason'].get('message')}")
    ids, top = reply["output_ids"], meta.get("output_top_logprobs") or []
    # Where a speculating server has fewer logprobs than tokens, we can't tell which tokens have them.
    known = top[: len(ids)] if len(top) >= len(ids) else []
    logprobs = [{token: value for value, token, *_ in each or () if value is not None} for each in known]
    return Answer(text=reply["text"], output_ids=ids, logprobs=logprobs, passes=meta.get("spec_verify_ct"))
