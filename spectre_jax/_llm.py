"""The Python API."""

import dataclasses
import numbers
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

from spectre_jax.core.completion import Completion
from spectre_jax.core.errors import InputError
from spectre_jax.core.options import EngineOptions
from spectre_jax.core.params import SamplingParams
from spectre_jax.engine.startup import Deployment
from spectre_jax.frontend.chat import encode_chat
from spectre_jax.frontend.generation import stream

Params = SamplingParams | Sequence[SamplingParams] | None
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A model, loaded and warm. It may be called from several threads, whose requests share batches.

    `model` and `draft_model` are hub ids or folders. `options` are the flags of `spectre serve`, with
    underscores: `drafter`, `mode`, `dtype`, `context_length` and the rest of docs/usage.md.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        draft_model: str | os.PathLike[str] | None = None,
        *,
        progress: bool = True,
        **options: Any,
    ) -> None:
        known = [field.name for field in dataclasses.fields(EngineOptions)]
        if unknown := options.keys() - known:
            raise InputError(f"unknown option {min(unknown)}; the options are {', '.join(known)}")
        engine_options = EngineOptions(draft_model=None if draft_model is None else os.fspath(draft_model), **options)
        self._deployment = Deployment(os.fspath(model), engine_options, progress=progress)
        self._finalizer = weakref.finalize(self, self._deployment.close)

    def generate(
        self, prompts: str | Sequence[int] | Sequence[str | Sequence[int]], params: Params = None
    ) -> list[Completion]:
        """Continues each prompt, given as text or token ids, with no chat template. Always returns a list.

        `params` is one for all the prompts, or one for each.
        """
        single = isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], numbers.Integral))
        batch: list[Any] = [prompts] if single else list(prompts)
        each = list(params) if isinstance(params, Sequence) else [params or SamplingParams()] * len(batch)
        if len(each) != len(batch) or not all(isinstance(one, SamplingParams) for one in each):
            raise InputError(f"params must be one SamplingParams, or a list of {len(batch)}")
        finished = {g.index: g for g in stream(self._deployment, zip(batch, each, strict=True)) if g.finish_reason}
        return [finished[index].completion() for index in range(len(batch))]

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """Answers each conversation, a list of `{"role": ..., "content": ...}`, through the chat template.

        `chat_template_kwargs` are the template's own variables, such as Qwen3's `enable_thinking`.
        """
        single = len(conversations) and isinstance(conversations[0], Mapping)
        batch: list[Any] = [conversations] if single else list(conversations)
        tokenizer = self._deployment.tokenizer
        return self.generate([encode_chat(tokenizer, messages, chat_template_kwargs) for messages in batch], params)

    def close(self) -> None:
        """Stops the engine, and the drafter if it started one. Also happens on garbage collection and at exit."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
