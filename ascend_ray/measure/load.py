"""Send requests at a given rate and concurrency, and note when each piece of each reply arrives."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from random import Random
from time import perf_counter
from typing import Any

from ascend_ray.console import log
from ascend_ray.measure.client import Client, ServerError, Usage
from ascend_ray.measure.vocabulary import PromptVocabulary
from ascend_ray.measure.workloads import Request, Units


@dataclass
class Trace:
    """One request's times, in seconds on one clock. It has a `usage` or an `error`, never both."""

    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that carried tokens
    ended: float = 0.0
    usage: Usage | None = None
    error: str | None = None


@dataclass(frozen=True)
class Target:
    """An endpoint, and the `fields` that go in every request to it: the model and how to sample."""

    client: Client
    fields: dict[str, Any]
    chat: bool = False

    async def send(self, request: Request) -> Trace:
        body = self.fields | request.body(self.chat) | {"stream_options": {"include_usage": True}}
        trace, usage = Trace(perf_counter()), None
        try:
            async for chunk in self.client.stream(body):
                usage = chunk.usage or usage
                if not chunk.choices:
                    continue
                trace.ended, choice = perf_counter(), chunk.choices[0]
                # Empty text is still a token (half a character, say), unless the chunk opens or closes the reply.
                if choice.answer or choice.reasoning or not (choice.delta.role or choice.finish_reason):
                    trace.arrivals.append(trace.ended)
            if usage is None:
                raise ServerError("the server reported no usage: it must support stream_options.include_usage")
        except ServerError as error:
            return Trace(trace.sent, trace.arrivals, perf_counter(), error=str(error))
        trace.usage = usage
        return trace

    async def check(self) -> None:
        """Raise the reason why no request could succeed, if one short request shows it."""
        if error := (await self.send(Request("Hello", 1))).error:
            raise ServerError(error)

    async def prompt_units(self, vocabulary: PromptVocabulary) -> Units:
        """Token ids, whose number is exact, if the endpoint takes them; words otherwise."""
        if self.chat:
            return vocabulary.words
        if error := (await self.send(Request([max(vocabulary.ids)], 1))).error:
            log.warning("Sending words, because token ids were refused: %s", error)
            return vocabulary.words
        return vocabulary.ids


def poisson_schedule(count: int, rate: float, rng: Random) -> list[float]:
    """Seconds from the start to each request.

    Given their number, Poisson arrivals are uniform over the period. Drawing them so keeps the mean rate from
    varying with the seed.
    """
    return [0.0, *sorted(rng.uniform(0, count / rate) for _ in range(count - 1))]


async def run_load(
    target: Target,
    requests: Sequence[Request],
    *,
    rate: float = inf,
    concurrency: int | None = None,
    seed: int = 0,
    advance: Callable[[int], None] = lambda amount: None,
) -> list[Trace]:
    """Return the requests' traces, in order. A request's clock starts when it is sent, not when it is due."""
    slots = asyncio.Semaphore(concurrency or len(requests))

    async def send(request: Request) -> Trace:
        trace = await target.send(request)
        slots.release()
        advance(1)
        return trace

    tasks, start = [], perf_counter()
    async with asyncio.TaskGroup() as group:
        for request, due in zip(requests, poisson_schedule(len(requests), rate, Random(seed)), strict=True):
            await asyncio.sleep(max(0, start + due - perf_counter()))
            await slots.acquire()
            tasks.append(group.create_task(send(request)))
    return [task.result() for task in tasks]
