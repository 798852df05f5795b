"""Import and signals, each in an interpreter of its own."""

import logging
import math
import os
import signal
import threading
import time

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


def wait_through_a_harmless_signal():
    with Rig("shm") as rig:
        gate = rig.gate()
        _, client = rig.serve(gate)
        signal.signal(signal.SIGINT, lambda *_: gate.open())
        # A signal that comes before the wait has begun only makes the test weaker.
        threading.Timer(0.03, os.kill, (os.getpid(), signal.SIGINT)).start()
        print(client.f("finished"))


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


def serve_and_terminate_a_forked_child(waits):
    def fork_and_terminate():
        ready, told = os.pipe()
        pid = os.fork()
        if pid == 0:
            os.write(told, b"x")
            while True:
                time.sleep(0.01)
        if waits:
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


@pytest.mark.parametrize("waits", [True, False], ids=["once it runs", "at once"])
def test_child_forked_while_serving_dies_of_sigterm_as_usual(waits):
    with Child.of(serve_and_terminate_a_forked_child, waits) as child:
        assert child.finish().strip() == str(-signal.SIGTERM)
