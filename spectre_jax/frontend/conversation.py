"""From a conversation to a prompt, and what to expect of the answer. Every chat API goes through here."""

import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from spectre_jax.core.errors import InputError
from spectre_jax.frontend.chat import own_template, render_chat
from spectre_jax.frontend.chat_parser import ChatFormat
from spectre_jax.frontend.thinking import END_THINK, THINK, Thinking
from spectre_jax.frontend.tool_calls import CALL, Tools
from spectre_jax.weights.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Mapping[str, Any]]  # as the template takes them
    tools: Sequence[Mapping[str, Any]] = ()  # in OpenAI's chat format
    forced: bool = False  # whether the answer must be a call
    several: bool = True  # whether it may be more than one
    variables: Mapping[str, Any] | None = None  # the template's own
    continue_final_message: bool = False
    template: str | None = None  # in place of the model's

    def render(self, tokenizer: Tokenizer, *, constrained: bool = False) -> tuple[str, ChatFormat]:
        """The answer is `constrained` if it has a schema or a grammar."""
        tools = self._schemas()
        template = self.template or own_template(tokenizer, has_tools=bool(tools))
        if tools and CALL not in template:
            raise InputError(f"tools are not supported for this model: its chat template has no {CALL}")
        final = self.messages[-1] if self.messages else None
        continues = self.continue_final_message and isinstance(final, Mapping) and final.get("role") == "assistant"
        if continues:
            prompt, thinking = self._continued(tokenizer, template)
        else:
            prompt = render_chat(tokenizer, self.messages, self.tools or None, self.variables, template=template)
            if constrained and _thinking(template, prompt) == "optional" and "enable_thinking" in template:
                prompt += THINK  # Such a model thinks first. If it didn't, no </think> would come to start the grammar.
            thinking = _thinking(template, prompt)
        return prompt, ChatFormat(thinking, tools, self.forced, self.several, continues)

    def _schemas(self) -> Tools:
        schemas = {}
        for tool in self.tools:
            function = tool.get("function") if isinstance(tool, Mapping) else None
            if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
                raise InputError('a tool is {"type": "function", "function": {"name": ..., "parameters": ...}}')
            schemas[function["name"]] = function.get("parameters") or {}
        return schemas

    def _continued(self, tokenizer: Tokenizer, template: str) -> tuple[str, Thinking]:
        """The prompt up to the end of the final message's text, which a mark finds."""
        *earlier, final = self.messages
        begun, mark = final.get("content") or "", uuid.uuid4().hex
        if not isinstance(begun, str):
            raise InputError("a final message that is to be continued must have a string as its content")
        messages = [*earlier, {**final, "content": begun + mark}]
        marked = render_chat(tokenizer, messages, self.tools or None, self.variables, template=template, new_turn=False)
        if mark not in marked:
            raise InputError("the final message can't be continued: the chat template leaves it out")
        return marked[: marked.index(mark)], "begun" if begun.rfind(THINK) > begun.rfind(END_THINK) else "off"


def _thinking(template: str, prompt: str) -> Thinking:
    """R1's template opens the thinking for the model. Qwen3's leaves that to it, or closes it to turn it off."""
    end = prompt.rstrip()
    if end.endswith(THINK):
        return "begun"
    return "optional" if END_THINK in template and not end.endswith(END_THINK) else "off"
