"""Readiness, and what a stop does for sequences and for a process whose GIL is stuck."""

import ctypes
import os
import signal
import sys
import threading

import numpy as np
import pytest
from support import PATIENCE, Child, echo, eventually

import tensorferry as ferry


def test_a_server_is_ready_from_its_start_to_its_stop_unless_it_is_set_not_to_be(local):
    server = local.server()
    assert server.ready is False
    client = local.start(server)
    assert server.ready is True
    server.ready = False
    assert server.ready is False
    assert client.echo(1) == 1
    server.ready = np.True_
    assert server.ready is True
    server.stop(0)
    server.ready = True
    assert server.ready is False


@pytest.mark.parametrize("value", ["false", None, 2])
def test_ready_takes_only_true_or_false(local, value):
    with pytest.raises(TypeError, match="ready must be True or False"):
        local.server().ready = value


def test_methods_say_whether_they_are_idempotent(local):
    server = local.server()
    server.bind("function", echo, idempotent=True)
    server.bind_queue("queue", ferry.BatchQueue(1), idempotent=True)
    methods = local.start(server).methods()
    assert {name for name in methods if methods[name]["idempotent"]} == {"function", "queue"}


def test_a_sequence_goes_on_during_the_grace_and_its_end_ends_the_stop(local):
    server, client = local.serve(lambda x, state: (state + x, state + x), 4, state=0)
    stop = threading.Thread(target=server.stop, args=(10 * PATIENCE,))
    with client.f.open() as sequence:
        assert sequence(1) == 1
        stop.start()
        eventually(lambda: not server.ready)
        assert sequence(2) == 3
        with pytest.raises(ferry.DeadlineExceeded):
            server.wait(0.1)
        assert sequence(3) == 6
    server.wait(PATIENCE)
    stop.join()


def keep_the_gil():
    # This call keeps the GIL, and no signal ends it.
    ctypes.PyDLL(None).system(b"echo stuck; exec sleep 1000")


def test_sigterm_stops_a_server_whose_gil_is_stuck(local):
    command = (sys.executable, "-m", "tensorferry", "serve", f"{__name__}:keep_the_gil")
    flags = ("--address", "127.0.0.1:0", "--grace", "0.05")
    with Child(
        *command, *flags, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ) as child:
        client = local.connect(child.read_line())
        running, waiting = client.keep_the_gil.submit(), client.keep_the_gil.submit()
        assert child.read_line() == "stuck"
        child.process.terminate()
        for future, has_run in ((running, True), (waiting, False)):
            with pytest.raises(ferry.Unavailable, match="stopped before") as caught:
                future.result(PATIENCE)
            assert caught.value.may_have_run is has_run


def serve_and_fork():
    def signal_a_child():
        pid = os.fork()
        if pid == 0:
            signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
            signal.raise_signal(signal.SIGTERM)
            os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    server = ferry.Server("127.0.0.1:0")
    server.bind("signal_a_child", signal_a_child)
    server.bind("is_ready", lambda: server.ready)

    def print_address():
        eventually(lambda: server.ready)
        print(server.address)

    threading.Thread(target=print_address).start()
    server.serve()
    assert signal.set_wakeup_fd(-1) == -1


def test_a_forked_childs_sigterm_does_not_stop_its_parents_server(local):
    child = local.spawn(serve_and_fork)
    client = local.connect(child.read_line())
    for _ in range(3):
        assert client.signal_a_child() == 7
        assert client.is_ready()
    child.process.terminate()
    child.finish()
