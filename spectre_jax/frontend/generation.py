"""Checks prompts, hands them to the engine, and turns its outputs into completions.

Detokenising and stop strings run on the caller's thread, off the engine's.
"""

import asyncio
import dataclasses
import functools
import itertools
import queue
import secrets
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Literal

from spectre_jax.core.completion import Completion
from spectre_jax.core.errors import InputError, check_int
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import FIRST_WEIGHT_VERSION, EngineOutput, FinishReason, Logprob, SamplingMetadata
from spectre_jax.engine.client import ServedModel
from spectre_jax.engine.messages import NewRequest
from spectre_jax.frontend.text_stream import TextStream

Prompt = str | Sequence[int]
_CUT_SLACK = 64  # more tokens than cutting a text in mid-word can add


def check_length(prompt: Sequence[int], context_length: int) -> None:
    if not prompt:
        raise InputError("the prompt is empty")
    if len(prompt) >= context_length:
        raise InputError(f"the prompt has {len(prompt)} tokens, and leaves no room in a context of {context_length}")


def encode_prompt(deployment: ServedModel, prompt: Prompt, *, add_special_tokens: bool = True) -> list[int]:
    """The checked token ids of a prompt that fits."""
    tokenizer, config = deployment.tokenizer, deployment.scheduler_config
    if not isinstance(prompt, str | Sequence):
        raise InputError(f"a prompt is a string or a list of token ids, not {type(prompt).__name__}")
    # Megabytes take seconds to tokenise, and the start of such a text is enough to refuse it.
    cut = 6 * config.context_length
    while isinstance(prompt, str) and cut < len(prompt):
        if len(tokenizer.encode(prompt[:cut])) > config.context_length + _CUT_SLACK:
            raise InputError(f"the prompt has more tokens than the context of {config.context_length} holds")
        cut *= 2
    tokens = tokenizer.encode(prompt, add_special_tokens=add_special_tokens) if isinstance(prompt, str) else prompt
    check_length(tokens, config.context_length)
    _check_ids(tokens, config.vocab_size)
    return [int(token) for token in tokens]


def _check_ids(tokens: Iterable[int], vocab_size: int) -> None:
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocab_size:  # The full check is slow for a long prompt.
            check_int("a token id", token, 0, vocab_size - 1)


@dataclasses.dataclass
class Generation:
    """One request, as its caller sees it."""

    index: int  # among the prompts submitted together
    request: NewRequest
    stream: TextStream
    output_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[Logprob] = dataclasses.field(default_factory=list)  # one for each id, if they were asked for
    prompt_logprobs: list[Sequence[Logprob]] = dataclasses.field(default_factory=list)  # as the engine sent them
    weight_version: str = FIRST_WEIGHT_VERSION
    finish_reason: FinishReason | Literal["abort"] | None = None
    cached_tokens: int = 0  # prompt tokens whose KV was reused
    drafted: int = 0  # draft tokens verified
    accepted: list[int] = dataclasses.field(default_factory=list)  # draft tokens, in each pass after prefill

    @property
    def prompt_tokens(self) -> int:
        return self.request.sampling.prompt_len

    @property
    def passes(self) -> int:
        return len(self.accepted)

    @property
    def matched(self) -> str | int | None:
        """The stop string or token that ended it."""
        return (self.stream.stopped_by or self.output_ids[-1]) if self.finish_reason == "stop" else None

    def absorb(self, output: EngineOutput) -> None:
        if output.error:
            raise output.error
        if self.output_ids:
            self.drafted += output.drafted
            self.accepted.append(output.accepted)
        if output.prompt_logprobs:
            self.prompt_logprobs.append(output.prompt_logprobs)
        self.cached_tokens = output.cached_tokens
        self.weight_version = output.weight_version
        self.finish_reason = output.finish_reason
        for token in output.tokens:
            self.output_ids.append(token)
            if token in self.request.sampling.stop_ids or self.stream.push(token):
                self.finish_reason = "stop"
                break
        if output.logprobs:
            self.logprobs += output.logprobs
            del self.logprobs[len(self.output_ids) :]  # A stop string may end an accepted run early.
        if self.finish_reason:
            self.stream.finish()

    def completion(self) -> Completion:
        assert self.finish_reason in ("stop", "length")
        start = self.request.sampling.params.logprob_start_len
        scored = [None, *itertools.chain.from_iterable(self.prompt_logprobs)]
        return Completion(
            text=self.stream.text,
            output_ids=self.output_ids,
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            spec_verify_ct=self.passes,
            logprobs=None if self.request.sampling.params.logprobs is None else self.logprobs,
            prompt_ids=self.request.prompt,
            prompt_logprobs=None if start is None else scored[: max(0, self.prompt_tokens - start)],
            weight_version=self.weight_version,
        )


