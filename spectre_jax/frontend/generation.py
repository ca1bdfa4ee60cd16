"""Hands prompts to the engine, and turns its outputs into completions.

Detokenising and stop strings run on the caller's thread, off the engine's.
"""

import asyncio
import bisect
import dataclasses
import itertools
import queue
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Literal, NoReturn

from spectre_jax.core.completion import Completion
from spectre_jax.core.errors import SpectreError
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import EngineOutput, FinishReason, Logprob
from spectre_jax.engine.ipc.client import EngineClient, ServedModel
from spectre_jax.engine.ipc.messages import NewRequest
from spectre_jax.frontend.jobs import Job, Prompt, encode_prompt, make_job, naming_prompt
from spectre_jax.frontend.text_stream import TextStream
from spectre_jax.frontend.tool_calls import END_CALL


class Logprobs:
    """Holds logprobs in the runs that the engine sent. As separate objects, a large answer's take seconds to free."""

    def __init__(self) -> None:
        self._runs: list[Sequence[Logprob]] = []
        self._starts = [0]

    def extend(self, run: Sequence[Logprob]) -> None:
        self._runs.append(run)
        self._starts.append(self._starts[-1] + len(run))

    def since(self, start: int = 0) -> Iterator[Logprob]:
        first = bisect.bisect_right(self._starts, start) - 1
        return itertools.islice(itertools.chain.from_iterable(self._runs[first:]), start - self._starts[first], None)


@dataclasses.dataclass
class Generation:
    """The output of one job so far."""

    index: int  # among the jobs submitted together
    request: NewRequest
    stream: TextStream
    output_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: Logprobs = dataclasses.field(default_factory=Logprobs)  # one for each id, if they were asked for
    prompt_logprobs: Logprobs = dataclasses.field(default_factory=Logprobs)
    weight_version: str | None = None  # None until the engine's first output
    finish_reason: FinishReason | Literal["abort"] | None = None
    cached_tokens: int = 0  # prompt tokens whose KV was reused
    drafted: int = 0  # draft tokens verified
    accepted: list[int] = dataclasses.field(default_factory=list)  # accepted draft tokens, for each pass after prefill

    @property
    def params(self) -> SamplingParams:
        return self.request.sampling.params

    @property
    def prompt_tokens(self) -> int:
        return self.request.sampling.prompt_len

    @property
    def passes(self) -> int:
        return len(self.accepted)

    @property
    def matched(self) -> str | int | None:
        """The stop string or stop token that ended the output, if one did."""
        return (self.stream.stopped_by or self.output_ids[-1]) if self.finish_reason == "stop" else None

    @property
    def is_cut(self) -> bool:
        """Tells whether something other than the model ended the output, perhaps in the middle of a tool call."""
        return self.finish_reason != "stop" or self.stream.stopped_by not in (None, END_CALL)

    def scored_output(self, start: int = 0) -> Iterator[tuple[int, Logprob]]:
        return zip(self.output_ids[start:], self.logprobs.since(start), strict=True)

    def scored_prompt(self) -> Iterator[tuple[int, Logprob | None]]:
        """Yields the prompt's tokens from `logprob_start_len` on, as far as they were scored. The first has None."""
        start = self.params.logprob_start_len
        tokens = [] if start is None else self.request.prompt[start:]
        return zip(tokens, itertools.chain([None], self.prompt_logprobs.since()), strict=False)

    def absorb(self, output: EngineOutput) -> None:
        self.cached_tokens = output.cached_tokens
        self.weight_version = output.weight_version
        self.finish_reason = output.finish_reason
        before = len(self.output_ids)
        for token in output.tokens:
            self.output_ids.append(token)
            ends = token in self.request.sampling.stop_ids
            if not ends or self.params.no_stop_trim:
                ends |= self.stream.push(token)
            if ends:
                self.finish_reason = "stop"
                break
        kept = len(self.output_ids) - before  # A stop string may end an accepted run early.
        if before:
            self.drafted += output.drafted
            self.accepted.append(min(output.accepted, kept))
        if output.prompt_logprobs:
            self.prompt_logprobs.extend(output.prompt_logprobs)
        if output.logprobs:
            self.logprobs.extend(output.logprobs[:kept])
        if self.finish_reason:
            self.stream.finish()

    def completion(self) -> Completion:
        assert self.finish_reason in ("stop", "length")
        assert self.weight_version
        scores_prompt = self.params.logprob_start_len is not None
        return Completion(
            text=self.stream.text,
            output_ids=self.output_ids,
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            spec_verify_ct=self.passes,
            logprobs=None if self.params.logprobs is None else list(self.logprobs.since()),
            prompt_ids=list(self.request.prompt),
            prompt_logprobs=[logprob for _, logprob in self.scored_prompt()] if scores_prompt else None,
            weight_version=self.weight_version,
        )


