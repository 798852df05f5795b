"""Interpreters that end while servers, clients and handlers are alive."""

import contextlib
import math
import re
import signal
import sys
import threading
import time

import numpy as np
import pytest
from support import BRIEF, PATIENCE, Child, assert_same, echo, eventually, wait_for_pending

import tensorferry as ferry
from faults.processes import MIB, spawn_server

LIVE = []


def exit_with_live_objects(address, for_server, for_client):
    server = ferry.Server(address, **for_server)
    queue = ferry.BatchQueue(1)
    server.bind("echo", echo, num_threads=3)
    server.bind_queue("queued", queue)
    server.start()
    client = ferry.Client(server.address, **for_client)
    answered = client.queued.submit(1)
    answered.add_done_callback(echo)
    batch = queue.get()
    batch.reply(None)
    LIVE.extend([server, queue, client, batch, answered, client.echo(np.ones(100_000))])

    def call_for_ever():
        with contextlib.suppress(ferry.Error):
            while True:
                client.echo.submit(np.ones(5000)).add_done_callback(echo)
                client.echo(1)

    for target in (call_for_ever, call_for_ever, ferry.BatchQueue(1).get, server.wait):
        threading.Thread(target=target, daemon=True).start()
    for _ in range(100):
        client.echo(1)


def test_interpreter_exits_quietly_with_live_objects(rig):
    child = rig.spawn(
        exit_with_live_objects, rig.new_address(), rig.server_options, rig.client_options
    )
    child.finish()
    # The threads that still call may notice that the server has stopped, and lose calls to that.
    expected = "waiting for a server|submitted call"
    assert [line for line in child.errors.splitlines() if not re.search(expected, line)] == []
    assert not list(rig.directory.glob("*.sock"))


def exit_with_a_partial_batch(handler):
    server = ferry.Server("127.0.0.1:0")
    server.bind("f", handler, batch_size=8, max_wait=math.inf)
    server.start()
    LIVE.append(server)
    print(server.address)
    sys.stdin.read()


def test_ending_the_interpreter_stops_the_server_gracefully(local):
    child = local.spawn(exit_with_a_partial_batch, echo)
    client = local.connect(child.read_line())
    future = client.f.submit(1)
    wait_for_pending(client, "f", 1)
    child.finish()
    assert future.result(PATIENCE) == 1


@pytest.fixture(params=["", "import weakref; weakref.finalize(sys, int)\n"], ids=["late", "early"])
def prologue(request):
    """A process's first finalizer, as from `import torch`, decides when they all run at exit."""
    return request.param


def spawn_after(prologue, function):
    return Child.python(f"{prologue}import {__name__}; {__name__}.{function.__name__}()")


def exit_with_a_session():
    variable = ferry.Variable(2)
    exit_with_a_partial_batch(lambda x: x + variable.numpy())


def exit_with_a_cluster():
    LIVE.append(ferry.Cluster({"work": ["local"]}).__enter__())
    exit_with_a_session()


@pytest.mark.parametrize("function", [exit_with_a_session, exit_with_a_cluster])
def test_last_batch_at_exit_can_use_variables(local, prologue, function):
    with spawn_after(prologue, function) as child:
        client = local.connect(child.read_line())
        future = client.f.submit(1)
        wait_for_pending(client, "f", 1)
        child.finish()
        assert future.result(PATIENCE) == 3
        assert child.errors == ""


def exit_with_a_failed_update_on_an_own_server():
    server = ferry.Server("127.0.0.1:0")
    server.mount("executor", ferry.Executor())
    server.start()
    print(server.address)
    session = ferry.Session(server.address + "\n")
    with session.as_default():
        LIVE.extend([server, session, ferry.Variable(1)])
        LIVE[-1].assign(0.5)


def test_exit_logs_a_failed_update_before_its_server_stops(prologue):
    with spawn_after(prologue, exit_with_a_failed_update_on_an_own_server) as child:
        address = child.finish().strip()
        (line,) = child.errors.splitlines()
        assert line.startswith(f"at exit, <tensorferry.Session with {address}> failed to update")


