"""Servers and clients that are killed, or are not there yet."""

import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import BRIEF, PATIENCE, assert_same, eventually, method_stats, wait_for_pending

import tensorferry as ferry
from faults.processes import MIB, PROMPT, spawn_client, spawn_server


def holdings(pid="self"):
    """Descriptors, and mappings of shared memory."""
    process = Path(f"/proc/{pid}")
    descriptors = len(list((process / "fd").iterdir()))
    return np.array([descriptors, (process / "maps").read_text().count("/memfd:")])


def test_client_outlives_a_server_killed_mid_call_many_times_and_loses_no_descriptor(rig):
    address = rig.vacant_address()
    client = rig.client(address)
    large = np.arange(20_000)

    def live_and_die(pool):
        server = spawn_server(rig, address)
        blocking = pool.submit(client.hang, large)
        assert server.receive() == "running"
        pending = [client.hang.submit(1), client.never.submit(large)]
        assert_same(client.echo(large), large)
        assert client.transport == rig.transport
        # Only the new call has reached the new server.
        assert method_stats(client, "hang")["pending"] == 1
        server.kill()
        for future in (blocking, *pending):
            error = future.exception(PROMPT)
            assert isinstance(error, ferry.Unavailable)
            assert error.may_have_run

    with ThreadPoolExecutor(1) as pool:
        live_and_die(pool)
        gc.collect()
        before = holdings()
        for _ in range(200 if rig.transport == "shm" else 20):
            live_and_die(pool)
    eventually(lambda: (holdings() <= before).all())


def test_server_killed_while_a_large_call_is_on_its_way_fails_it(rig):
    server = spawn_server(rig)
    client = rig.connect(server.address)
    server.freeze()
    future = client.size.submit(np.zeros(32 * MIB, np.uint8))
    server.kill()
    assert isinstance(future.exception(PROMPT), ferry.Unavailable)
    spawn_server(rig, server.address)
    assert client.size(np.zeros(MIB)) == MIB
    assert method_stats(client, "size")["calls"] == 1


def test_client_that_was_idle_through_a_kill_loses_no_call(rig):
    server = spawn_server(rig)
    client = rig.connect(server.address)
    for tag in range(10):
        server.kill()
        server = spawn_server(rig, server.address)
        assert client.echo(tag) == tag


def call_and_stay(pipe, client):
    kept = client.echo(np.ones(50_000))
    client.never(kept, timeout=2 * PATIENCE)


def test_server_keeps_nothing_of_killed_clients(rig):
    server = spawn_server(rig)
    observer = rig.connect(server.address)
    assert observer.echo(1) == 1
    before = holdings(server.pid)
    for _ in range(30):
        child = spawn_client(rig, call_and_stay, server.address)
        wait_for_pending(observer, "never", 1)
        child.kill()
        wait_for_pending(observer, "never", 0)
    assert observer.stats()["connections"] == 1
    eventually(lambda: (holdings(server.pid) <= before).all())


def test_before_the_server_a_short_deadline_expires_and_a_generous_one_succeeds(rig):
    address = rig.vacant_address()
    client = rig.client(address)
    with ThreadPoolExecutor(1) as pool:
        generous = [pool.submit(client.echo, 0), client.echo.submit(1)]
        started = time.monotonic()
        with pytest.raises(ferry.DeadlineExceeded) as caught:
            client.echo("hasty", timeout=0.001)
        assert time.monotonic() - started < PROMPT
        assert not caught.value.may_have_run
        assert not any(future.done() for future in generous)
        spawn_server(rig, address)
        assert [future.result(PROMPT) for future in generous] == [0, 1]
    assert client.transport == rig.transport
    assert method_stats(client, "echo")["calls"] == 2


def test_connect_timeout_starts_afresh_for_calls_that_are_queued_when_the_connection_breaks(rig):
    connect_timeout = 1.0
    address = rig.vacant_address()
    client = rig.client(address, connect_timeout=connect_timeout)
    # The first call uses up all the credit that this server gives, so the second stays queued.
    sent = client.never.submit(np.zeros(MIB, np.uint8))
    queued = client.never.submit(1)
    with ThreadPoolExecutor(1) as pool:
        blocking = pool.submit(client.never, 2)
        server = rig.server(address, max_buffered_bytes=MIB)
        server.bind_queue("never", ferry.BatchQueue(1))
        server.start()
        wait_for_pending(server, "never", 1)
        with pytest.raises(TimeoutError):
            queued.result(connect_timeout + BRIEF)
        assert not blocking.done()

        ends = []
        for future in (queued, blocking):
            future.add_done_callback(lambda _: ends.append(time.monotonic()))
        broken = time.monotonic()
        server.stop(grace=0)
        assert isinstance(sent.exception(PROMPT), ferry.Unavailable)
        eventually(lambda: len(ends) == 2)
    assert min(ends) - broken >= connect_timeout
    for future in (queued, blocking):
        assert isinstance(future.exception(), ferry.Unavailable)
        assert "connect_timeout" in str(future.exception())
        assert not future.exception().may_have_run


def call_at_random(client, seed, is_over):
    """Returns how many calls were answered, and how many were lost with a server."""
    dice = random.Random(seed)
    answered = lost = 0
    while not is_over.is_set():
        tensor = np.full(dice.choice([1, 1, 3000, 20_000, MIB // 4]), dice.getrandbits(60))
        timeout = dice.choice([PATIENCE, PATIENCE, dice.random() / 500])
        if dice.random() < 0.2:
            client.echo.submit(tensor).cancel()
        try:
            if dice.random() < 0.5:
                result = client.echo(tensor, timeout=timeout)
            else:
                result = client.echo.submit(tensor, timeout=timeout).result(2 * PATIENCE)
        except ferry.Unavailable:
            lost += 1
        except ferry.DeadlineExceeded:
            assert timeout < PATIENCE
        else:
            assert_same(result, tensor)
            answered += 1
    return answered, lost


def test_every_call_of_busy_threads_ends_rightly_while_servers_are_killed_at_any_moment(rig):
    server = spawn_server(rig)
    client = rig.connect(server.address)
    dice = random.Random(0)
    is_over = threading.Event()
    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call_at_random, client, seed, is_over) for seed in range(4)]
        try:
            for turn in range(30):
                if turn % 3:  # The others may die in the middle of a handshake.
                    client.connect(PATIENCE)
                time.sleep(dice.random() / 50)
                server.kill()
                server = spawn_server(rig, server.address)
        finally:
            is_over.set()
    assert np.sum([caller.result() for caller in callers], axis=0).all()
    assert client.echo(1) == 1
