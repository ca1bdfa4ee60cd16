"""Reads prompts from files in the common dataset layouts, which docs/benchmarking.md lists, and encodes them."""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from spectre_jax.core.errors import InputError
from spectre_jax.frontend.chat import encode_chat, encode_question
from spectre_jax.weights.text_files import read_text
from spectre_jax.weights.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Messages = list[dict[str, Any]]
_SPARE_TOKENS = 32  # SGLang keeps some of the context back, for its drafts among other things.

BUILT_IN = Path(__file__).with_name("prompts.txt")
# Spec-Bench's runner calls these eight together `mt_bench`, a name that no row has.
_CATEGORY_GROUPS = {
    "mt_bench": ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
}
_SPACE = re.compile(r"\s*")
_EXPECTED = 'expected an object with "prompt", "question", "problem", "messages", "conversations" or "turns"'

# A prompt for each of LongBench's tasks, in our own wording.
_QUESTION = "{context}\n\n{input}"
_SUMMARY = "{context}\n\nSummarise the text above."
_CODE = "Continue this code.\n{context}{input}"
_FEW_SHOT = "Answer the last item as in these examples.\n\n{context}\n{input}"
_RETRIEVAL = "{context}\n\nWhich of the paragraphs above does this abstract describe?\n\n{input}"
_LONGBENCH_TASKS = {
    **dict.fromkeys(("lcc", "repobench-p"), _CODE),
    **dict.fromkeys(("trec", "triviaqa", "samsum", "lsht"), _FEW_SHOT),
    **dict.fromkeys(("passage_retrieval_en", "passage_retrieval_zh"), _RETRIEVAL),
    "passage_count": "{context}\n\nHow many different paragraphs are there above, not counting repeats?",
}


