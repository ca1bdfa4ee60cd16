"""Records a server's greedy answers, compares two servers' answers, and tells rounding from a bug.

It relies on two facts about `/generate`, both checked in the source of sglang 0.5.10. At temperature 0 its logprobs are
those of the unscaled logits, and `output_ids` holds only the output, with its stop token.
"""

import asyncio
import decimal
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from spectre_jax import logs
from spectre_jax.core.errors import SpectreError
from spectre_jax.core.request import common_prefix
from spectre_jax.tools.bench import servers
from spectre_jax.tools.bench.client import Client, ServerError
from spectre_jax.tools.bench.files import now, read_model

_TOP_LOGPROBS = 10

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")
_LATEX_SPACING = re.compile(r"\\[!,]")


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


class Divergence(pydantic.BaseModel):
    """The first position at which two servers' answers to a prompt differ."""

    place: str
    prompt: str
    position: int
    # Each pair is ours, then the reference's.
    texts: tuple[str, str]
    tokens: tuple[int | None, int | None]  # None where the answer had ended
    gaps: tuple[float | None, float | None]  # by how much each prefers its own token; None if it doesn't list both
    near_tie: bool

    def describe(self) -> str:
        ours, theirs = ("the end" if token is None else f"id {token}" for token in self.tokens)
        gaps = " and ".join("unlisted" if gap is None else f"{gap:.4f}" for gap in self.gaps)
        verdict = "a near-tie" if self.near_tie else "NOT a near-tie"
        return f"{self.place}: at token {self.position}, {ours} against {theirs}; logprob gaps {gaps}: {verdict}"


class Side(pydantic.BaseModel):
    server: str
    tokens_per_second: float
    accept_length: float | None
    accuracy: float | None
    cut_short: int  # answers that reached the limit

    def describe(self) -> str:
        length = "" if self.accept_length is None else f", accepted length {self.accept_length:.2f}"
        accuracy = "" if self.accuracy is None else f", GSM8K accuracy {self.accuracy:.1%}"
        cut = f" ({self.cut_short} answers reached --max-new-tokens)" if accuracy and self.cut_short else ""
        return f"{self.server}: {self.tokens_per_second:.1f} tokens/s{length}{accuracy}{cut}"


class Comparison(pydantic.BaseModel):
    format: Literal[1]
    about: dict[str, str] = {}
    warnings: list[str] = []
    prompts: int
    exact: int
    tolerance: float
    agree: bool
    ours: Side
    reference: Side
    divergences: list[Divergence]

    def summary(self) -> Iterator[str]:
        ties = sum(each.near_tie for each in self.divergences)
        yield f"Ours, {self.ours.describe()}"
        yield f"The reference, {self.reference.describe()}"
        yield (
            f"{self.exact} of {self.prompts} answers match exactly, {ties} part at a near-tie (a gap of at most "
            f"{self.tolerance:g}), and {len(self.divergences) - ties} differ."
        )


def compare(ours: Recording, reference: Recording, tolerance: float) -> Comparison:
    divergences = []
    for question, one, other in zip(ours.questions, ours.answers, reference.answers, strict=True):
        if one.output_ids == other.output_ids:
            continue
        at = common_prefix(one.output_ids, other.output_ids)
        first, second = (each.output_ids[at] if at < len(each.output_ids) else None for each in (one, other))
        gaps = (_gap(one, at, first, second), _gap(other, at, second, first))
        # A server without logprobs gets no vote. One that doesn't list the other's token votes against a near-tie.
        votes = [gap for gap, each in zip(gaps, (one, other), strict=True) if any(each.logprobs[at : at + 1])]
        if not votes and None not in (first, second):
            raise SpectreError(f"{question.place}: the answers differ, and neither server gave logprobs to say why")
        divergences.append(
            Divergence(
                place=question.place,
                prompt=question.text,
                position=at,
                texts=(one.text, other.text),
                tokens=(first, second),
                gaps=gaps,
                near_tie=bool(votes) and all(gap is not None and abs(gap) <= tolerance for gap in votes),
            )
        )
    sides = {"our": ours, "the reference's": reference}
    return Comparison(
        format=1,
        about={f"{whose} {name}": value for whose, each in sides.items() for name, value in each.about.items()},
        warnings=[f"{whose} server: {warning}" for whose, each in sides.items() for warning in each.warnings],
        prompts=len(ours.answers),
        exact=len(ours.answers) - len(divergences),
        tolerance=tolerance,
        agree=all(each.near_tie for each in divergences),
        ours=side(ours),
        reference=side(reference),
        divergences=divergences,
    )


def side(recording: Recording) -> Side:
    verified = [answer for answer in recording.answers if answer.passes]
    decoded, passes = sum(len(each.output_ids) - 1 for each in verified), sum(each.passes or 0 for each in verified)
    marks = [
        (number := last_number(answer.text)) is not None and number == last_number(question.solution)
        for question, answer in zip(recording.questions, recording.answers, strict=True)
        if question.solution
    ]
    return Side(
        server=recording.server,
        tokens_per_second=sum(len(answer.output_ids) for answer in recording.answers) / recording.seconds,
        accept_length=decoded / passes if passes else None,
        accuracy=sum(marks) / len(marks) if marks else None,
        cut_short=sum(len(answer.output_ids) >= recording.max_new_tokens for answer in recording.answers),
    )


def last_number(text: str) -> decimal.Decimal | None:
    numbers = _NUMBER.findall(_LATEX_SPACING.sub("", text.replace("{,}", ",")))
    return decimal.Decimal(numbers[-1].replace(",", "")) if numbers else None


def _gap(answer: Answer, at: int, own: int | None, other: int | None) -> float | None:
    logprobs = answer.logprobs[at] if at < len(answer.logprobs) else {}
    return logprobs[own] - logprobs[other] if own in logprobs and other in logprobs else None
