"""`LLM`, the Python API: an engine in the caller's own process."""

import dataclasses
import numbers
import os
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from numpy.typing import ArrayLike

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.completion import Completion
from spectre_jax.core.errors import InputError
from spectre_jax.core.params import SamplingParams
from spectre_jax.engine.build import build_engine
from spectre_jax.engine.ipc.messages import CancelUpdate, UpdateWeights
from spectre_jax.frontend.chat import Conversation, Messages
from spectre_jax.frontend.chat_parser import ChatFormat, ChatParser
from spectre_jax.frontend.generation import Generation, run_jobs
from spectre_jax.frontend.jobs import PreparedPrompt, Prompt, encode_prompt, make_jobs, naming_prompt, prepare_chat

Params = SamplingParams | Sequence[SamplingParams] | None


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
        self._engine = build_engine(os.fspath(model), engine_options, progress=progress)
        self._finalizer = weakref.finalize(self, self._engine.close)

    def generate(self, prompts: Prompt | Sequence[Prompt] | ArrayLike, params: Params = None) -> list[Completion]:
        """Continues each prompt, given as text or token ids, with no chat template. Always returns a list.

        `params` applies to all prompts, or is a list with one for each. A prompt's `n` samples are adjacent.
        """
        given = _as_lists(prompts)
        single = not isinstance(given, list) or (given and isinstance(given[0], numbers.Integral))
        batch = [given] if single else given
        prepared = []
        for index, own in enumerate(_for_each(params, len(batch))):
            with naming_prompt(index, len(batch)):
                prepared.append(PreparedPrompt(encode_prompt(self._engine, _as_lists(batch[index])), own))
        return [generation.completion() for generation in self._finish(prepared)]

    def chat(
        self,
        conversations: Messages | Sequence[Messages],
        params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        continue_final_message: bool = False,
        chat_template: str | None = None,
    ) -> list[Completion]:
        """Answers each conversation, a list of `{"role": ..., "content": ...}`, through the chat template.

        `chat_template_kwargs` are the template's own variables, such as Qwen3's `enable_thinking`. Messages and
        `tools` are in OpenAI's chat format. `chat_template` is Jinja text that takes the place of the model's.
        """
        single = len(conversations) and isinstance(conversations[0], Mapping)
        batch: list[Any] = [conversations] if single else list(conversations)
        prepared = []
        for index, own in enumerate(_for_each(params, len(batch))):
            conversation = Conversation(
                messages=batch[index],
                tools=tools or (),
                variables=chat_template_kwargs,
                continue_final_message=continue_final_message,
                template=chat_template,
            )
            with naming_prompt(index, len(batch)):
                prepared.append(prepare_chat(self._engine, conversation, own))
        formats = [prompt.chat for prompt in prepared for _ in range(prompt.params.n)]
        return list(map(_with_parts, self._finish(prepared), formats))

    def update_weights(self, source: str | os.PathLike[str] | Mapping[str, Any], version: str | None = None) -> str:
        """Serves new weights of the same model, and returns their version: by default "1", then "2" and so on.

        `source` is a folder, a hub id, or a mapping from the checkpoint's tensor names to JAX or NumPy arrays.
        Requests under way finish on the old weights. If the update fails, the old weights go on serving.
        """
        if not isinstance(source, str | os.PathLike | Mapping):
            raise InputError(f"new weights are a folder or a mapping from names to arrays, not {type(source).__name__}")
        name = None if version is None else str(version)
        command = UpdateWeights(source if isinstance(source, Mapping) else os.fspath(source), name)
        try:
            return self._engine.client.ask(command).result()
        except KeyboardInterrupt:
            self._engine.client.ask(CancelUpdate(command.id))
            raise

    def close(self) -> None:
        """Stops the engine, and the drafter if it started one. Garbage collection and exit do this too."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _finish(self, prompts: list[PreparedPrompt]) -> list[Generation]:
        jobs = make_jobs(self._engine, prompts)
        finished = {each.index: each for each in run_jobs(self._engine.client, jobs) if each.finish_reason}
        return [finished[index] for index in range(len(jobs))]


def _as_lists(given: Any) -> Any:
    """Turns a collection, or an array of NumPy, JAX or torch, into a list. Anything else is returned as it is."""
    if hasattr(given, "tolist"):
        return given.tolist()
    return list(given) if isinstance(given, Collection) and not isinstance(given, str) else given


def _for_each(params: Params, count: int) -> list[SamplingParams]:
    each = list(params) if isinstance(params, Sequence) else [params or SamplingParams()] * count
    if len(each) != count or not all(isinstance(one, SamplingParams) for one in each):
        raise InputError(f"params must be one SamplingParams, or a list of {count}")
    return each


def _with_parts(generation: Generation, expected: ChatFormat) -> Completion:
    completion = generation.completion()
    parts = ChatParser(expected).feed(completion.text, last=True, cut=generation.is_cut)
    return dataclasses.replace(
        completion, content=parts.content, reasoning_content=parts.reasoning, tool_calls=parts.calls
    )