class Submission:
    """Prompts submitted together. The caller passes each delivered output to `absorb`, and closes at the end."""

    _request_ids = itertools.count(1)

    def __init__(
        self,
        deployment: ServedModel,
        jobs: Iterable[tuple[Prompt, SamplingParams]],
        deliver: Callable[[int, EngineOutput], None],
        grammar_after: int | None = None,
        event_loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """Submits all of them or, if one is refused, none.

        `deliver` is called on `event_loop`, or else on a thread that it must not block.
        With `grammar_after`, a JSON schema holds only once that token has been generated.
        """
        self._deployment = deployment
        self._grammar_after = grammar_after
        self._check_schema = functools.cache(deployment.grammars.check)  # The choices of a prompt share theirs.
        self.generations: list[Generation] = []
        for index, (prompt, params) in enumerate(jobs):
            request = self._request(prompt, params)
            text = TextStream(deployment.tokenizer.decode, params.stop, request.prompt)
            self.generations.append(Generation(index, request, text))
        self.unfinished = len(self.generations)
        requests = [generation.request for generation in self.generations]
        indices = {request.id: index for index, request in enumerate(requests)}

        def receive(output: EngineOutput) -> None:
            deliver(indices[output.request_id], output)

        deployment.client.submit(requests, receive, event_loop)

    def absorb(self, index: int, output: EngineOutput) -> Generation | None:
        """The generation that has advanced, or None if a stop string or an abort had ended it already."""
        generation = self.generations[index]
        if generation.finish_reason:
            return None
        generation.absorb(output)
        if generation.finish_reason:
            self.unfinished -= 1
            if not output.finish_reason:
                self._deployment.client.abort(generation.request.id)
        return generation

    def abort(self, index: int) -> Generation | None:
        """Ends a generation with what it has. None if it had ended already."""
        generation = self.generations[index]
        if generation.finish_reason:
            return None
        generation.finish_reason = "abort"
        generation.stream.finish()
        self.unfinished -= 1
        self._deployment.client.abort(generation.request.id)
        return generation

    def close(self) -> None:
        for index in range(len(self.generations)):
            self.abort(index)

    def _request(self, prompt: Prompt, params: SamplingParams) -> NewRequest:
        deployment, config = self._deployment, self._deployment.scheduler_config
        tokens = encode_prompt(deployment, prompt)
        _check_ids((*params.stop_token_ids, *params.logit_bias, *params.token_ids_logprob), config.vocab_size)
        stop_ids = frozenset(params.stop_token_ids).union(() if params.ignore_eos else deployment.checkpoint.eos_ids)
        seed = secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64
        grammar_source = None
        if isinstance(params.json_schema, str):
            grammar_source = self._check_schema(params.json_schema, stop_ids=stop_ids, after=self._grammar_after)
        return NewRequest(
            id=next(self._request_ids),
            prompt=tokens,
            sampling=SamplingMetadata(params, seed, len(tokens), stop_ids),
            max_len=min(len(tokens) + int(params.max_new_tokens), config.context_length),
            grammar_source=grammar_source,
            grammar_after=self._grammar_after,
        )


def stream(deployment: ServedModel, jobs: Iterable[tuple[Prompt, SamplingParams]]) -> Generator[Generation, None, None]:
    """Yields a generation each time it advances. Leaving early aborts the rest."""
    outputs: queue.SimpleQueue[tuple[int, EngineOutput]] = queue.SimpleQueue()
    submission = Submission(deployment, jobs, lambda *item: outputs.put(item))
    try:
        while submission.unfinished:
            if generation := submission.absorb(*outputs.get()):
                yield generation
    finally:
        submission.close()