@dataclasses.dataclass(frozen=True)
class Example:
    prompt: str | Messages
    answer: str | None = None  # GSM8K's final number
    place: str = dataclasses.field(default="", compare=False)  # its file and line
    raw: bool = False  # Its task takes no chat template.
    may_be_cut: bool = False  # Its dataset's rules drop the middle of a prompt that is too long.

    @property
    def messages(self) -> Messages:
        return [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt

    @property
    def text(self) -> str:
        """Returns the question, which in a conversation is the last turn."""
        return self.messages[-1]["content"]

    def encode(self, tokenizer: Tokenizer, *, raw: bool = False) -> list[int]:
        with self.named():
            if isinstance(self.prompt, str):
                return encode_question(tokenizer, self.prompt, raw=raw or self.raw)
            if raw:
                raise InputError("a conversation needs the chat template, so it can't be raw")
            return encode_chat(tokenizer, self.prompt)

    def cut_to(self, room: int, tokenizer: Tokenizer) -> Self:
        """Cuts the middle out of the prompt until it fits `room` tokens, chat template included."""
        tokens = tokenizer.encode(self.text, add_special_tokens=False)
        kept = min(len(tokens), room)
        text = self.text if kept == len(tokens) else _ends(tokens, kept, tokenizer)
        while kept and (excess := len(encode_question(tokenizer, text)) - room) > 0:
            kept = max(0, kept - excess)
            text = _ends(tokens, kept, tokenizer)
        return self if text == self.text or not text else dataclasses.replace(self, prompt=text)

    def named(self) -> contextlib.AbstractContextManager[None]:
        """Adds the example's file and line to any InputError in the block."""
        return named(self.place)


def fit(examples: Sequence[Example], tokenizer: Tokenizer, context_length: int, new_tokens: int) -> list[Example]:
    """Cuts the examples that may be cut, so that their answers fit too. An answer gets at most half of the context."""
    room = max(context_length - new_tokens - _SPARE_TOKENS, context_length // 2)
    fitted = []
    for example in examples:
        with example.named():
            fitted.append(example.cut_to(room, tokenizer) if example.may_be_cut else example)
    if count := sum(after is not before for before, after in zip(examples, fitted, strict=True)):
        logger.warning("cut the middle out of %d prompt(s), to fit a context of %d tokens", count, context_length)
    return fitted


@contextlib.contextmanager
def named(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}" if place else str(error)) from error


def _ends(tokens: list[int], count: int, tokenizer: Tokenizer) -> str:
    tail = count // 2
    return tokenizer.decode(tokens[: count - tail]) + tokenizer.decode(tokens[len(tokens) - tail :])


def read_dataset(path: Path | None, category: str | None = None) -> list[Example]:
    """Reads JSON lines, one JSON array, or text with a prompt on each line. Without a path it reads our own few."""
    path = path or BUILT_IN
    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise InputError(f"{path} is not a text file")
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        raise InputError(f"{path}: tables are not read; save the prompts as JSON lines, or one on each line of a .txt")
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and text.lstrip()[:1] in ("{", "["))
    # Not `splitlines`, which also splits at characters that may stand inside a prompt.
    lines = ((number, line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip())

    examples, unasked = [], 0
    categories = (category, *_CATEGORY_GROUPS.get(category or "", ()))
    for line, row in _json_rows(text, path) if is_json else lines:
        if category and not (isinstance(row, dict) and row.get("category") in categories):
            continue
        with named(place := f"{path}, line {line}"):
            if example := _from_longbench(row, place):
                examples.append(example)
            elif (prompt := _prompt(row)) is None:
                unasked += 1
            else:
                examples.append(Example(prompt, _answer(row), place))
    if not examples:
        raise InputError(f"{path} holds no prompts" + (f" of the category {category}" if category else ""))
    if unasked:
        logger.warning("%s: left out %d conversation(s) in which no human speaks", path, unasked)
    return examples


def _json_rows(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each row, with the number of the line on which it starts."""
    decoder, at, line = json.JSONDecoder(), 0, 1

    def move(to: int) -> str:
        nonlocal at, line
        end = _SPACE.match(text, to).end()  # type: ignore[union-attr]
        at, line = end, line + text.count("\n", at, end)
        return text[at : at + 1]

    def invalid(why: str) -> InputError:
        return InputError(f"{path}, line {line}: not valid JSON ({why})")

    in_array = move(0) == "["
    ahead = move(at + in_array)
    while ahead != ("]" if in_array else ""):
        try:
            row, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise invalid(getattr(error, "msg", "too deep or too long")) from error
        yield line, row
        ahead = move(end)
        if in_array and ahead != "]":
            if ahead != ",":
                raise invalid("expected , or ]")
            ahead = move(at + 1)
    if in_array and move(at + 1):
        raise invalid("there is more after the array")


def _from_longbench(row: Any, place: str) -> Example | None:
    match row:
        case dict() if row.keys() & {"messages", "conversations", "conversation"}:
            return None
        case {"context": str(context), "input": str(question)}:
            task = str(row.get("dataset")).removesuffix("_e")  # LongBench-E has the same tasks.
            template = _LONGBENCH_TASKS.get(task, _QUESTION if question else _SUMMARY)
            raw = template in (_CODE, _FEW_SHOT)  # LongBench's runner leaves out the chat template for these.
            prompt = template.format(context=context, input=question)
            return Example(prompt, _answer(row), place, raw=raw, may_be_cut=True)
        case {"context": str(context), "question": str(question)}:  # LongBench v2
            choices = "".join(f"\n({key}) {row[f'choice_{key}']}" for key in "ABCD" if f"choice_{key}" in row)
            return Example(_checked_prompt(f"{context}\n\n{question}{choices}"), _answer(row), place, may_be_cut=True)
    return None


def _prompt(row: Any) -> str | Messages | None:
    """Returns a row's prompt, or None for a conversation without a question, of which ShareGPT has many."""
    match row:
        case {"messages": list(messages)} | {"prompt": [{"role": _}, *_] as messages}:
            return _conversation(messages)
        case {"conversations": list(turns)} | {"conversation": list(turns)}:
            return _first_question(turns)
        case {"prompt": text} | {"question": text} | {"problem": text} | {"turns": [text, *_]} | str(text):
            return _checked_prompt(text)
    raise InputError(_EXPECTED)


def _checked_prompt(text: Any) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError("a prompt must be a string that isn't empty")
    return text


def _conversation(messages: list[Any]) -> Messages:
    """Returns the messages as plain text, without the final answers that a training set has."""
    turns = []
    for message in messages:
        match message:
            case {"role": str(), "content": str() | None as content}:
                turns.append(message | {"content": content or ""})
            case {"role": str(), "content": list(parts)} if all(map(_is_text_part, parts)):
                turns.append(message | {"content": "".join(part["text"] for part in parts)})
            case _:
                raise InputError('each message needs a "role", and text as its "content"')
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns:
        raise InputError("the conversation has no question")
    return turns


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _first_question(turns: list[Any]) -> str | None:
    for turn in turns:
        match turn:
            case {"from": speaker, "value": str(text)} | {"role": speaker, "content": str(text)}:
                if speaker in ("human", "user") and text.strip():
                    return text
            case _:
                raise InputError('each turn needs "from" and "value"')
    return None


def _answer(row: Any) -> str | None:
    answer = row.get("answer") if isinstance(row, dict) else None
    return answer.rpartition("####")[2].strip() if isinstance(answer, str) and "####" in answer else None
