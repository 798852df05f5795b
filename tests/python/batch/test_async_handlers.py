"""`async def` handlers. test_generators.py has what async generators share with plain ones."""

import asyncio
import sys
import threading

import numpy as np
import pytest
from support import BRIEF, PATIENCE, eventually, method_stats, results, wait_for_pending

import tensorferry as ferry


class Waiter:
    """A handler that waits until it is released, and records how each of its calls ended."""

    def __init__(self):
        self.entered = []
        self.cancelled = []
        self.is_released = False

    async def __call__(self, value):
        self.entered.append(value)
        try:
            while not self.is_released:
                await asyncio.sleep(0.002)
        except asyncio.CancelledError:
            self.cancelled.append(value)
            raise
        return value

    async def stream(self, value):
        yield "first"
        yield await self(value)

    def wait_for_entries(self, count):
        eventually(lambda: len(self.entered) == count)


async def double(x):
    await asyncio.sleep(0)
    return 2 * x


@pytest.mark.parametrize("handler", [double, lambda x: double(x)], ids=["declared", "returned"])
def test_result_of_a_coroutine_is_the_reply(rig, handler):
    _, client = rig.serve(handler)
    assert results([client.f.submit(n) for n in range(100)]) == list(range(0, 200, 2))
    assert list(client.f.stream(x=4)) == [8]


def test_calls_start_in_order_and_run_at_once_up_to_max_concurrency(local):
    waiter = Waiter()
    server, client = local.serve(waiter, max_concurrency=5)
    futures = [client.f.submit(n) for n in range(8)]
    waiter.wait_for_entries(5)
    wait_for_pending(server, "f", 3)
    futures[0].cancel()
    waiter.wait_for_entries(6)
    assert method_stats(server, "f")["pending"] == 2
    waiter.is_released = True
    assert results(futures[1:]) == list(range(1, 8))
    assert waiter.entered == list(range(8))


def test_handlers_of_a_server_share_a_loop_of_their_own(local):
    async def loop_id():
        return id(asyncio.get_running_loop())

    server = local.server()
    server.bind("f", loop_id)
    server.bind("g", loop_id)
    client = local.start(server)
    assert client.f() == client.g() != local.serve(loop_id)[1].f()


@pytest.mark.parametrize("kind", [KeyError, SystemExit, KeyboardInterrupt, asyncio.CancelledError])
def test_what_a_coroutine_raises_reaches_its_caller(local, kind):
    async def handler(fails):
        if fails:
            raise kind("why")
        return "well"

    _, client = local.serve(handler)
    with pytest.raises(ferry.RemoteError, match=f"{kind.__name__}.*why"):
        client.f(True)
    assert client.f(False) == "well"


def test_exit_in_a_task_of_a_handler_does_not_end_the_loop(local):
    async def leave():
        sys.exit(3)

    async def handler(leaves):
        return await asyncio.create_task(leave() if leaves else double(1))

    _, client = local.serve(handler)
    with pytest.raises(ferry.RemoteError, match="SystemExit"):
        client.f(True)
    assert client.f(False) == 2


@pytest.mark.parametrize("way", ["cancel", "deadline", "disconnect", "stop"])
@pytest.mark.parametrize("streams", [False, True])
def test_coroutine_is_cancelled_when_its_caller_has_gone(rig, way, streams):
    waiter = Waiter()
    server, client = rig.serve(waiter.stream if streams else waiter)
    start = client.f.stream if streams else client.f.submit
    call = start(1, timeout=1 if way == "deadline" else PATIENCE)
    waiter.wait_for_entries(1)
    if way == "cancel":
        call.close() if streams else call.cancel()
    elif way != "deadline":
        client.close(grace=0) if way == "disconnect" else server.stop(grace=0)
    eventually(lambda: waiter.cancelled == [1])


def test_batch_is_cancelled_only_with_its_last_caller(local):
    waiter = Waiter()
    _, client = local.serve(waiter, batch_size=2, max_wait=float("inf"))
    futures = [client.f.submit(np.float32(n)) for n in range(4)]
    waiter.wait_for_entries(2)
    for index in (0, 2, 3):
        futures[index].cancel()
    eventually(lambda: waiter.cancelled)
    waiter.is_released = True
    assert futures[1].result() == 1
    assert [batch.tolist() for batch in waiter.cancelled] == [[2, 3]]


def test_calls_gather_into_a_batch_while_the_others_run(local):
    waiter = Waiter()
    server, client = local.serve(waiter, batch_size=8, collate="list", max_concurrency=1)
    futures = [client.f.submit(0)]
    waiter.wait_for_entries(1)
    futures += [client.f.submit(n) for n in range(1, 6)]
    wait_for_pending(server, "f", 5)
    waiter.is_released = True
    assert results(futures) == list(range(6))
    assert waiter.entered == [[0], [1, 2, 3, 4, 5]]


def test_context_is_each_coroutines_own_also_in_its_tasks_and_threads(local):
    barrier = asyncio.Barrier(3)

    async def in_task():
        return ferry.context()

    async def handler(x):
        context = ferry.context()
        await barrier.wait()
        assert context is ferry.context() is await asyncio.create_task(in_task())
        assert context is await asyncio.to_thread(ferry.context)
        return context.calls[0].specs[0].shape

    _, client = local.serve(handler)
    assert results([client.f.submit(np.zeros(n)) for n in range(3)]) == [(0,), (1,), (2,)]


def test_pause_waits_for_running_coroutines(local):
    waiter = Waiter()
    server, client = local.serve(waiter)
    future = client.f.submit(1)
    waiter.wait_for_entries(1)
    with pytest.raises(ferry.DeadlineExceeded), server.paused("f", BRIEF):
        pass
    waiter.is_released = True
    with server.paused("f", PATIENCE):
        assert future.result() == 1


def test_coroutine_may_call_its_own_server_and_stop_it(local):
    async def handler():
        result = await client.echo.aio(5)
        server.stop()
        await asyncio.sleep(BRIEF)
        return result

    server, client = local.serve(handler)
    assert client.f() == 5
    server.wait(PATIENCE)


def test_timeout_around_a_yield_reaches_a_stalled_generator(local):
    expired = threading.Event()

    async def produce():
        try:
            async with asyncio.timeout(BRIEF):
                asyncio.get_running_loop().call_later(2 * BRIEF, expired.set)
                while True:
                    yield "item"
        except TimeoutError:
            yield "late"

    _, client = local.serve(produce)
    stream = client.f.stream()
    assert expired.wait(PATIENCE)
    assert list(stream)[-1] == "late"


def test_bad_options_are_refused(local):
    server = local.server()
    with pytest.raises(ValueError, match="max_concurrency"):
        server.bind("f", double, max_concurrency=0)
    with pytest.raises(ferry.InvalidArgument, match="state="):
        server.bind("f", double, state=np.zeros(1))
