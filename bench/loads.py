"""What client processes run. Each answers once when it is ready, and then once for each order."""

import asyncio
import itertools
import statistics
import time
from typing import Any, cast

import numpy as np

from bench.child import answer, orders
from bench.links import AsyncLink, Link
from bench.work import AsyncCall, Work

DISTINCT_REQUESTS = 32
MAX_WARM_UP_SECONDS = 1.5


def time_calls(link: Link[Any], work: Work, address: str, block: int) -> None:
    """For each order of some seconds, calls for that long and answers the median time of a call.

    The clock is read around `block` calls, so that its own cost does not weigh on a fast link. The
    last reply of each block is checked off the clock. `c/echo.c` does the same.
    """
    call = link.connect(work, address)
    requests = [link.convert(request) for request in work.requests(2 * block)]
    blocks = itertools.cycle((requests[:block], requests[block:]))
    answer("ready")
    for seconds in orders():
        times: list[float] = []
        end = time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            requests = next(blocks)
            start = time.perf_counter()
            for request in requests:
                reply = call(request)
            times.append((time.perf_counter() - start) / block)
            work.check(request, reply)
        answer(statistics.median(times))


def count_calls(link: Link[Any], work: Work, address: str, seed: int) -> None:
    """For each order of two clock readings, calls from now on and counts the replies between them.

    Afterwards it checks the latest reply to each of its requests.
    """
    call = link.connect(work, address)
    requests = work.requests(DISTINCT_REQUESTS, seed)
    converted = [link.convert(request) for request in requests]
    work.check(requests[0], call(converted[0]))
    answer("ready")
    for start, end in orders():
        count = 0
        replies = {}
        for index, request in itertools.cycle(enumerate(converted)):
            replies[index] = call(request)
            now = time.monotonic()
            if now >= end:
                break
            count += now >= start
        work.check(np.stack(requests[: len(replies)]), np.stack(list(replies.values())))
        answer(count)


def count_submitted(
    link: Link[Any], work: Work, address: str, clients: int, warm_up_calls: int
) -> None:
    """As `count_awaited`, for `clients` connections whose calls have `submit`."""
    submits = [cast(Any, link.connect(work, address)).submit for _ in range(clients)]
    requests = [work.requests(2, seed) for seed in range(clients)]
    # A connection's first calls touch its memory for the first time, and in a crowd each makes few.
    warm_end = time.perf_counter() + MAX_WARM_UP_SECONDS
    for submit, own in zip(submits, requests, strict=True):
        for _ in range(warm_up_calls if time.perf_counter() < warm_end else 0):
            submit(own[0]).result()
    answer("ready")
    for seconds in orders():
        start = time.perf_counter()
        futures = [submit(own[0]) for submit, own in zip(submits, requests, strict=True)]
        laps = 1
        while time.perf_counter() < start + seconds:
            for index, submit in enumerate(submits):
                futures[index].result()
                futures[index] = submit(requests[index][laps % 2])
            laps += 1
        replies = [future.result() for future in futures]
        elapsed = time.perf_counter() - start
        for own, reply in zip(requests, replies, strict=True):
            work.check(own[(laps - 1) % 2], reply)
        answer(elapsed / (laps * clients))


def count_awaited(link: AsyncLink[Any], work: Work, address: str, tasks: int) -> None:
    """For each order of some seconds, has `tasks` tasks call, and answers the time for each call.

    The time runs until every call is back. Each task's last reply is checked off the clock.
    """
    requests = [work.requests(2, seed) for seed in range(tasks)]

    async def keep_calling(call: AsyncCall, own: list[Any], end: float) -> tuple[int, Any, Any]:
        count = 0
        while not count or time.perf_counter() < end:
            request = own[count % 2]
            reply = await call(request)
            count += 1
        return count, request, reply

    async def run() -> None:
        callers = link.callers(work, address, tasks)
        answer("ready")
        for seconds in orders():
            start = time.perf_counter()
            tallies = await asyncio.gather(
                *map(keep_calling, callers, requests, itertools.repeat(start + seconds))
            )
            elapsed = time.perf_counter() - start
            for _, request, reply in tallies:
                work.check(request, reply)
            answer(elapsed / sum(count for count, _, _ in tallies))

    asyncio.run(run())


def burn() -> None:
    """Keeps a core busy."""
    answer("ready")
    while True:
        pass
