"""Kept results stay right, and everything else is given back."""

import contextlib
import gc
import resource
import sys
import time

import numpy as np
import psutil
import pytest
from support import PATIENCE, echo, eventually, isolated, method_stats

import tensorferry as ferry

MIB = 1 << 20


def usage():
    """Resident bytes, descriptors, threads and Python's allocated blocks."""
    gc.collect()
    process = psutil.Process()
    resident = process.memory_info().rss
    return np.array([resident, process.num_fds(), process.num_threads(), sys.getallocatedblocks()])


def assert_flat(work, rounds, slack_bytes):
    work()
    work()
    before = usage()
    for _ in range(rounds):
        work()
    deadline = time.monotonic() + PATIENCE / 3  # Pools and threads wind down in the background.
    while ((growth := usage() - before) > [slack_bytes, 0, 0, 500]).any():
        assert time.monotonic() < deadline, f"bytes, descriptors, threads, blocks grew by {growth}"
        time.sleep(0.01)


@isolated
def test_ten_thousand_kept_results_are_right_after_close(rig):
    ramp = np.arange(8192, dtype=np.int32)
    server, client = rig.serve(lambda tag: ramp + tag)
    descriptors = psutil.Process().num_fds()
    kept = [client.f(tag) for tag in range(10_000)]
    assert psutil.Process().num_fds() <= descriptors
    client.close()
    server.stop()
    rig.serve()[1].f(np.zeros(MIB))
    for tag, result in enumerate(kept):
        assert np.array_equal(result, ramp + tag)
        result[:] = 0


@isolated
def test_handler_may_keep_more_arguments_than_shared_memory_lends(rig):
    kept = []
    server, client = rig.serve(kept.append)
    for tag in range(1500):
        client.f(np.full(8192, tag, np.int32))
    client.close()
    server.stop()
    assert [(tensor.min(), tensor.max()) for tensor in kept] == [(tag, tag) for tag in range(1500)]


@isolated
def test_many_calls_with_errors_and_dropped_futures_leak_nothing(rig):
    server = rig.server()
    server.bind("raises", lambda _: 1 / 0)
    server.bind("batched", echo, 4, collate="concat")
    server.bind("wrong_rows", lambda _: np.zeros(9), 4)
    client = rig.start(server)
    small, large = {"obs": np.ones((6, 4)), "name": "x" * 100}, np.ones(5000)

    def work():
        for _ in range(150):
            client.echo.submit(small)
            client.echo.submit(large).cancel()
            client.batched.submit(small).add_done_callback(echo)
            client.batched.submit(small, timeout=1e-5)
            client.missing.submit(large)
            client.wrong_rows.submit(small)
            with contextlib.suppress(TypeError):
                client.echo([large, object()])
            with contextlib.suppress(ferry.RemoteError):
                client.raises(small)
            client.batched(small)
            client.echo(large)

    assert_flat(work, rounds=10, slack_bytes=2 * MIB)
    assert method_stats(server, "raises")["errors"] == 12 * 150


@isolated
def test_servers_and_clients_that_come_and_go_leak_nothing(rig):
    def work():
        for _ in range(10):
            with ferry.Server(rig.new_address()) as server:
                server.bind("f", echo, 2, num_threads=2)
                server.start()
                ferry.Client(server.address, shared_memory=rig.shared_memory).f(np.ones(50_000))

    assert_flat(work, rounds=8, slack_bytes=4 * MIB)


@isolated
def test_memory_of_large_messages_is_given_back_when_idle(rig):
    _, client = rig.serve()
    client.f(1)
    before = usage()[0]
    assert client.f(np.ones(64 * MIB, np.uint8)).all()
    eventually(lambda: psutil.Process().memory_info().rss - before < 16 * MIB)


@pytest.mark.parametrize("link", ["shm"], indirect=True)
@isolated
def test_pool_that_is_needed_every_few_seconds_stays_warm(rig):
    _, client = rig.serve(lambda tensor: None)
    tensor = np.ones(32 << 20, np.uint8)
    faults = []
    for pause in (0, 2.5, 2.5):
        time.sleep(pause)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        client.f(tensor)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    assert faults[2] < faults[1] / 4
