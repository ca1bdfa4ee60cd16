"""Puts load on a server: Poisson arrivals under a cap on concurrency."""

import asyncio
import contextlib
import itertools
import logging
import random
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Self

from spectre_jax import logs
from spectre_jax.core.errors import InputError
from spectre_jax.tools.bench import servers
from spectre_jax.tools.bench.client import Client, ServerError, request_body
from spectre_jax.tools.bench.datasets import Example, fit
from spectre_jax.tools.bench.results import WARMUP_TOKENS, Method, Run, Sample, figures, speculation_figures
from spectre_jax.weights.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_MOST_BACKGROUND = 512  # requests under way; more would mean only that the drafter can't keep up


class Driver:
    """Sends a dataset's prompts to one server. Request `i` has prompt `i`, and the seed `i`."""

    def __init__(self, client: Client, api: str, model: str, examples: Sequence[Example], method: Method) -> None:
        self.client, self.model = client, model
        self._api, self._examples, self._method = api, examples, method
        self.cut_prompts = 0
        self._prompts: Sequence[Example | list[int]] = examples

    @classmethod
    async def open(
        cls, client: Client, api: str, examples: Sequence[Example], method: Method, tokenizer: str | None, raw: bool
    ) -> Self:
        model = await client.model_name()
        context = await servers.context_length(client) if any(each.may_be_cut for each in examples) else None
        encoder: Tokenizer | None = None
        if api == "generate":
            encoder = await client.tokenizer(tokenizer)
        elif context:
            encoder = await _tokenizer_if_any(client, tokenizer)
        fitted = fit(examples, encoder, context, method.max_new_tokens) if encoder and context else examples
        driver = cls(client, api, model, fitted, method)
        driver.cut_prompts = sum(after is not before for before, after in zip(examples, fitted, strict=True))
        if encoder and api == "generate":
            driver._prompts = [example.encode(encoder, raw=raw) for example in fitted]
        return driver

    async def warm_up(self, concurrency: int) -> None:
        new_tokens = min(WARMUP_TOKENS, self._method.max_new_tokens)
        await self._send_all(self._method.warmup, concurrency, new_tokens)

    async def repeat(self, run: Run, numbers: range, background: "Background | None", *, asks_server: bool) -> None:
        """Adds one repeat's figures to `run`. With `asks_server`, the server may supply the accepted length."""
        since = (await self.client.offered("/round_history?since=inf")).get("now")
        before = await servers.engine_status(self.client)
        async with contextlib.AsyncExitStack() as stack:
            visits = await stack.enter_async_context(background.running()) if background else []
            absent = await stack.enter_async_context(servers.watching_drafters(self.client))
            advance = stack.enter_context(logs.progress(f"{run.mode}, batch {run.batch}", len(numbers), "requests"))
            samples = await self._send_all(numbers, run.batch, self._method.max_new_tokens, advance)
        if samples and all(sample.error for sample in samples):
            raise ServerError(f"every request failed: {samples[0].error}")
        history = None if since is None else await self.client.offered(f"/round_history?since={since}")
        after = await servers.engine_status(self.client)
        found = figures(samples, visits) | speculation_figures(before, after, sum(each.tokens for each in samples))
        if asks_server and self._api != "generate" and isinstance(length := after.get("avg_spec_accept_length"), float):
            found["accept_length"] = length  # OpenAI's answers don't report it, so it is the mean since the start.
        if background:
            found["background_unfinished"] = background.unfinished
        run.add(found, history or None)
        run.errors = list(dict.fromkeys([*run.errors, *(each.error for each in (*samples, *visits) if each.error)]))
        for address in sorted(absent):
            run.warn(servers.absence_warning(address))
        run.example = (self._examples[numbers[0] % len(self._examples)].text, samples[0].text)

    async def send(self, number: int, new_tokens: int | None = None) -> Sample:
        prompt, method = self._prompts[number % len(self._prompts)], self._method
        length = new_tokens or method.max_new_tokens
        body = request_body(self._api, self.model, prompt, length, method.temperature, number)
        sample = await self.client.stream(self._api, body)
        if not sample.error and sample.tokens < length:
            sample.error = "an answer was short: the server ignores ignore_eos, or its context is full"
        if sample.error:
            sample.error = f"{self._examples[number % len(self._examples)].place}: {sample.error}"
        return sample

    async def _send_all(
        self, numbers: range, concurrency: int, new_tokens: int, advance: Callable[[int], object] = lambda _: None
    ) -> list[Sample]:
        """Sends these prompts. As in SGLang's benchmark, a request's clock starts when the cap lets it through."""
        cap, rate = asyncio.Semaphore(concurrency), self._method.request_rate

        async def arrive(number: int, delay: float) -> Sample:
            await asyncio.sleep(delay)
            async with cap:
                sample = await self.send(number, new_tokens)
            advance(1)
            return sample

        delays = itertools.accumulate(_gaps(rate, numbers.start), initial=0.0) if rate else itertools.repeat(0.0)
        return await asyncio.gather(*map(arrive, numbers, delays))


class Background:
    """Poisson traffic from the drafter's own users, which runs beside the measured load."""

    def __init__(self, driver: Driver, rate: float) -> None:
        self.model = driver.model
        self.unfinished = 0  # at the end of the last repeat
        self._driver, self._gaps, self._numbers = driver, _gaps(rate, 0), itertools.count()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[list[Sample]]:
        """Yields a list of the requests that have ended. Those still under way at the end are dropped."""
        samples: list[Sample] = []
        tasks: set[asyncio.Task[None]] = set()

        async def visit() -> None:
            samples.append(await self._driver.send(next(self._numbers)))

        async def arrive() -> None:
            for gap in self._gaps:
                await asyncio.sleep(gap)
                if len(tasks) <= _MOST_BACKGROUND:
                    tasks.add(task := asyncio.create_task(visit()))
                    task.add_done_callback(tasks.discard)

        tasks.add(asyncio.create_task(arrive()))
        try:
            yield samples
        finally:
            self.unfinished = sum(not task.done() for task in tasks) - 1
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def _tokenizer_if_any(client: Client, given: str | None) -> Tokenizer | None:
    """Returns None if the server's tokenizer can't be had. OpenAI's routes need it only to cut long prompts."""
    try:
        return await client.tokenizer(given)
    except InputError as error:
        if given:
            raise
        logger.warning("prompts past the context can't be cut: %s", error)
        return None


def _gaps(rate: float, seed: int) -> Iterable[float]:
    return map(random.Random(seed).expovariate, itertools.repeat(rate))
