"""Servers and clients that run out of descriptors."""

import contextlib
import os
import resource
import time

import numpy as np
import psutil
import pytest
from support import BRIEF, PATIENCE, eventually, results

import tensorferry as ferry
from faults.processes import PROMPT, spawn, spawn_server

# A connection over shared memory needs this many for a moment.
MOST_NEEDED = 6


@contextlib.contextmanager
def spare_descriptors(pid, count):
    """Lowers a process's limit to where it can open `count` more."""
    used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    free = [number for number in range(max(used) + count + 2) if number not in used]
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (free[count], limits[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def settled_server(rig):
    """A server, a client of it, and how many descriptors it has with that one client."""
    server = spawn_server(rig)
    client = rig.connect(server.address)
    assert client.echo(1) == 1
    return server, client, server.descriptors()


def test_server_without_descriptors_serves_its_clients_idles_and_recovers(rig):
    server, client, _ = settled_server(rig)
    with spare_descriptors(server.pid, 0):
        newcomers = [rig.client(server.address).echo.submit(tag) for tag in range(5)]
        started, busy = time.monotonic(), sum(psutil.Process(server.pid).cpu_times())
        with pytest.raises(TimeoutError):
            newcomers[0].result(0.5)
        assert sum(psutil.Process(server.pid).cpu_times()) - busy < (time.monotonic() - started) / 2
        assert client.echo(np.ones(100_000)).all()
    assert results(newcomers) == list(range(5))


def test_server_that_runs_out_at_any_step_of_a_handshake_loses_no_call_or_descriptor(rig):
    server, client, before = settled_server(rig)
    for count in range(MOST_NEEDED + 1):
        with rig.client(server.address) as newcomer:
            with spare_descriptors(server.pid, count):
                future = newcomer.echo.submit(np.full(100_000, count))
                with contextlib.suppress(TimeoutError):
                    future.exception(PROMPT if count == MOST_NEEDED else BRIEF)
                assert future.done() or count < MOST_NEEDED
                assert client.echo(1) == 1
            assert future.result(PATIENCE)[-1] == count
        eventually(lambda: server.descriptors() == before)


def test_crowd_larger_than_the_servers_limit_is_served_as_others_leave(rig):
    server, _, before = settled_server(rig)
    with spare_descriptors(server.pid, 10):
        clients = [rig.client(server.address) for _ in range(40)]
        futures = [client.echo.submit(tag) for tag, client in enumerate(clients)]
        for future, client in zip(futures, clients, strict=True):
            future.add_done_callback(lambda _, client=client: client.close())
        assert results(futures) == list(range(40))
        eventually(lambda: server.descriptors() == before)


def call_with_few_descriptors(pipe, address, options):
    """It has not used the library yet, so even the loop has to be made with what is left."""
    pipe.send("ready")
    pipe.recv()
    client = None
    try:
        client = ferry.Client(address, connect_timeout=0.5, **options)
        assert client.echo(np.ones(100_000)).all()
    except (ferry.Error, OSError) as error:
        pipe.send(str(error))
    else:
        pipe.send(None)
    pipe.recv()
    assert (client or ferry.Client(address, **options)).echo(2, timeout=PATIENCE) == 2


def test_client_that_runs_out_at_any_step_says_so_and_recovers(rig):
    server, _, before = settled_server(rig)
    outcomes = []
    for count in range(2 * MOST_NEEDED):
        child = spawn(rig, call_with_few_descriptors, server.address, rig.client_options)
        assert child.receive() == "ready"
        with spare_descriptors(child.pid, count):
            child.send("go")
            outcomes.append(child.receive())
        child.send("again")
        child.finish()
    assert outcomes[0]
    assert all("Too many open files" in outcome for outcome in outcomes if outcome), outcomes
    assert outcomes[-1] is None
    eventually(lambda: server.descriptors() == before)
