"""The reader's side of a stream: `for`, `async for`, leaving, and every way to be cut."""

import asyncio
import contextlib
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import BRIEF, PATIENCE, Child, Rig, assert_same, eventually, isolated, method_stats

import tensorferry as ferry
from rpc.test_memory import MIB, assert_flat

FIRST_WINDOW = 16


def count(end=None, size=0, fails=False):
    for index in itertools.islice(itertools.count(), end):
        yield np.full(size, index, np.int32) if size else index
    if fails:
        raise ValueError("as asked")


def open_streams(server):
    return method_stats(server, "f")["streams"]


def read_until_error(stream, error):
    """The items before the error, which must then come each time."""
    items = []
    for _ in range(2):
        with pytest.raises(error):
            items.extend(stream)
    return items


@pytest.mark.parametrize(("end", "size"), [(0, 0), (5000, 0), (100, 3000), (6, MIB)])
def test_items_come_in_order_and_a_plain_call_gives_their_list(rig, end, size):
    server, client = rig.serve(count)
    expected = list(count(end, size))
    stream = client.f.stream(end, size=size)
    assert isinstance(stream, ferry.Stream)
    assert_same(list(stream), expected)
    assert list(stream) == []
    assert_same(client.f(end, size), expected)
    assert open_streams(server) == 0


def test_error_comes_after_the_items_before_it(rig):
    _, client = rig.serve(count)
    assert read_until_error(client.f.stream(40, fails=True), ferry.RemoteError) == [*range(40)]


def test_none_is_an_item_like_any_other(local):
    _, client = local.serve(lambda: (yield from [None, 0, None]))
    assert list(client.f.stream()) == [None, 0, None]


def test_method_that_does_not_stream_gives_its_result_as_the_only_item(local):
    _, client = local.serve(lambda rows: rows + 1, batch_size=4)
    assert list(client.echo.stream([1, 2])) == [[1, 2]]
    assert_same(list(client.f.stream(np.ones(2))), [np.full(2, 2.0)])
    assert not client.methods()["f"]["streams"]
    assert read_until_error(client.absent.stream(), ferry.NotFound) == []


def test_items_come_in_the_library_of_the_arguments(local):
    torch = pytest.importorskip("torch")
    _, client = local.serve(lambda rows: (yield from rows))
    items = list(client.f.stream(torch.eye(2)))
    assert torch.equal(torch.stack(items), torch.eye(2))


def test_stalled_readers_hold_up_nothing_else(rig):
    made = []

    def note():
        for index in itertools.count():
            made.append(index)
            yield index

    server, client = rig.serve(note)
    stalled = [client.f.stream() for _ in range(300)]
    assert list(itertools.islice(client.f.stream(), 2)) == [0, 1]
    eventually(lambda: made.count(FIRST_WINDOW - 1) >= 300)
    assert client.echo(1) == 1
    assert made.count(FIRST_WINDOW + 1) == 0
    assert list(itertools.islice(stalled[7], 100)) == [*range(100)]
    del stalled
    eventually(lambda: open_streams(server) == 0)


def test_leaving_in_any_way_ends_the_stream_on_the_server(rig):
    server, client = rig.serve(count)
    for _ in client.f.stream():
        break
    with client.f.stream() as left:
        next(left)
    closed = client.f.stream()
    closed.close()
    client.echo(0)
    eventually(lambda: open_streams(server) == 0)
    assert read_until_error(left, ferry.Cancelled) == []
    assert read_until_error(closed, ferry.Cancelled) == []


def test_closing_wakes_a_reader_in_another_thread(local):
    gate = local.gate()
    _, client = local.serve(gate)
    stream = client.f.stream(1)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, stream)
        gate.wait_for_entry()
        stream.close()
        assert isinstance(reading.exception(PATIENCE), ferry.Cancelled)


def test_threads_share_the_items(local):
    _, client = local.serve(count)
    stream = client.f.stream(20_000)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(list, [stream] * 4))
    assert sorted(itertools.chain(*parts)) == [*range(20_000)]


def test_timeout_of_the_call_cuts_the_stream_and_that_of_next_does_not(local):
    server, client = local.serve(count)
    items = read_until_error(client.f.stream(timeout=BRIEF), ferry.DeadlineExceeded)
    assert items == [*range(len(items))]
    eventually(lambda: open_streams(server) == 0)
    gate = local.gate()
    stream = local.serve(gate)[1].f.stream(7)
    with pytest.raises(ferry.DeadlineExceeded, match="goes on"):
        stream.next(timeout=BRIEF)
    gate.open()
    assert stream.next(PATIENCE) == 7
    with pytest.raises(StopIteration):
        stream.next()


def test_stream_outlives_a_dropped_client_but_not_a_closed_one(local):
    server, client = local.serve(count)
    assert list(ferry.Client(server.address).f.stream(100)) == [*range(100)]
    stream = client.f.stream()
    next(stream)
    client.close()
    read_until_error(stream, ferry.Cancelled)


def test_item_that_cannot_be_converted_is_not_skipped(local, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.Tensor, "to", lambda *_, **__: 1 / 0)
    server, _ = local.serve(lambda: (yield from [np.zeros(1), 1]))
    stream = local.client(server.address, device="meta").f.stream()
    with pytest.raises(ZeroDivisionError):
        next(stream)
    assert read_until_error(stream, ferry.Cancelled) == []


