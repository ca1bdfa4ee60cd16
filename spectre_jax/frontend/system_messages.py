"""Gets every system message to the model. Many templates drop or refuse any but a conversation's first message."""

import contextlib
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from spectre_jax.core.errors import InputError

Messages = Sequence[Mapping[str, Any]]
_MARK = re.compile(r"\([0-9a-f]{32}\)")


def with_system_messages_shown(messages: Messages, render: Callable[[Messages], str]) -> Messages:
    """The messages as they are, if `render` shows each system message.

    Otherwise those are joined into one at the start or, failing that, put before the text of the first user message.
    """
    messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
    texts = [each["content"] for each in messages if _is_system(each)]
    # For the usual lone system message, the start of a long conversation is enough to try.
    tried = messages if any(map(_is_system, messages[1:])) else messages[:2]
    if not any(texts) or _shows_system_messages(tried, render):
        return messages
    text = "\n\n".join(filter(None, texts))
    others = [each for each in messages if not _is_system(each)]
    joined = [{"role": "system", "content": text}, *others]
    if _shows_system_messages(joined, render):
        return joined
    for index, each in enumerate(others):
        if each["role"] == "user" and isinstance(each.get("content"), str):
            return [*others[:index], {**each, "content": f"{text}\n\n{each['content']}"}, *others[index + 1 :]]
    render(joined)  # The template's own refusal says more.
    raise InputError("the chat template leaves out system messages, and there is no user message to put them in")


def _is_system(message: Mapping[str, Any]) -> bool:
    return message["role"] == "system" and isinstance(message.get("content"), str)


def _shows_system_messages(messages: Messages, render: Callable[[Messages], str]) -> bool:
    marks = {index: f"({uuid.uuid4().hex})" for index, each in enumerate(messages) if _is_system(each)}
    marked = [{**each, "content": marks[index]} if index in marks else each for index, each in enumerate(messages)]
    with contextlib.suppress(InputError):
        return set(marks.values()) <= set(_MARK.findall(render(marked)))
    return False
