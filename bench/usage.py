"""The processes of the `idle` and `million-calls` rows, which report what they use."""

import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil  # type: ignore[import-untyped]

import tensorferry as ferry
from bench.child import answer, orders
from bench.links import LOOPBACK
from bench.links.ours import connect
from bench.processes import Child, ask_all
from bench.work import Floats, Vector, WrongResult, echo

MEASURE, WORK = "measure", "work"

# How long processes are left alone before they count as idle, so that pools can shrink.
SETTLE_SECONDS = 2.0

STEP_CALLS = 100_000  # For each order to work.
MIX_CALLS = 100  # In one pass of `mix`.

VECTOR = Vector(128)


class Usage(NamedTuple):
    clock_seconds: float
    cpu_seconds: float
    resident_kib: float
    descriptors: int
    threads: int

    def cpu_percent_since(self, start: "Usage") -> float:
        elapsed = self.clock_seconds - start.clock_seconds
        return 100 * (self.cpu_seconds - start.cpu_seconds) / elapsed


def obey(work: Callable[[], None] = lambda: None) -> None:
    """Answers MEASURE with this process's usage, and WORK by calling `work`."""
    process = psutil.Process()
    for order in orders():
        if order == WORK:
            work()
            gc.collect()
            answer("done")
        else:
            clocks = time.monotonic(), time.process_time()
            resident_kib = process.memory_info().rss / 1024
            answer(Usage(*clocks, resident_kib, process.num_fds(), process.num_threads()))


def measure(children: Sequence[Child]) -> list[Usage]:
    """The parent's end of `obey`."""
    return [Usage(*fields) for fields in ask_all(children, MEASURE)]


def serve() -> None:
    counter = itertools.count(1)

    def fail(value: object) -> None:
        raise ValueError("this method always fails")

    with ferry.Server(f"{LOOPBACK}:0") as server:
        server.bind("echo", echo)
        server.bind("batched", echo, batch_size=8)
        server.bind("count", lambda value: next(counter))
        server.bind("fail", fail)
        server.start()
        answer(server.address)
        obey()


def hold_clients(address: str, count: int, calls: int) -> None:
    """Its work is to connect `count` clients, make `calls` calls on each, and keep them."""
    clients = []
    requests = VECTOR.requests(calls)

    def work() -> None:
        for _ in range(count):
            clients.append(connect(address))
            call = clients[-1]["echo"]
            for request in requests:
                reply = call(request)
            VECTOR.check(request, reply)

    obey(work)


@contextmanager
def raises(expected: type[Exception]) -> Iterator[None]:
    with suppress(expected):
        yield
        raise WrongResult(f"a call did not raise {expected.__name__}")


def mix(client: ferry.Client, requests: list[Floats], large: Floats, counted: int) -> int:
    """Makes MIX_CALLS calls. Takes and returns the number of calls of "count" so far."""
    plain, batched, dropped = requests[:50], requests[50:74], requests[74:92]
    for request in plain:
        VECTOR.check(request, client.echo(request))
    futures = [client.batched.submit(request) for request in batched]
    for request, future in zip(batched, futures, strict=True):
        VECTOR.check(request, future.result())

    for request in dropped:
        client.count.submit(request)
    counted += len(dropped) + 1
    if (ran := client.count(None)) != counted:
        raise WrongResult(f"{ran} of {counted} calls ran, with most of their futures dropped")

    VECTOR.check(large, client.echo(large))
    client.echo.submit(large)
    client.fail.submit(request)
    client.echo.submit(request).cancel()
    with raises(ferry.RemoteError):
        client.fail(request)
    with raises(ferry.NotFound):
        client.call("missing", (request,))
    with suppress(ferry.DeadlineExceeded):
        client.call("echo", (request,), timeout=1e-6)
    return counted


def mixing_client(address: str) -> None:
    """Its work is to make STEP_CALLS calls of all kinds."""
    client = connect(address)
    requests = VECTOR.requests(MIX_CALLS)
    [large] = Vector(16 << 10).requests(1)
    counted = 0

    def work() -> None:
        nonlocal counted
        for _ in range(STEP_CALLS // MIX_CALLS):
            counted = mix(client, requests, large, counted)

    obey(work)
