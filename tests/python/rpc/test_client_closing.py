"""Submitted calls are run or logged, however their client ends."""

import math
import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import BRIEF, PATIENCE, Child, eventually, results, wait_for_pending

import tensorferry as ferry
from tensorferry._client import client as client_module

COUNT = 200  # More than a connection's first credit.

on_one_link = pytest.mark.parametrize("link", ["shm"])


def serve_recorder(rig):
    seen = []
    server = rig.server()
    server.bind("f", seen.append)
    server.start()
    return server, seen


def submit_all(address):
    client = ferry.Client(address)
    for number in range(COUNT):
        client.f.submit(number)


def test_leaving_with_runs_the_submitted_calls(rig, caplog):
    server, seen = serve_recorder(rig)
    with rig.client(server.address) as client:
        futures = [client.f.submit(number) for number in range(COUNT)]
    assert seen == list(range(COUNT))
    assert results(futures) == [None] * COUNT
    assert caplog.messages == []


@on_one_link
def test_calls_that_outlast_the_grace_are_cancelled_and_logged(rig, caplog):
    server, client, _ = rig.serve_queue(1)
    futures = [client.f.submit(number) for number in range(3)]
    client.close(grace=BRIEF)
    assert all(isinstance(future.exception(0), ferry.Cancelled) for future in futures)
    eventually(lambda: caplog.messages)
    assert caplog.messages == [
        f"closing the client cancelled 3 submitted calls to {server.address}, "
        "of which 3 had been sent"
    ]


@on_one_link
def test_exception_in_the_block_cancels_at_once(rig, caplog, monkeypatch):
    monkeypatch.setattr(client_module, "GRACE", math.inf)
    _, client, _ = rig.serve_queue(1)
    with pytest.raises(KeyError), client:
        future = client.f.submit(1)
        raise KeyError
    assert isinstance(future.exception(0), ferry.Cancelled)
    eventually(lambda: "cancelled 1 submitted call to" in caplog.text)


@on_one_link
def test_close_does_not_wait_for_the_blocking_call_of_another_thread(rig, caplog):
    server, client, _ = rig.serve_queue(1)
    with ThreadPoolExecutor(1) as pool:
        blocked = pool.submit(client.f, 1)
        wait_for_pending(server, "f", 1)
        client.close(grace=math.inf)
        assert isinstance(blocked.exception(PATIENCE), ferry.Cancelled)
    assert caplog.messages == []


@on_one_link
def test_bad_grace_is_refused_and_closes_nothing(rig):
    _, client = rig.serve()
    with pytest.raises(ValueError, match="grace"):
        client.close(grace=-1)
    assert client.echo(1) == 1


@on_one_link
def test_failure_of_a_dropped_future_is_logged(rig, caplog):
    _, client = rig.serve(lambda: 1 / 0)
    assert client.f.submit().exception(PATIENCE)
    client.f.submit()
    client.close()
    eventually(lambda: caplog.messages)
    [line] = caplog.messages
    assert "nobody read its future" in line
    assert "ZeroDivisionError" in line


HELD = []


def hold_failed_futures(address):
    client = ferry.Client(address)
    HELD.extend(client.f.submit(key) for key in ("seen", "unseen"))
    assert HELD[0].exception(PATIENCE)


def hold_failed_futures_in_child(address):
    child = multiprocessing.get_context("fork").Process(target=hold_failed_futures, args=(address,))
    child.start()
    child.join()


@on_one_link
@pytest.mark.parametrize("hold", [hold_failed_futures, hold_failed_futures_in_child])
def test_exit_logs_the_failure_of_a_future_that_is_held_unread(rig, hold):
    server, _ = rig.serve(lambda key: {}[key])
    child = rig.spawn(hold, server.address)
    child.finish()
    assert child.errors.count("nobody read its future") == 1
    assert "'unseen'" in child.errors


def submit_in_child(method, address):
    child = multiprocessing.get_context(method).Process(target=submit_all, args=(address,))
    child.start()
    child.join()
    assert child.exitcode == 0


@on_one_link
@pytest.mark.parametrize("method", [None, "fork", "forkserver", "spawn"])
def test_end_of_a_process_runs_the_calls_of_a_dropped_client(rig, method):
    server, seen = serve_recorder(rig)
    call = (submit_in_child, method) if method else (submit_all,)
    child = rig.spawn(*call, server.address)
    child.finish()
    assert seen == list(range(COUNT))
    assert child.errors == ""


OWN_SERVER = """
import math
import tensorferry as ferry

server = ferry.Server("127.0.0.1:0")
server.bind("f", lambda rows: print(len(rows)), 1000, max_wait=math.inf)
server.start()
client = ferry.Client(server.address)
for number in range(200):
    client.f.submit(number)
"""


def test_exit_gets_calls_to_a_server_of_the_same_process_before_that_stops():
    with Child.python(OWN_SERVER) as child:
        assert child.finish().split() == ["200"]
        assert child.errors == ""


def leave_a_call(address, grace):
    client_module.GRACE = grace
    client = ferry.Client(address)
    client.connect()
    client.f.submit(1)


@on_one_link
def test_exit_logs_the_calls_that_outlast_its_grace(rig):
    server, _, _ = rig.serve_queue(1)
    child = rig.spawn(leave_a_call, server.address, BRIEF)
    child.finish()
    assert child.errors.count("the exit cancelled 1 submitted call to") == 1


def interrupt_the_grace(address):
    client = ferry.Client(address)
    future = client.f.submit(1)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    while not future.done():  # A signal that comes before the close only costs a round.
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, BRIEF)
            client.close(grace=math.inf)
    assert isinstance(future.exception(), ferry.Cancelled)


@on_one_link
def test_ctrl_c_ends_the_grace(rig):
    server, _, _ = rig.serve_queue(1)
    child = rig.spawn(interrupt_the_grace, server.address)
    child.finish()
    assert "cancelled 1 submitted call" in child.errors
