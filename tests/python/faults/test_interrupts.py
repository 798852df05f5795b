"""Every call that blocks: handlers are served meanwhile, Ctrl-C ends it, and nothing is broken."""

import asyncio
import contextlib
import math
import os
import signal
import threading

import numpy as np
import pytest
from support import BRIEF, PATIENCE, Gate, echo, method_stats, wait_for_pending

import tensorferry as ferry
from faults.processes import MIB, PROMPT, spawn_client, spawn_server

# Each prepares a wait and yields it. What follows the yield runs after the interrupt.
# They get a client of a server in another process, and the server of their own process.
WAITS = {}
FROZEN = set()  # These wait because the other process has been stopped.


def waits(function):
    WAITS[function.__name__] = contextlib.contextmanager(function)
    return function


def on_a_frozen_server(function):
    FROZEN.add(function.__name__)
    return waits(function)


@waits
def call(client, server):
    yield client.never
    wait_for_pending(client, "never", 0)


@waits
def call_by_name(client, server):
    yield lambda: client.call("never", (np.ones(50_000),))
    wait_for_pending(client, "never", 0)


@waits
def call_while_another_thread_reads(client, server):
    future = client.never.submit()
    reader = threading.Thread(target=future.exception, daemon=True)
    reader.start()
    wait_for_pending(client, "never", 1)
    yield client.never
    wait_for_pending(client, "never", 1)
    future.cancel()


@waits
def call_without_a_server(client, server):
    yield ferry.Client("unix:absent.sock").echo


@waits
def connect(client, server):
    yield ferry.Client("unix:absent.sock").connect


@waits
def submit_without_a_server_or_room(client, server):
    lonely = ferry.Client("unix:absent.sock")
    for _ in range(65_536):
        lonely.echo.submit(1)
    yield lonely.echo.submit
    lonely.close(grace=0)


@on_a_frozen_server
def submit_without_credit(client, server):
    first = client.size.submit(np.zeros(17 * MIB, np.uint8))
    yield lambda: client.size.submit(np.zeros(5 * MIB, np.uint8))  # A small one could pass.
    assert first.result(PATIENCE) == 17 * MIB
    assert method_stats(client, "size")["calls"] == 1


@on_a_frozen_server
def call_that_is_half_written(client, server):
    yield lambda: client.size(np.zeros(17 * MIB, np.uint8))


@on_a_frozen_server
def result(client, server):
    future = client.echo.submit(1)
    yield future.result
    assert future.result(PATIENCE) == 1


@on_a_frozen_server
def exception(client, server):
    future = client.echo.submit(1)
    yield future.exception
    assert future.result(PATIENCE) == 1


@on_a_frozen_server
def stats(client, server):
    yield client.stats


@on_a_frozen_server
def methods(client, server):
    yield client.methods


@waits
def aio(client, server):
    yield lambda: asyncio.run(client.never.aio())
    wait_for_pending(client, "never", 0)


@waits
def awaited_future(client, server):
    async def main():
        await client.never.submit()

    yield lambda: asyncio.run(main())
    wait_for_pending(client, "never", 0)


@waits
def get(client, server):
    yield ferry.BatchQueue(1).get


@waits
def iteration(client, server):
    yield lambda: list(ferry.BatchQueue(1))


@waits
def wait(client, server):
    yield server.wait


@contextlib.contextmanager
def busy_server():
    gate = Gate()
    with ferry.Server("127.0.0.1:0") as server, ferry.Client(start(server, gate)) as client:
        held = client.f.submit("held")
        gate.wait_for_entry()
        yield server, client, held, gate
        gate.open()


def start(server, handler):
    server.bind("f", handler)
    server.start()
    return server.address


@waits
def serve(client, server):
    other = ferry.Server("127.0.0.1:0")

    def serve_and_raise():
        other.serve()  # It takes the interrupt as its cue to stop.
        raise KeyboardInterrupt

    yield serve_and_raise
    other.wait(0)


@waits
def stop(client, server):
    with busy_server() as (other, _, held, _):
        yield lambda: other.stop(grace=math.inf)
        assert isinstance(held.exception(PATIENCE), ferry.Unavailable)


@waits
def paused(client, server):
    with busy_server() as (other, its_client, held, gate):
        yield lambda: other.paused("f").__enter__()
        gate.open()
        assert (held.result(PATIENCE), its_client.f("next", timeout=PATIENCE)) == ("held", "next")


def block(pipe, client, name, address, options, directory):
    os.chdir(directory)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with ferry.Server(address, **options) as server:
        server.bind("batched", echo, 4)
        pipe.send(start(server, echo))
        pipe.recv()
        with WAITS[name](client, server) as blocking_call:
            with pytest.raises(KeyboardInterrupt):
                pipe.send("blocking")
                blocking_call()
            pipe.send("interrupted")
        assert client.echo(1) == 1
        pipe.recv()


@pytest.mark.parametrize("name", WAITS)
def test_blocked_main_thread_leaves_handlers_running_and_yields_to_ctrl_c(rig, name):
    remote = spawn_server(rig)
    arguments = (name, rig.new_address(), rig.server_options, rig.directory)
    child = spawn_client(rig, block, remote.address, *arguments)
    address = child.receive()
    if name in FROZEN:
        remote.freeze()
    child.send("go")
    assert child.receive() == "blocking"
    assert not child.pipe.poll(BRIEF)

    client = rig.connect(address, timeout=PROMPT)
    assert (client.f(1), client.batched(np.ones(MIB)).sum()) == (1, MIB)
    assert not child.pipe.poll()

    os.kill(child.pid, signal.SIGINT)
    assert child.pipe.poll(PROMPT)
    assert child.receive() == "interrupted"
    remote.thaw()
    assert client.f(2) == 2
    child.send("done")
    child.finish()
