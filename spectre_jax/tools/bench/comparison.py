"""Compares two servers' answers, and tells rounding from a bug."""

import decimal
import re
from collections.abc import Iterator
from typing import Literal

import pydantic

from spectre_jax.core.errors import SpectreError
from spectre_jax.core.request import common_prefix
from spectre_jax.tools.bench.answers import Answer, Recording

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")
_LATEX_SPACING = re.compile(r"\\[!,]")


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
