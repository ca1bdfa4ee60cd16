"""From a conversation to a prompt, and what to expect of the answer. Every chat API goes through here."""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from spectre_jax.core.errors import InputError
from spectre_jax.frontend.chat import check_conversation, own_template, render_chat
from spectre_jax.frontend.chat_parser import ChatFormat
from spectre_jax.frontend.system_messages import Messages, with_system_messages_shown
from spectre_jax.frontend.thinking import END_THINK, THINK, Thinking
from spectre_jax.frontend.tool_calls import CALL, Offer
from spectre_jax.grammar.tool_calls import FUNCTION
from spectre_jax.weights.tokenizer import Tokenizer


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
