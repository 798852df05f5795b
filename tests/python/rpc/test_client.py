"""A client's life: waiting for a server, losing it, closing, and back-pressure."""

import asyncio
import logging
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import BRIEF, PATIENCE, assert_same, echo, eventually, results, wait_for_pending

import tensorferry as ferry


def serve_until_input_ends(address, options):
    def hang():
        print("running")
        threading.Event().wait()

    with ferry.Server(address, **options) as server:
        server.bind("echo", echo)
        server.bind("hang", hang)
        server.bind("size", lambda tensor: tensor.size)
        server.start()
        print(server.address)
        sys.stdin.read()


def freeze(child):
    """Stops a process as a debugger would, and returns once it stands still."""
    child.process.send_signal(signal.SIGSTOP)
    os.waitpid(child.process.pid, os.WUNTRACED)


def test_client_may_be_made_before_its_server(rig):
    address = rig.vacant_address()
    client = rig.client(address)
    futures = [client.echo.submit(tag) for tag in range(5)]
    with pytest.raises(TimeoutError):
        futures[0].result(BRIEF)
    rig.server(address).start()
    assert results(futures) == list(range(5))
    assert client.transport == rig.transport


def test_missing_server_ends_a_call_at_its_deadline_or_the_connect_timeout(rig):
    address = rig.vacant_address()
    cases = [
        (rig.client(address, timeout=BRIEF), ferry.DeadlineExceeded),
        (rig.client(address, connect_timeout=BRIEF), ferry.Unavailable),
    ]
    for client, expected in cases:
        with pytest.raises(expected) as caught:
            client.echo(1)
        assert address in str(caught.value)
        assert not caught.value.may_have_run
        assert isinstance(client.echo.submit(1).exception(PATIENCE), expected)
    rig.server(address).start()
    assert cases[0][0].echo(1, timeout=PATIENCE) == 1


def test_connect_reports_a_missing_server(rig):
    address = rig.vacant_address()
    with pytest.raises(ferry.DeadlineExceeded):
        rig.client(address).connect(timeout=BRIEF)
    with pytest.raises(ferry.Unavailable):
        rig.client(address, connect_timeout=BRIEF).connect()


def test_waiting_for_a_server_is_logged_once(local, caplog):
    caplog.set_level(logging.INFO)
    address = local.vacant_address()
    caplog.clear()
    client = local.client(address)
    futures = [client.echo.submit(tag) for tag in range(3)]
    eventually(lambda: address in caplog.text)
    with pytest.raises(TimeoutError):
        futures[0].result(0.5)
    assert sum(address in message for message in caplog.messages) == 1


def test_calls_that_ended_before_the_server_came_never_run(rig):
    address = rig.vacant_address()
    client = rig.client(address)
    client.f.submit("cancelled").cancel()
    client.f.submit("expired", timeout=BRIEF).exception()
    seen = []
    server = rig.server(address)
    server.bind("f", seen.append)
    server.start()
    client.f("last")
    assert seen == ["last"]


def test_client_outlives_restarts(rig):
    server, client = rig.serve()
    kept = []
    for tag in range(3):
        kept.append(client.echo(np.full(10_000, tag)))
        server.stop()
        server = rig.server(server.address)
        server.start()
    assert client.echo(1) == 1
    assert client.transport == rig.transport
    assert_same(kept, [np.full(10_000, tag) for tag in range(3)])


def test_killed_server_fails_sent_calls_which_never_run_again(rig):
    child = rig.spawn(serve_until_input_ends, rig.new_address(), rig.server_options)
    address = child.read_line()
    client = rig.connect(address)
    kept = client.echo(np.arange(100_000))
    with ThreadPoolExecutor(1) as pool:
        blocking = pool.submit(client.hang)
        assert child.read_line() == "running"
        queued = client.hang.submit()
        client.echo("the server has read the call")
        child.kill()
        for error in (blocking.exception(PATIENCE), queued.exception(PATIENCE)):
            assert isinstance(error, ferry.Unavailable)
            assert error.may_have_run
    seen = []
    server = rig.server(address)
    server.bind("hang", lambda *args: seen.append(args))
    server.start()
    client.hang("new")
    assert seen == [("new",)]
    assert_same(kept, np.arange(100_000))


def call_and_wait(address, options):
    ferry.Client(address, **options).f(np.arange(100_000))


def test_killed_clients_lose_only_their_own_calls(rig):
    gate = rig.gate()
    server, client = rig.serve(gate)
    children = [rig.spawn(call_and_wait, server.address, rig.client_options) for _ in range(2)]
    gate.wait_for_entry()
    wait_for_pending(server, "f", 1)
    for child in children:
        child.kill()
    wait_for_pending(server, "f", 0)
    eventually(lambda: server.stats()["connections"] == 1)
    gate.open()
    assert client.f(1) == 1
    assert_same(gate.seen, [np.arange(100_000), 1])


def test_same_host_server_is_not_given_up_for_its_silence(rig):
    child = rig.spawn(serve_until_input_ends, rig.new_address(), rig.server_options)
    client = rig.connect(child.read_line(), peer_timeout=0.1)
    freeze(child)
    future = client.echo.submit(1)
    with pytest.raises(TimeoutError):
        future.result(0.4)
    child.process.send_signal(signal.SIGCONT)
    assert future.result(PATIENCE) == 1
    child.finish()


