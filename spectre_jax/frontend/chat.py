"""Chat templates, rendered as `transformers` renders them."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from spectre_jax.core.errors import InputError
from spectre_jax.weights.text_files import read_text
from spectre_jax.weights.tokenizer import Tokenizer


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