class Submission:
    """Follows jobs that were submitted together. Pass each delivered output to `absorb`, and `close` at the end."""

    def __init__(
        self,
        client: EngineClient,
        jobs: Sequence[Job],
        deliver: Callable[[int, EngineOutput], None],
        event_loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """Submits the jobs. `deliver` is called on `event_loop` or, without one, on a thread that it must not block."""
        self._client = client
        self.generations = [Generation(index, *job) for index, job in enumerate(jobs)]
        self.unfinished = len(jobs)
        indices = {job.request.id: index for index, job in enumerate(jobs)}

        def receive(output: EngineOutput) -> None:
            deliver(indices[output.request_id], output)

        client.submit([job.request for job in jobs], receive, event_loop)

    def absorb(self, index: int, output: EngineOutput) -> Generation | None:
        """Adds an output to its generation, and returns that if it gained a token or finished."""
        generation = self.generations[index]
        if generation.finish_reason:  # A stop string or an abort ended it before the engine knew.
            return None
        if output.error:
            self._fail(generation, output.error)
        if output.finish_reason == "abort":
            return self.abort(index)
        generation.absorb(output)
        if generation.finish_reason:
            self.unfinished -= 1
            if not output.finish_reason:
                self._client.abort(generation.request.id)
        return generation if output.tokens or generation.finish_reason else None

    def abort(self, index: int) -> Generation | None:
        """Ends a generation with the output that it has, and returns it. Returns None if it had already ended."""
        generation = self.generations[index]
        if generation.finish_reason:
            return None
        generation.finish_reason = "abort"
        generation.stream.finish()
        self.unfinished -= 1
        self._client.abort(generation.request.id)
        return generation

    def withdraw(self, index: int) -> None:
        """Stops the engine's work on a generation now. Its delivered outputs can still be absorbed until `abort`."""
        if not self.generations[index].finish_reason:
            self._client.abort(self.generations[index].request.id)

    def close(self) -> None:
        for index in range(len(self.generations)):
            self.abort(index)

    def _fail(self, generation: Generation, error: SpectreError) -> NoReturn:
        prompts = list(dict.fromkeys(id(each.request.prompt) for each in self.generations))  # Samples share a list.
        with naming_prompt(prompts.index(id(generation.request.prompt)), len(prompts)):
            raise error


def run_jobs(client: EngineClient, jobs: Sequence[Job]) -> Generator[Generation, None, None]:
    """Yields a generation each time it advances. Leaving early aborts the rest."""
    outputs: queue.SimpleQueue[tuple[int, EngineOutput]] = queue.SimpleQueue()
    submission = Submission(client, jobs, lambda *item: outputs.put(item))
    try:
        while submission.unfinished:
            if generation := submission.absorb(*outputs.get()):
                yield generation
    finally:
        submission.close()


def stream(served: ServedModel, prompts: Iterable[tuple[Prompt, SamplingParams]]) -> Generator[Generation, None, None]:
    """Runs one sample of each prompt, with no chat template, and yields a generation each time it advances."""
    jobs = [make_job(served, encode_prompt(served, prompt), params) for prompt, params in prompts]
    yield from run_jobs(served.client, jobs)