def exit_with_iree_engines():
    LIVE.append(ferry.engines.Iree())  # No executor will close this one.
    session = ferry.Session(ferry.Executor(engine=ferry.engines.Iree()))
    add_two = ferry.computation(ferry.Spec((None,), "int64"))(lambda x: x + 2)

    def run_on_iree(batch):
        with session.as_default():
            return add_two(batch).numpy()

    run_on_iree(np.array([0]))  # The first run compiles, which can take longer than the grace.
    exit_with_a_partial_batch(run_on_iree)


def test_iree_outlasts_the_last_batch_and_leaves_no_folder(local, prologue, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with spawn_after(prologue, exit_with_iree_engines) as child:
        client = local.connect(child.read_line())
        future = client.f.submit(1)
        wait_for_pending(client, "f", 1)
        assert len(list(tmp_path.glob("tensorferry-iree-*"))) == 2
        child.finish()
        assert future.result(PATIENCE) == 3
    assert not list(tmp_path.glob("tensorferry-iree-*"))


def exit_while_a_handler_runs(address, options):
    def outlast_the_main_thread(value):
        print("running")
        threading.main_thread().join()
        return value

    server = ferry.Server(address, **options)
    server.bind("f", outlast_the_main_thread)
    server.start()
    LIVE.append(server)
    print(server.address)
    while True:
        time.sleep(BRIEF)


def test_uncaught_ctrl_c_lets_a_running_handler_answer_and_ends_the_process_as_usual(rig):
    child = rig.spawn(exit_while_a_handler_runs, rig.new_address(), rig.server_options)
    future = rig.connect(child.read_line()).f.submit(np.arange(MIB))
    assert child.read_line() == "running"
    child.process.send_signal(signal.SIGINT)
    assert_same(future.result(PATIENCE), np.arange(MIB))
    child.finish(-signal.SIGINT)
    assert child.errors.count("Traceback") == 1
    assert child.errors.endswith("KeyboardInterrupt\n")


def exit_while_the_server_stands_still(address, options):
    client = ferry.Client(address, **options)
    client.connect()
    print("connected")
    sys.stdin.read()
    LIVE.append(client.echo.submit(np.ones(32 * MIB, np.uint8)))
    LIVE[0].add_done_callback(echo)
    for target in (client.stats, LIVE[0].exception, ferry.Client(address, **options).connect):
        threading.Thread(target=target, daemon=True).start()
    time.sleep(BRIEF)


def test_exit_logs_a_call_half_sent_to_a_server_that_stands_still(rig):
    server = spawn_server(rig)
    child = rig.spawn(exit_while_the_server_stands_still, server.address, rig.client_options)
    assert child.read_line() == "connected"
    server.freeze()
    child.finish(timeout=PATIENCE / 2)
    assert re.fullmatch(r"the exit cancelled 1 submitted call to .*\n", child.errors)
    server.thaw()
    client = rig.connect(server.address)
    eventually(lambda: client.stats()["connections"] == 1)


def exit_with_a_stuck_handler():
    entered = threading.Event()

    def stuck():
        entered.set()
        while True:
            time.sleep(0.001)

    server = ferry.Server("127.0.0.1:0")
    server.bind("stuck", stuck)
    server.start()
    LIVE.extend([server, ferry.Client(server.address).stuck.submit()])
    assert entered.wait(PATIENCE)
    server.stop(grace=0)
    sys.exit(3)


def test_stuck_handler_does_not_keep_the_interpreter_alive():
    with Child.of(exit_with_a_stuck_handler) as child:
        child.finish(status=3)
        assert "Fatal" not in child.errors


BUSY_IN_TORCH_AT_EXIT = """
import threading, torch
import tensorferry as ferry

def multiply_for_ever():
    started.set()
    while True:
        torch.ones(200, 200) @ torch.ones(200, 200)

started = threading.Event()
server = ferry.Server("127.0.0.1:0")
server.bind("f", multiply_for_ever)
server.start()
future = ferry.Client(server.address).f.submit()
started.wait()
server.stop(grace=0)
assert isinstance(future.exception(), ferry.Unavailable)
del server
"""


def test_exit_is_clean_while_a_handler_is_inside_torch():
    with Child.python(BUSY_IN_TORCH_AT_EXIT) as child:
        child.finish()
        assert child.errors == ""