def test_fast_sender_waits_for_credit_until_its_deadline(rig):
    child = rig.spawn(serve_until_input_ends, rig.new_address(), rig.server_options)
    client = rig.connect(child.read_line())
    freeze(child)
    tensor = np.zeros(4 << 20, np.uint8)
    accepted = 0
    # A submit that got no credit returns only at its deadline, so its future is done by then.
    while not (probe := client.size.submit(tensor, timeout=0.25)).done():
        accepted += 1
        assert accepted < 200, "the sender is never held back"
    assert isinstance(probe.exception(), ferry.DeadlineExceeded)
    assert not probe.exception().may_have_run
    child.process.send_signal(signal.SIGCONT)
    assert client.size(tensor) == tensor.size
    child.finish()


def test_aio_does_not_block_the_event_loop_under_back_pressure(rig):
    child = rig.spawn(serve_until_input_ends, rig.new_address(), rig.server_options)
    client = rig.connect(child.read_line())
    freeze(child)
    tensor = np.zeros(4 << 20, np.uint8)

    async def main():
        tasks = [asyncio.ensure_future(client.size.aio(tensor)) for _ in range(80)]
        await asyncio.sleep(0)
        assert not any(task.done() for task in tasks)
        child.process.send_signal(signal.SIGCONT)
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [tensor.size] * 80
    child.finish()


def submit_and_collect_later(address, options):
    client = ferry.Client(address, **options)
    futures = [client.f.submit(tag) for tag in range(20)]
    assert [result[-1] for result in results(futures)] == list(range(20))


def test_client_that_reads_no_replies_holds_up_nobody(rig):
    gate = rig.gate()
    server, client = rig.serve(lambda tag: np.full(1 << 18, gate(tag)))
    child = rig.spawn(submit_and_collect_later, server.address, rig.client_options)
    gate.wait_for_entry()
    wait_for_pending(server, "f", 19)
    freeze(child)
    gate.open()
    assert client.f(-1)[-1] == -1
    child.process.send_signal(signal.SIGCONT)
    child.finish()


def submit_many_and_count_closed(address, options):
    client = ferry.Client(address, **options)
    futures = [client.f.submit(tag) for tag in range(20_000)]
    assert futures[0].result(PATIENCE).size == 24 << 20
    assert all(isinstance(future.exception(PATIENCE), ferry.QueueClosed) for future in futures[1:])


def test_calls_of_a_client_that_reads_nothing_are_held_back_and_can_be_closed(rig):
    queue = ferry.BatchQueue(1)
    server = rig.server(max_buffered_bytes=32 << 20)
    server.bind_queue("f", queue, collate="list")
    server.start()
    child = rig.spawn(submit_many_and_count_closed, server.address, rig.client_options)
    wait_for_pending(server, "f", 20_000)
    freeze(child)
    queue.get(timeout=PATIENCE).reply([np.zeros(24 << 20, np.uint8)])
    with pytest.raises(ferry.DeadlineExceeded):
        queue.get(timeout=BRIEF)
    queue.close()
    assert server.stats()["methods"]["f"]["pending"] == 0
    child.process.send_signal(signal.SIGCONT)
    child.finish()


@pytest.mark.parametrize(("count", "size"), [(70_000, 1), (300, 1 << 17)], ids=["calls", "bytes"])
def test_flood_of_calls_meets_no_error(echo_client, count, size):
    futures = [echo_client.echo.submit(np.full(size, tag)) for tag in range(count)]
    assert [result[-1] for result in results(futures)] == list(range(count))


def test_close_cancels_unfinished_calls_and_refuses_later_ones(rig):
    gate = rig.gate()
    server, client = rig.serve(gate)
    finished = client.echo.submit(1)
    finished.exception(PATIENCE)
    with ThreadPoolExecutor(1) as pool:
        blocking = pool.submit(client.f, 2)
        gate.wait_for_entry()
        queued = client.f.submit(3)
        client.close(grace=0)
        client.close()
        assert isinstance(blocking.exception(PATIENCE), ferry.Cancelled)
    assert isinstance(queued.exception(0), ferry.Cancelled)
    assert finished.result() == 1
    for use in (client.echo, client.echo.submit, lambda _: client.connect()):
        with pytest.raises(ferry.FailedPrecondition):
            use(4)
    eventually(lambda: server.stats()["connections"] == 0)


def test_dropped_client_closes_once_its_calls_end(rig):
    gate = rig.gate()
    server, _ = rig.serve(gate)
    client = ferry.Client(server.address, **rig.client_options)
    client.f.submit("dropped")
    future = client.f.submit("kept")
    del client
    gate.wait_for_entry()
    assert server.stats()["connections"] == 2
    gate.open()
    assert future.result(PATIENCE) == "kept"
    assert gate.seen == ["dropped", "kept"]
    del future
    eventually(lambda: server.stats()["connections"] == 1)


def test_client_pickles_with_its_options(rig):
    server = rig.server(token="secret")
    client = rig.start(server, token="secret", max_message_bytes=1 << 16)
    with pickle.loads(pickle.dumps(client)) as copy:
        client.close()
        assert copy.echo(1) == 1
        assert copy.transport == rig.transport
        with pytest.raises(ferry.ResourceExhausted):
            copy.echo(bytes(1 << 17))
