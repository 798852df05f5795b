"""Futures, callbacks, asyncio, deadlines and cancellation."""

import asyncio
import math
import queue
import time
import weakref

import numpy as np
import pytest
from support import BRIEF, PATIENCE, eventually, results, wait_for_pending

import tensorferry as ferry


@pytest.fixture
def busy(rig):
    """A server whose "f" is held up in its first call: (server, client, gate)."""
    gate = rig.gate()
    server, client = rig.serve(gate)
    client.f.submit("first")
    gate.wait_for_entry()
    return server, client, gate


def assert_only_the_first_call_ran(server, client, gate):
    wait_for_pending(server, "f", 0)
    gate.open()
    assert client.f("last") == "last"
    assert gate.seen == ["first", "last"]


def test_future_gives_its_result_again_and_again(busy):
    _, client, gate = busy
    future = client.f.submit(np.ones(2))
    assert isinstance(future, ferry.Future)
    assert not future.done()
    gate.open()
    assert future.result() is future.result(timeout=0)
    assert future.done()
    assert future.exception() is None
    assert not future.cancel()
    assert future.result().tolist() == [1, 1]


def test_failed_future_returns_and_raises_its_error(echo_client):
    future = echo_client.missing.submit()
    assert isinstance(future.exception(PATIENCE), ferry.NotFound)
    for _ in range(2):
        with pytest.raises(ferry.NotFound):
            future.result()


def test_waiting_too_briefly_does_not_cancel(busy):
    _, client, gate = busy
    future = client.f.submit(1)
    with pytest.raises(TimeoutError):
        future.result(BRIEF)
    with pytest.raises(TimeoutError):
        future.exception(timeout=0)
    assert not future.done()
    gate.open()
    assert future.result(PATIENCE) == 1


def test_future_completes_while_nobody_waits(echo_client):
    future = echo_client.echo.submit(1)
    eventually(future.done)
    assert future.result(0) == 1


def test_callbacks_run_once_in_order_with_their_future(busy):
    _, client, gate = busy
    called = queue.SimpleQueue()
    future = client.f.submit(1)
    for index in range(3):
        future.add_done_callback(lambda done, index=index: called.put((index, done)))
    assert called.empty()
    gate.open()
    assert [called.get(timeout=PATIENCE) for _ in range(3)] == [(i, future) for i in range(3)]
    future.add_done_callback(called.put)
    assert called.get(timeout=PATIENCE) is future
    assert called.empty()


@pytest.mark.parametrize("ending", ["cancel", "deadline", "close"])
def test_callback_runs_however_the_call_ends(busy, ending):
    _, client, _ = busy
    called = queue.SimpleQueue()
    future = client.f.submit(1, timeout=BRIEF if ending == "deadline" else PATIENCE)
    future.add_done_callback(called.put)
    if ending == "cancel":
        future.cancel()
    elif ending == "close":
        client.close(grace=0)
    with pytest.raises(ferry.DeadlineExceeded if ending == "deadline" else ferry.Cancelled):
        called.get(timeout=PATIENCE).result()


def test_callback_of_a_dropped_future_may_call_and_is_then_freed(busy):
    _, client, gate = busy
    called = queue.SimpleQueue()

    def callback(done):
        called.put(client.echo(done.result() + 1))

    client.f.submit(1).add_done_callback(callback)
    alive = weakref.ref(callback)
    del callback
    gate.open()
    assert called.get(timeout=PATIENCE) == 2
    eventually(lambda: alive() is None)


def test_callback_that_raises_is_logged_and_stops_no_other(local, caplog):
    gate = local.gate()
    _, client = local.serve(gate)
    called = queue.SimpleQueue()
    future = client.f.submit(1)
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(called.put)
    gate.open()
    assert called.get(timeout=PATIENCE).result() == 1
    assert "ZeroDivisionError" in caplog.text


def test_call_of_a_dropped_future_still_runs(busy):
    _, client, gate = busy
    client.f.submit("dropped")
    gate.open()
    client.f("last")
    assert gate.seen == ["first", "dropped", "last"]


