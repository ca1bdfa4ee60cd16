"""Turns a conversation into a prompt. Python's `chat` and every chat API go through here."""

import contextlib
import dataclasses
import datetime
import functools
import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from spectre_jax.core.errors import InputError
from spectre_jax.frontend.chat_parser import ChatFormat
from spectre_jax.frontend.text_stream import END_THINK, THINK, Thinking
from spectre_jax.frontend.tool_calls import CALL, Offer
from spectre_jax.grammar.tool_calls import FUNCTION
from spectre_jax.weights.text_files import read_text
from spectre_jax.weights.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
_MARK = re.compile(r"\([0-9a-f]{32}\)")


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None = None,
    variables: Mapping[str, Any] | None = None,
    *,
    template: str | None = None,
    new_turn: bool = True,
) -> str:
    """The prompt for the assistant's next turn. `variables` are the template's own, such as `enable_thinking`."""
    source = template or own_template(tokenizer, has_tools=bool(tools))
    check_conversation(messages)
    ours, variables = {"messages": messages, "tools": tools, "add_generation_prompt": new_turn}, variables or {}
    if taken := ours.keys() & variables.keys():
        raise InputError(f"chat_template_kwargs can't set {min(taken)}")
    try:
        return _compile(source).render({"documents": None, **tokenizer.special_tokens, **variables, **ours})
    except Exception as error:  # A template is a program, and its input is the user's.
        raise InputError(f"the chat template failed: {error}") from error


def check_conversation(messages: Sequence[Any]) -> None:
    if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise InputError('a conversation is a list of messages such as {"role": "user", "content": "Hello"}')


def own_template(tokenizer: Tokenizer, *, has_tools: bool) -> str:
    if template := (has_tools and tokenizer.tool_template) or tokenizer.chat_template:
        return template
    raise InputError("this model has no chat template: give one with --chat-template")


def read_template(name: str) -> str:
    """For `--chat-template`."""
    path = Path(name).expanduser()
    if not path.is_file() or path.suffix == ".json":
        raise InputError(f"--chat-template takes a file with a Jinja template, and {name} is not one")
    source = read_text(path)
    try:
        _compile(source)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{name}, line {error.lineno}, is not valid Jinja: {error.message}") from error
    if "messages" not in source:
        raise InputError(f"{name} is not a chat template: it never uses `messages`")
    return source


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
) -> list[int]:
    return tokenizer.encode(render_chat(tokenizer, messages, variables=variables), add_special_tokens=False)


def encode_question(tokenizer: Tokenizer, text: str, *, raw: bool = False) -> list[int]:
    """One user turn for a chat model. With `raw`, or for a model without a template, the text as it is."""
    if raw or not tokenizer.chat_template:
        return tokenizer.encode(text)
    return encode_chat(tokenizer, [{"role": "user", "content": text}])


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    # A template comes with a download, so it runs sandboxed.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(source)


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Messages  # as the template takes them
    tools: Sequence[Mapping[str, Any]] = ()  # in OpenAI's chat format
    forced: bool = False  # whether the answer must be a call
    several: bool = True  # whether it may be more than one
    variables: Mapping[str, Any] | None = None  # the template's own
    continue_final_message: bool = False
    template: str | None = None  # in place of the model's

    def render(self, tokenizer: Tokenizer, *, constrained: bool = False) -> tuple[str, ChatFormat]:
        """The answer is `constrained` if it has a schema or a grammar."""
        template = self.template or own_template(tokenizer, has_tools=bool(self.tools))
        offer = self._offer(template)
        check_conversation(self.messages)
        render = functools.partial(
            render_chat, tokenizer, tools=self.tools or None, variables=self.variables, template=template
        )
        continues = self.continue_final_message and self.messages[-1]["role"] == "assistant"
        messages = with_system_messages_shown(self.messages, render)
        if continues:
            prompt, thinking = _continued(messages, functools.partial(render, new_turn=False))
        else:
            prompt = render(messages)
            has_grammar = constrained or offer.strict
            if has_grammar and _thinking(template, prompt) == "optional" and "enable_thinking" in template:
                prompt += THINK  # Such a model thinks first. If it didn't, no </think> would come to start the grammar.
            thinking = _thinking(template, prompt)
        return prompt, ChatFormat(thinking, offer, self.forced, self.several, continues, constrained)

    def _offer(self, template: str) -> Offer:
        schemas, strict = {}, set()
        for tool in self.tools:
            function = tool.get("function") if isinstance(tool, Mapping) else None
            if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
                raise InputError('a tool is {"type": "function", "function": {"name": ..., "parameters": ...}}')
            if not isinstance(function.get("strict"), bool | None):
                raise InputError(f"strict must be true or false, in the tool {function['name']}")
            schemas[function["name"]] = function.get("parameters") or {}
            if function.get("strict"):
                strict.add(function["name"])
        if schemas and CALL not in template:
            raise InputError(f"tools are not supported for this model: its chat template has no {CALL}")
        return Offer(schemas, frozenset(strict), xml=bool(strict) and FUNCTION in template)


def _continued(messages: Messages, render: Callable[[Messages], str]) -> tuple[str, Thinking]:
    """The prompt up to the end of the final message's text, which a mark finds."""
    *earlier, final = messages
    begun, mark = final.get("content") or "", uuid.uuid4().hex
    if not isinstance(begun, str):
        raise InputError("a final message that is to be continued must have a string as its content")
    marked = render([*earlier, {**final, "content": begun + mark}])
    if mark not in marked:
        raise InputError("the final message can't be continued: the chat template leaves it out")
    return marked[: marked.index(mark)], "begun" if begun.rfind(THINK) > begun.rfind(END_THINK) else "off"


def _thinking(template: str, prompt: str) -> Thinking:
    """R1's template opens the thinking for the model. Qwen3's leaves that to it, or closes it to turn it off."""
    end = prompt.rstrip()
    if end.endswith(THINK):
        return "begun"
    return "optional" if END_THINK in template and not end.endswith(END_THINK) else "off"
