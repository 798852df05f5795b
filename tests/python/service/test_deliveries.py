"""What `take_new` removes reaches one taker, or stays in the buffer."""

import contextlib
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import BRIEF, PATIENCE, Rig, assert_same, eventually

import tensorferry as ferry


@pytest.fixture(params=["shm", "tcp"])
def rig(request):
    with Rig(request.param) as rig:
        yield rig


def items(length=1):
    return np.repeat(np.arange(100), length).reshape(100, length)


def filled(length=1):
    replay = ferry.Replay(100)
    replay.add_batch(items(length), np.arange(100.0))
    return replay


def mounted(rig, replay, **options):
    server = rig.server(**options)
    server.mount("replay", replay)
    return server, ferry.Replay.connect(rig.start(server), "replay")


def converting_with(replay, action):
    """Has `action` run between the arrival of a take's items and its confirmation."""

    def convert(array):
        if array.ndim > 1:
            action()
        return array

    replay._converter = lambda *_: (convert,) * 3
    return replay


def serve():
    with Rig("tcp") as rig:
        server = rig.server()
        server.mount("small", filled())
        server.mount("large", filled(5000))
        server.start()
        print(server.address)
        sys.stdin.read()


@contextlib.contextmanager
def stopped(child):
    process = psutil.Process(child.process.pid)
    process.suspend()
    eventually(lambda: {psutil.Process(t.id).status() for t in process.threads()} == {"stopped"})
    yield
    process.resume()


def test_next_take_gets_the_items_of_those_that_timed_out_once(rig):
    child = rig.spawn(serve)
    client = rig.connect(child.read_line())
    for name, length in ("small", 1), ("large", 5000):
        replay = ferry.Replay.connect(client, name)
        with stopped(child):
            for take in (replay.take_new, client[f"{name}.take_new"], replay.take_new):
                with pytest.raises(ferry.DeadlineExceeded):
                    take(timeout=BRIEF)
        assert_same(replay.take_new(), (items(length), np.arange(100.0)))
        assert len(replay.take_new()[1]) == len(replay) == 0


def take_and_wait(link, address):
    with Rig(link) as rig:
        replay = ferry.Replay.connect(rig.connect(address), "replay")
        converting_with(replay, lambda: (print("taken"), sys.stdin.read())).take_new(40)


def test_items_of_a_taker_that_dies_go_to_the_next_and_others_do_not_wait_for_it(rig):
    server, replay = mounted(rig, filled())
    child = rig.spawn(take_and_wait, rig.link, server.address)
    assert child.read_line() == "taken"
    assert_same(replay.take_new(50)[0], items()[40:90])
    child.kill()
    eventually(lambda: len(replay) == 50)
    assert len(set(replay.sample(200)[1])) > 40
    assert replay.take_new()[1].tolist() == [*range(40), *range(90, 100)]


def take_and_exit(link, address):
    client = ferry.Client(address, shared_memory=link == "shm")
    client["replay.take_new"](50)
    ferry.Replay.connect(client, "replay").take_new()
    os._exit(0)


def test_items_do_not_come_again_after_their_taker_has_got_them(rig):
    server, replay = mounted(rig, filled())
    rig.spawn(take_and_exit, rig.link, server.address).finish()
    eventually(lambda: server.stats()["connections"] == 1)
    assert len(replay) == 0


def test_ctrl_c_and_a_failed_conversion_leave_the_items(local):
    local.spawn(interrupt_takes).finish()


def interrupt_takes():
    with Rig("shm") as rig:
        for replay in (filled(), filled(5000), mounted(rig, filled())[1]):
            with pytest.raises(KeyboardInterrupt):
                converting_with(replay, lambda: signal.raise_signal(signal.SIGINT)).take_new()
            with pytest.raises(ZeroDivisionError):
                converting_with(replay, lambda: 1 / 0).take_new()
            del replay._converter
            assert replay.take_new()[1].tolist() == list(range(100))


def test_stop_gives_a_taker_the_grace_to_confirm(local):
    buffer = filled()
    server, replay = mounted(local, buffer)

    def begin_stopping():
        pool.submit(server.stop, grace=2 * PATIENCE)
        eventually(lambda: not server.ready)
        with pytest.raises(ferry.DeadlineExceeded):
            server.wait(timeout=10 * BRIEF)

    with ThreadPoolExecutor(1) as pool:
        assert_same(converting_with(replay, begin_stopping).take_new()[0], items())
        server.wait(timeout=PATIENCE)
    assert len(buffer) == 0


def test_client_cannot_hold_more_unconfirmed_than_the_servers_budget(local):
    buffer = filled(5000)
    _, replay = mounted(local, buffer, max_buffered_bytes=1 << 20)

    def take_more():
        with pytest.raises(ferry.ResourceExhausted, match="max_buffered_bytes"):
            replay._client["replay.take_new"]()

    converting_with(replay, take_more).take_new(50)
    assert_same(buffer.take_new()[0], items(5000)[50:])