def test_call_cancelled_while_queued_never_runs(busy):
    server, client, _ = busy
    future = client.f.submit("cancelled")
    wait_for_pending(server, "f", 1)
    assert future.cancel()
    assert future.done()
    with pytest.raises(ferry.Cancelled):
        future.result()
    assert_only_the_first_call_ran(*busy)


def test_call_that_expires_while_queued_never_runs(busy):
    _, client, _ = busy
    start = time.monotonic()
    with pytest.raises(ferry.DeadlineExceeded):
        client.f("expired", timeout=BRIEF)
    assert time.monotonic() - start >= BRIEF
    client.echo("the server has read the call")
    assert_only_the_first_call_ran(*busy)


def test_call_with_no_time_left_never_runs(busy):
    _, client, _ = busy
    assert isinstance(client.f.submit("late", timeout=0).exception(), ferry.DeadlineExceeded)
    assert_only_the_first_call_ran(*busy)


def test_late_reply_of_an_abandoned_call_reaches_nobody(rig):
    gate = rig.gate()
    _, client = rig.serve(gate, num_threads=2)
    cancelled = client.f.submit(np.zeros(10_000))
    gate.wait_for_entry()
    cancelled.cancel()
    with pytest.raises(ferry.DeadlineExceeded) as caught:
        client.f("expired", timeout=BRIEF)
    assert caught.value.may_have_run
    gate.open()
    assert results([client.f.submit(tag) for tag in range(10)]) == list(range(10))
    with pytest.raises(ferry.Cancelled) as caught:
        cancelled.result()
    assert caught.value.may_have_run


def test_timeout_of_a_call_replaces_the_clients(rig, busy):
    server, _, gate = busy
    client = rig.connect(server.address, timeout=BRIEF)
    patient = client.f.submit(1, timeout=math.inf)
    with pytest.raises(ferry.DeadlineExceeded):
        client.f(2)
    gate.open()
    assert patient.result(PATIENCE) == 1


@pytest.mark.parametrize("timeout", [math.nan, "1"], ids=repr)
def test_timeout_must_be_a_number(local, timeout):
    _, client = local.serve()
    with pytest.raises((TypeError, ValueError), match="timeout"):
        client.f(1, timeout=timeout)


def test_futures_and_aio_can_be_awaited(echo_client):
    async def main():
        assert await echo_client.echo.submit("future") == "future"
        calls = [echo_client.echo.aio(tag) for tag in range(200)]
        assert await asyncio.gather(*calls) == list(range(200))
        with pytest.raises(ferry.NotFound):
            await echo_client.missing.aio()

    asyncio.run(main())


def test_aio_has_a_deadline(busy):
    _, client, _ = busy

    async def main():
        await client.f.aio(1, timeout=BRIEF)

    with pytest.raises(ferry.DeadlineExceeded):
        asyncio.run(main())


def test_event_loop_runs_while_aio_waits_for_a_server(rig):
    address = rig.vacant_address()

    async def main():
        task = asyncio.ensure_future(rig.client(address).echo.aio(1))
        await asyncio.sleep(0)
        assert not task.done()
        rig.server(address).start()
        return await task

    assert asyncio.run(main()) == 1


def test_cancelling_a_task_cancels_its_call(busy):
    server, client, _ = busy

    async def main():
        task = asyncio.ensure_future(client.f.aio("cancelled"))
        await asyncio.to_thread(wait_for_pending, server, "f", 1)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert_only_the_first_call_ran(*busy)


def test_asyncio_wait_says_that_it_needs_a_task(rig):
    gate = rig.gate()
    _, client = rig.serve(gate)

    async def main():
        future = client.f.submit(1)
        with pytest.raises(TypeError, match="ensure_future"):
            await asyncio.wait([future])
        gate.open()
        (done,), _ = await asyncio.wait([asyncio.ensure_future(future)])
        return done.result()

    assert asyncio.run(main()) == 1
