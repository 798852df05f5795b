"""Import, signals and exit, each in an interpreter of its own."""

import contextlib
import logging
import math
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from support import PATIENCE, Child, Rig, echo, wait_for_pending

import tensorferry as ferry

WITHOUT_FRAMEWORKS = """
import sys

class Blocker:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("torch", "jax", "jaxlib"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Blocker())
import numpy as np
import tensorferry as ferry

with ferry.Server("127.0.0.1:0") as server:
    server.bind("double", lambda x: x * 2, batch_size=4)
    server.start()
    with ferry.Client(server.address) as client:
        print(client.double(np.arange(3)))
    try:
        ferry.Client(server.address, tensors="torch").double(np.arange(3))
    except ImportError as error:
        print("torch" in str(error))
"""

IMPORT_ALONE = """
import os, signal, sys
import numpy

def state():
    with open("/proc/self/status") as status:
        caught = [line for line in status if line.startswith("SigCgt")]
    return os.listdir("/proc/self/task"), os.listdir("/proc/self/fd"), caught

before = state()
import tensorferry
assert state() == before, (before, state())
assert not {"torch", "jax"} & set(sys.modules)
"""


def test_package_works_with_no_framework_installed():
    with Child.python(WITHOUT_FRAMEWORKS) as child:
        assert child.finish().splitlines() == ["[0 2 4]", "True"]


def test_import_starts_no_thread_opens_nothing_and_loads_no_framework():
    with Child.python(IMPORT_ALONE) as child:
        assert child.finish() == ""


def interrupt_every_wait(link):
    with Rig(link) as rig:
        gate = rig.gate()
        server, client = rig.serve(gate)
        held = client.f.submit("held")
        gate.wait_for_entry()
        lonely = rig.client(rig.vacant_address())
        queue = ferry.BatchQueue(1)
        waits = [
            lambda: client.f("interrupted"),
            held.result,
            held.exception,
            lonely.connect,
            lambda: lonely.echo(1),
            queue.get,
            lambda: next(iter(queue)),
            server.wait,
        ]
        for wait in waits:
            with pytest.raises(KeyboardInterrupt):
                interrupt(wait)
        wait_for_pending(server, "f", 0)
        gate.open()
        assert (held.result(PATIENCE), client.f("last")) == ("held", "last")
        assert gate.seen == ["held", "last"]


def interrupt(wait):
    # A signal that comes before the wait has begun only makes the test weaker.
    threading.Timer(0.03, os.kill, (os.getpid(), signal.SIGINT)).start()
    wait()


def test_ctrl_c_ends_every_wait_and_leaves_things_usable(link):
    with Child.of(interrupt_every_wait, link) as child:
        child.finish(timeout=PATIENCE / 2)


def interrupt_stop():
    with Rig("shm") as rig:
        gate = rig.gate()
        server, client = rig.serve(gate)
        held = client.f.submit("held")
        gate.wait_for_entry()
        with pytest.raises(KeyboardInterrupt):
            interrupt(lambda: server.stop(grace=math.inf))
        assert isinstance(held.exception(PATIENCE), ferry.Unavailable)


def test_ctrl_c_ends_the_grace():
    with Child.of(interrupt_stop) as child:
        child.finish(timeout=PATIENCE / 2)


def wait_through_a_harmless_signal():
    with Rig("shm") as rig:
        gate = rig.gate()
        _, client = rig.serve(gate)
        signal.signal(signal.SIGINT, lambda *_: gate.open())
        interrupt(lambda: print(client.f("finished")))


def test_signal_handler_runs_during_a_call_which_then_goes_on():
    with Child.of(wait_through_a_harmless_signal) as child:
        assert child.finish() == "finished\n"


def serve(address):
    logging.basicConfig(level=logging.INFO)
    server = ferry.Server(address)
    server.bind("f", echo, batch_size=8, max_wait=math.inf)
    server.serve()
    print(signal.getsignal(signal.SIGTERM).name)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_serve_logs_a_signal_finishes_its_calls_and_returns(local, number):
    address = local.vacant_address()
    child = local.spawn(serve, address)
    client = local.connect(address)
    future = client.f.submit(1)
    wait_for_pending(client, "f", 1)
    child.process.send_signal(number)
    assert child.finish() == "SIG_DFL\n"
    assert future.result(PATIENCE) == 1
    assert "stop" in child.errors.lower()


LIVE = []


def exit_with_live_objects(address, shared_memory):
    server = ferry.Server(address)
    queue = ferry.BatchQueue(1)
    server.bind("echo", echo, num_threads=3)
    server.bind_queue("queued", queue)
    server.start()
    client = ferry.Client(server.address, shared_memory=shared_memory)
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
    child = rig.spawn(exit_with_live_objects, rig.new_address(), rig.shared_memory)
    child.finish()
    # The threads that still call may notice that the server has stopped.
    assert all("waiting for a server" in line for line in child.errors.splitlines())
    assert list(rig.directory.iterdir()) == []


def exit_with_a_partial_batch():
    server = ferry.Server("127.0.0.1:0")
    server.bind("f", echo, batch_size=8, max_wait=math.inf)
    server.start()
    LIVE.append(server)
    print(server.address)
    sys.stdin.read()


def test_ending_the_interpreter_stops_the_server_gracefully(local):
    child = local.spawn(exit_with_a_partial_batch)
    client = local.connect(child.read_line())
    future = client.f.submit(1)
    wait_for_pending(client, "f", 1)
    child.finish()
    assert future.result(PATIENCE) == 1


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
del server
"""


def test_exit_is_clean_while_a_handler_is_inside_torch():
    with Child.python(BUSY_IN_TORCH_AT_EXIT) as child:
        child.finish()
        assert child.errors == ""


def serve_and_terminate_a_forked_child():
    def fork_and_terminate():
        ready, told = os.pipe()
        pid = os.fork()
        if pid == 0:
            os.write(told, b"x")
            while True:
                time.sleep(0.01)
        os.read(ready, 1)
        os.kill(pid, signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def call_and_stop(*_):
        print(ferry.Client(server.address).f())
        server.stop()

    server = ferry.Server("127.0.0.1:0")
    server.bind("f", fork_and_terminate)
    server.start()
    caller = threading.Thread(target=call_and_stop)
    logging.getLogger("tensorferry").setLevel(logging.INFO)
    logging.getLogger("tensorferry").addFilter(lambda _: caller.start())  # On "serving on".
    server.serve()
    caller.join()


def test_child_forked_while_serving_dies_of_sigterm_as_usual():
    with Child.of(serve_and_terminate_a_forked_child) as child:
        assert child.finish().strip() == str(-signal.SIGTERM)
