"""A batcher whose callers give up or die, and getters that want different things of one queue."""

import contextlib
import itertools
import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import BRIEF, PATIENCE, eventually, method_stats, wait_for_pending

import tensorferry as ferry
from faults.processes import PROMPT, spawn_client

BATCH_SIZE = 8
CALLS = 60


def request(tag):
    """Under "concat" some are split, and the larger ones travel outside their frames."""
    return np.full((1 + tag % 11, 512), os.getpid() * 1000 + tag % 1000)


def call_as_told(pipe, client):
    while timeout := pipe.recv():
        expired = 0
        for tag in range(CALLS):
            try:
                assert np.array_equal(client.negate(request(tag), timeout=timeout), -request(tag))
            except ferry.DeadlineExceeded:
                expired += 1
        pipe.send(expired)


def call_until_killed(pipe, client):
    pipe.send("calling")
    for tag in itertools.count():
        futures = [client.negate.submit(request(tag + offset)) for offset in range(4)]
        for offset, future in enumerate(futures):
            assert np.array_equal(future.result(), -request(tag + offset))


@pytest.mark.parametrize("collate", ["stack", "concat"])
def test_batcher_is_clean_after_most_callers_time_out_or_are_killed(rig, collate):
    is_slow = threading.Event()

    def negate(rows):
        if is_slow.is_set():
            time.sleep(0.01)
        return -rows

    server = rig.server()
    server.bind("negate", negate, BATCH_SIZE, collate=collate, max_wait=0.0005, num_threads=2)
    server.start()
    steady, *hasty = [spawn_client(rig, call_as_told, server.address) for _ in range(4)]

    def run_normal_load():
        before = method_stats(server, "negate")
        for child in (steady, *hasty):
            child.send(PATIENCE)
        assert [child.receive() for child in (steady, *hasty)] == [0] * 4
        after = method_stats(server, "negate")
        assert after["pending"] == 0
        return [after[key] - before[key] for key in ("calls", "rows", "errors")]

    first = run_normal_load()
    assert (first[0], first[2]) == (4 * CALLS, 0)

    doomed = [spawn_client(rig, call_until_killed, server.address) for _ in range(4)]
    for child in doomed:
        assert child.receive() == "calling"
    is_slow.set()
    steady.send(PATIENCE)
    for child, timeout in zip(hasty, (0.0002, 0.002, 0.008), strict=True):
        child.send(timeout)
    for child, witness in zip(doomed, (*hasty, None), strict=True):
        # Not all expire: a caller that was kept off the CPU may find its reply.
        assert witness is None or witness.receive() > 0
        child.kill()
    is_slow.clear()
    assert steady.receive() == 0
    eventually(lambda: server.stats()["connections"] == 4)
    # A round trip on each connection shows that the server has read all of the abandoned calls.
    for child in hasty:
        child.send(PATIENCE)
        assert child.receive() == 0
    wait_for_pending(server, "negate", 0)

    assert run_normal_load() == first
    for child in (steady, *hasty):
        child.send(None)
        child.finish()


@pytest.mark.parametrize("max_wait", [0.0, BRIEF])
@pytest.mark.parametrize("position", range(3))
def test_getter_takes_a_partial_batch_that_more_patient_getters_leave(local, position, max_wait):
    _, client, queue = local.serve_queue(2)
    waits = [math.inf, 2 * PATIENCE]
    waits.insert(position, max_wait)
    with ThreadPoolExecutor(len(waits)) as pool, contextlib.closing(queue):
        getters = []
        for wait in waits:
            getters.append(pool.submit(queue.get, max_wait=wait))
            with pytest.raises(TimeoutError):  # Lets them fall asleep in this order.
                getters[-1].result(BRIEF / 2)
        alone = client.f.submit(1)
        with getters.pop(position).result(PROMPT) as batch:
            assert batch.size == 1
            batch.reply(*batch.inputs)
        assert alone.result(PROMPT) == 1

        others = [client.f.submit(tag) for tag in range(4)]
        for getter in getters:
            with getter.result(PROMPT) as batch:
                assert batch.size == 2
                batch.reply(*batch.inputs)
        assert [future.result(PROMPT) for future in others] == list(range(4))
