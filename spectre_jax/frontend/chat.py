"""Turns a conversation into a prompt, rendering its template as `transformers` does.

Python's `chat` and every chat API go through `Conversation`.
"""

import contextlib
import dataclasses
import datetime
import functools
import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from spectre_jax.core.errors import InputError
from spectre_jax.frontend.chat_parser import ChatFormat
from spectre_jax.frontend.text_stream import END_THINK, THINK, Thinking
from spectre_jax.frontend.tool_calls import CALL, Offer, check_function, schemas_by_name
from spectre_jax.grammar.tool_calls import FUNCTION
from spectre_jax.weights.text_files import read_text
from spectre_jax.weights.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_MARK = re.compile(r"\([0-9a-f]{32}\)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Messages  # in OpenAI's chat format, as are the tools
    tools: Sequence[Mapping[str, Any]] = ()
    forced: bool = False  # whether the answer must be a tool call
    several: bool = True  # whether it may hold more than one call
    variables: Mapping[str, Any] | None = None  # for the template, such as `enable_thinking`
    effort: Effort | None = None  # how hard to think. `variables` overrule it.
    continue_final_message: bool = False
    template: str | None = None  # in place of the model's

    def render(self, tokenizer: Tokenizer, *, constrained: bool = False) -> tuple[str, ChatFormat]:
        """Returns the prompt, and the format of its answer. An answer with a schema or a grammar is `constrained`."""
        template = self.template or (self.tools and tokenizer.tool_template) or tokenizer.chat_template
        if not template:
            raise InputError("this model has no chat template: give one with --chat-template")
        offer = self._offer(template)
        if not self.messages or not all(isinstance(each, Mapping) and "role" in each for each in self.messages):
            raise InputError('a conversation is a list of messages such as {"role": "user", "content": "Hello"}')
        render = functools.partial(self._apply, template, tokenizer)
        messages = [_for_template(message, index) for index, message in enumerate(self.messages)]
        continues = self.continue_final_message and messages[-1]["role"] == "assistant"
        shown = _with_system_messages_shown(messages, render)
        if continues:
            prompt, thinking = _continued(shown, functools.partial(render, new_turn=False))
        else:
            prompt = render(shown)
            has_grammar = constrained or offer.strict
            if has_grammar and _thinking(template, prompt) == "optional" and "enable_thinking" in template:
                prompt += THINK  # The grammar starts at </think>, so make sure that the model does think first.
            thinking = _thinking(template, prompt)
        return prompt, ChatFormat(thinking, offer, self.forced, self.several, continues, constrained)

    def _apply(self, template: str, tokenizer: Tokenizer, messages: Messages, *, new_turn: bool = True) -> str:
        ours = {"messages": messages, "tools": self.tools or None, "add_generation_prompt": new_turn}
        variables = {**_effort_variables(template, self.effort), **(self.variables or {})}
        if taken := ours.keys() & variables.keys():
            raise InputError(f"chat_template_kwargs can't set {min(taken)}")
        try:
            return _compile(template).render({"documents": None, **tokenizer.special_tokens, **variables, **ours})
        except Exception as error:  # A template is a program, and its input is the user's.
            raise InputError(f"the chat template failed: {error}") from error

    def _offer(self, template: str) -> Offer:
        functions = [check_function(tool.get("function") if isinstance(tool, Mapping) else None) for tool in self.tools]
        for function in functions:
            if not isinstance(function.get("strict"), bool | None):
                raise InputError(f"strict must be true or false, in the tool {function['name']}")
        if functions and CALL not in template:
            raise InputError(f"tools are not supported for this model: its chat template has no {CALL}")
        strict = frozenset(function["name"] for function in functions if function.get("strict"))
        return Offer(schemas_by_name(functions), strict, xml=bool(strict) and FUNCTION in template)


def encode_chat(tokenizer: Tokenizer, messages: Messages, variables: Mapping[str, Any] | None = None) -> list[int]:
    prompt, _ = Conversation(messages=messages, variables=variables).render(tokenizer)
    return tokenizer.encode(prompt, add_special_tokens=False)


def encode_question(tokenizer: Tokenizer, text: str, *, raw: bool = False) -> list[int]:
    """Encodes `text` as one user turn. With `raw`, or for a model without a template, it is encoded as it is."""
    if raw or not tokenizer.chat_template:
        return tokenizer.encode(text)
    return encode_chat(tokenizer, [{"role": "user", "content": text}])


def read_template(name: str) -> str:
    """Reads and checks the file that `--chat-template` names."""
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


@functools.lru_cache(maxsize=64)
def _effort_variables(template: str, effort: Effort | None) -> dict[str, Any]:
    """Gives a template the nearest effort that it takes, and the higher of two. Qwen3.8's raises on "high"."""
    if effort in (None, "none"):
        return {"enable_thinking": False} if effort else {}
    levels = get_args(Effort)[:0:-1]  # highest first, and without none
    nearest = sorted(levels, key=lambda level: abs(levels.index(level) - levels.index(effort)))
    for level in nearest if "reasoning_effort" in template else ():
        variables = {"enable_thinking": True, "reasoning_effort": level}
        with contextlib.suppress(jinja2.TemplateError):
            _compile(template).render(variables, messages=[{"role": "user", "content": ""}], add_generation_prompt=True)
            return variables
    return {"enable_thinking": True}


def _for_template(message: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Rewrites an OpenAI message as templates expect it: its content is a string, and a call's arguments an object."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = " ".join(_text_of(part, f"messages.{index}.content") for part in content)  # as SGLang joins them
    rewritten = {**message, "role": "system" if message["role"] == "developer" else message["role"], "content": content}
    if isinstance(calls := message.get("tool_calls"), list):
        rewritten["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return rewritten


def _text_of(part: object, place: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": kind} if kind != "text":
            raise InputError(f"{place}: content of the type {kind} is not supported")
    raise InputError(f'{place}: a part is {{"type": "text", "text": ...}}')


def _with_parsed_arguments(call: Any) -> Any:
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            with contextlib.suppress(ValueError, RecursionError):  # The model is then shown the text as it came.
                return {**call, "function": {**function, "arguments": json.loads(arguments or "{}")}}
    return call


def _with_system_messages_shown(messages: Messages, render: Callable[[Messages], str]) -> Messages:
    """Moves the system messages if the template would drop or refuse one, as many do with any but the first.

    They are then joined into one at the start or, failing that, put before the text of the first user message.
    """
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
        if each["role"] == "user" and isinstance(each["content"], str):
            return [*others[:index], {**each, "content": f"{text}\n\n{each['content']}"}, *others[index + 1 :]]
    render(joined)  # If the template refuses them, its own error says more than ours.
    raise InputError("the chat template leaves out system messages, and there is no user message to put them in")


def _is_system(message: Mapping[str, Any]) -> bool:
    return message["role"] == "system" and isinstance(message["content"], str)


def _shows_system_messages(messages: Messages, render: Callable[[Messages], str]) -> bool:
    marks = {index: f"({uuid.uuid4().hex})" for index, each in enumerate(messages) if _is_system(each)}
    marked = [{**each, "content": marks[index]} if index in marks else each for index, each in enumerate(messages)]
    with contextlib.suppress(InputError):
        return set(marks.values()) <= set(_MARK.findall(render(marked)))
    return False


def _continued(messages: Messages, render: Callable[[Messages], str]) -> tuple[str, Thinking]:
    """Renders the prompt up to the end of the final message's text, which it finds by putting a mark there."""
    *earlier, final = messages
    begun, mark = final["content"], uuid.uuid4().hex
    if not isinstance(begun, str):
        raise InputError("a final message that is to be continued must have a string as its content")
    marked = render([*earlier, {**final, "content": begun + mark}])
    if mark not in marked:
        raise InputError("the final message can't be continued: the chat template leaves it out")
    return marked[: marked.index(mark)], "begun" if begun.rfind(THINK) > begun.rfind(END_THINK) else "off"


def _thinking(template: str, prompt: str) -> Thinking:
    """Tells how the answer starts. R1's template opens the thinking; Qwen3's lets the model, or closes it for it."""
    end = prompt.rstrip()
    if end.endswith(THINK):
        return "begun"
    return "optional" if END_THINK in template and not end.endswith(END_THINK) else "off"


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