def test_stop_cuts_a_stream(rig):
    server, client = rig.serve(count)
    stream = client.f.stream()
    assert next(stream) == 0
    server.stop(grace=0)
    items = read_until_error(stream, ferry.Unavailable)
    assert items == [*range(1, len(items) + 1)]


def serve_count(link):
    with Rig(link) as rig:
        server = rig.server()
        server.bind("f", count)
        server.start()
        print(server.address)
        threading.Event().wait()


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_killed_server_cuts_a_stream(rig):
    child = rig.spawn(serve_count, rig.link)
    stream = rig.connect(child.read_line()).f.stream()
    assert next(stream) == 0
    child.kill()
    items = read_until_error(stream, ferry.Unavailable)
    assert items == [*range(1, len(items) + 1)]


def read_for_ever(address, shared_memory):
    stream = ferry.Client(address, shared_memory=shared_memory).f.stream()
    print(next(stream))
    sum(stream)


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_reader_that_is_stopped_or_killed_leaves_the_others_alone(rig):
    server, client = rig.serve(count)
    child = rig.spawn(read_for_ever, server.address, rig.shared_memory)
    assert child.read_line() == "0"
    child.process.send_signal(signal.SIGSTOP)
    assert list(client.f.stream(1000)) == [*range(1000)]
    child.kill()
    eventually(lambda: open_streams(server) == 0)


def interrupt_reading():
    with Rig("shm") as rig:
        gate = rig.gate()
        for stream in (rig.serve(count)[1].f.stream(), rig.serve(gate)[1].f.stream(7)):
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, BRIEF)
                sum(stream)  # No bytecode runs in there.
        gate.open()
        print(list(stream))


def test_interrupt_ends_a_busy_read_and_a_wait_and_loses_no_item():
    with Child.of(interrupt_reading) as child:
        assert child.finish() == "[7]\n"


def leave_a_stream_open(address):
    global kept
    kept = ferry.Client(address).f.stream()
    next(kept)


def test_exit_neither_waits_for_a_stream_nor_logs_it(local):
    server, _ = local.serve(count)
    child = local.spawn(leave_a_stream_open, server.address)
    child.finish()
    assert child.errors == ""
    eventually(lambda: open_streams(server) == 0)


@isolated
def test_forked_child_neither_reads_nor_ends_its_parents_stream(rig):
    _, client = rig.serve(count)
    stream = client.f.stream(100)
    assert next(stream) == 0
    if (pid := os.fork()) == 0:
        status = 1
        try:
            assert read_until_error(stream, ferry.Unavailable) == []
            stream.close()
            assert list(client.f.stream(3)) == [0, 1, 2]
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0
    assert list(stream) == [*range(1, 100)]


def test_async_for_reads_several_streams_at_once(rig):
    _, client = rig.serve(count)

    async def read(end):
        async with client.f.stream(end, fails=end == 300) as stream:
            return [item async for item in stream]

    async def main():
        return await asyncio.gather(read(0), read(2000), read(300), return_exceptions=True)

    nothing, many, failure = asyncio.run(main())
    assert (nothing, many) == ([], [*range(2000)])
    assert isinstance(failure, ferry.RemoteError)


def test_tasks_share_the_items(local):
    _, client = local.serve(count)
    stream = client.f.stream(2000)

    async def read():
        return [item async for item in stream]

    async def main():
        return await asyncio.gather(read(), read(), read())

    assert sorted(itertools.chain(*asyncio.run(main()))) == [*range(2000)]


def test_busy_stream_lets_other_tasks_run_and_cancelling_its_task_closes_it(local):
    server, client = local.serve(count)
    stream = client.f.stream()

    async def main():
        async with asyncio.timeout(BRIEF):
            async for _ in stream:
                pass

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert read_until_error(stream, ferry.Cancelled) == []
    eventually(lambda: open_streams(server) == 0)


def test_stream_is_opened_without_waiting_for_a_server(local):
    client = local.client(local.vacant_address(), connect_timeout=BRIEF)
    assert read_until_error(client.f.stream(), ferry.Unavailable) == []


def test_computation_cannot_read_a_stream(local):
    number = ferry.Spec((), "int64")
    _, client = local.serve(count, returns=number)
    with pytest.raises(ferry.InvalidArgument, match="no submit, stream"):
        ferry.computation(number)(lambda x: client.f.stream(x))
    with pytest.raises(ferry.InvalidArgument, match="it streams"):
        ferry.computation(number)(lambda x: client.f(x))


@pytest.mark.parametrize("link", ["shm"])
@isolated
def test_hundred_thousand_abandoned_streams_leave_nothing(rig):
    server, client = rig.serve(count)

    async def cancel_readers():
        tasks = [asyncio.ensure_future(anext(client.f.stream(1))) for _ in range(500)]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def abandon():
        for _ in range(2000):
            client.f.stream()
            client.f.stream(2, fails=True).close()
            client.f.stream(timeout=0)
            client.absent.stream()
        for _ in range(500):
            next(client.f.stream())
        asyncio.run(cancel_readers())
        with ferry.Client(server.address) as leaver:
            held = [leaver.f.stream() for _ in range(1000)]
            next(held[-1])
        client.echo(0)
        eventually(lambda: open_streams(server) == 0)

    assert_flat(abandon, 8, 4 * MIB)
