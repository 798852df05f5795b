"""Sessions under faults: bad graphs, killed and frozen peers, Ctrl-C, forks and exits."""

import contextlib
import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import graphs
import numpy as np
import psutil
import pytest
from remote import HOLD, HeldEngine, add_one
from support import BRIEF, PATIENCE, Child, eventually

import tensorferry as ferry
from faults.processes import MIB, PROMPT, spawn, spawn_server

ONE = np.float32([1])
LIVE = []


def mount_executor(server):
    server.mount("executor", ferry.Executor(max_bytes=256 * MIB))


@pytest.fixture
def worker(local):
    return spawn_server(local, bind=mount_executor)


def wrap(model, *specs):
    """A computation of one graph with one output, which nobody has looked at."""
    count = len(specs)
    step = ("graph", model, tuple(range(count)), (True,))
    parts = {"parameters": (), "signature": specs, "returns": None, "steps": [step]}
    return {"ferry.computation": 1, **parts, "result": count}


def run(session, model, *args, **options):
    specs = [ferry.Spec(arg.shape, arg.dtype) for arg in args]
    return session.call(session.put(wrap(model, *specs)), *args, **options)


def assert_idle(pid):
    process = psutil.Process(pid)
    eventually(lambda: process.cpu_percent(BRIEF) == 0)


def test_bad_graph_fails_its_own_call_and_the_server_lives(worker, tmp_path):
    (tmp_path / "secret").write_bytes(b"1234")
    session = ferry.Session(worker.address, timeout=PATIENCE)
    kept = session.call(add_one, 1)

    def check(kind, text, ref):
        with pytest.raises(kind, match=text):
            ref.get()
        assert session.call(add_one, kept).get() == 3

    for corrupt in (b"", b"\xff" * 64, graphs.ADD[:-7]):
        check(ferry.InvalidArgument, None, run(session, corrupt, ONE, ONE))
    for model in graphs.models_that_name(str(tmp_path / "secret")).values():
        check(ferry.InvalidArgument, "external", run(session, model))
    on_disk = wrap(b"") | {"steps": [("model", str(tmp_path / "secret"), (), (True,))]}
    check(ferry.Error, "process", session.call(session.put(on_disk)))
    check(ferry.DeadlineExceeded, None, run(session, graphs.ENDLESS, ONE, timeout=0.3))
    for length in (1 << 28, 1 << 40, 1 << 62):
        check(ferry.Error, None, run(session, graphs.ZEROS, np.int64([length])))
    for op in ("Div", "Mod"):
        by_zero = run(session, graphs.binary(op, "int32"), np.int32([1]), np.int32([0]))
        check(ferry.InvalidArgument, "zero", by_zero)
    lowest = run(session, graphs.binary("Div", "int32"), np.int32([-(2**31)]), np.int32([-1]))
    check(ferry.InvalidArgument, "lowest", lowest)
    assert worker.memory("VmHWM") < 1024 * MIB
    assert_idle(worker.pid)


def serve_models(pipe, folder):
    session = ferry.Session(ferry.Executor(max_bytes=256 * MIB))
    with ferry.Server("127.0.0.1:0") as server:
        for path in folder.glob("*.onnx"):
            server.bind(path.stem, ferry.Computation.load(path), session=session, warm_up=False)
        server.start()
        pipe.send(server.address)
        pipe.recv()


def test_bad_run_of_a_bound_model_fails_that_call_and_the_server_lives(local, tmp_path):
    models = {
        "endless": graphs.ENDLESS,
        "zeros": graphs.ZEROS,
        "div": graphs.binary("Div", "int32"),
    }
    for name, model in models.items():
        (tmp_path / f"{name}.onnx").write_bytes(model)
    server = spawn(local, serve_models, tmp_path)
    client = local.connect(server.receive())
    with pytest.raises(ferry.DeadlineExceeded):
        client.endless(ONE, timeout=0.3)
    with pytest.raises(ferry.ResourceExhausted):
        client.zeros(np.int64([1 << 28]))
    with pytest.raises(ferry.InvalidArgument, match="zero"):
        client.div(np.int32([1]), np.int32([0]))
    assert (client.div(np.int32([6]), np.int32([3])), client.zeros(np.int64([1]))) == ([2], [0])
    assert_idle(server.pid)
    server.send("done")
    server.finish()


def churn(session, rounds):
    for number in range(rounds):
        function, x = session.put(add_one), session.put(np.int32(number))
        assert session.put([session.call(function, x), np.zeros(1000)])[0].get() == number + 1


def churn_and_report(pipe, address):
    with ferry.Session(address, timeout=PATIENCE) as session:
        for rounds in (1000, 10_000):
            churn(session, rounds)
            gc.collect()
            pipe.send((session.stats(), sys.getallocatedblocks()))
            pipe.recv()


@pytest.mark.parametrize("place", ["local", "remote"])
def test_ten_thousand_rounds_leave_no_values_and_flat_memory(local, worker, place):
    client = spawn(local, churn_and_report, worker.address if place == "remote" else None)
    readings = []
    for _ in range(2):
        stats, blocks = client.receive()
        assert stats["values"] == stats["executor"]["values"] == stats["executor"]["bytes"] == 0
        readings.append(np.array([blocks, client.memory("RssAnon"), worker.memory("RssAnon")]))
        client.send("go on")
    client.finish()
    assert (readings[1] - readings[0] < [500, MIB, MIB]).all(), readings


def hold_much(pipe, address, options):
    with ferry.Session(address, **options) as session:
        queue, variable = ferry.FifoQueue(2), ferry.Variable(np.ones(MIB))
        queue.enqueue(np.ones(MIB))
        endless = run(session, graphs.ENDLESS, ONE)
        variable.assign(endless)
        LIVE.extend([session.put(np.ones(MIB)), endless + 1])
        threading.Thread(target=endless.get).start()
        pipe.send(session.stats())
        ferry.FifoQueue(1).dequeue()


def test_killed_client_leaves_no_values_no_work_and_flat_memory(rig):
    worker = spawn_server(rig, bind=mount_executor)
    watcher = ferry.Session(worker.address, timeout=PATIENCE, **rig.client_options)

    def is_empty():
        stats = watcher.stats()["executor"]
        return (stats["sessions"], stats["values"], stats["bytes"], stats["pending"]) == (
            1,
            0,
            0,
            0,
        )

    for number in range(4):
        client = spawn(rig, hold_much, worker.address, rig.client_options)
        assert client.receive()["executor"]["bytes"] > 24 * MIB
        client.kill()
        eventually(is_empty)
        if number == 0:
            resident = worker.memory("RssAnon")
    assert_idle(worker.pid)
    eventually(lambda: worker.memory("RssAnon") - resident < 48 * MIB)


def test_killed_server_wakes_those_who_wait_and_fails_later_uses(worker):
    session = ferry.Session(worker.address)
    queue, variable = ferry.FifoQueue(1, session=session), ferry.Variable(1, session=session)
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(queue.dequeue, PATIENCE)
        eventually(lambda: session.stats()["pending"] > 0)
        worker.kill()
        assert isinstance(waiter.exception(PROMPT), ferry.Unavailable)
    for use in (queue.dequeue, variable.numpy, lambda: session.put(1).get()):
        with pytest.raises(ferry.Unavailable):
            use()


def test_waits_on_a_frozen_server_end_on_time(worker):
    session = ferry.Session(worker.address, timeout=PATIENCE)
    ref, queue = session.put(1), ferry.FifoQueue(1, session=session)
    queue.enqueue("kept")
    worker.freeze()
    for wait in (ref.get, ref.describe, session.stats, queue.dequeue):
        with pytest.raises(ferry.DeadlineExceeded):
            wait(BRIEF)
    dropped = [session.put(number) for number in range(100)]
    dropped.clear()
    worker.thaw()
    assert queue.dequeue() == "kept"
    assert session.stats()["values"] == 2


def prepare_wait(name, session):
    endless = run(session, graphs.ENDLESS, ONE)
    queue, variable = ferry.FifoQueue(1), ferry.Variable(ONE)
    if name == "enqueue":
        queue.enqueue("first")
    if name in ("variable", "flush", "close"):
        variable.assign(endless)
    waits = {
        "get": endless.get,
        "shape": lambda: endless.shape,
        "plain call": lambda: ferry.Client("unix:absent.sock").echo(endless),
        "variable": variable.numpy,
        "flush": session.flush,
        "close": session.close,
        "enqueue": lambda: queue.enqueue("interrupted"),
        "dequeue": queue.dequeue,
    }
    return waits[name], queue


def block(pipe, address, directory):
    os.chdir(directory)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in iter(pipe.recv, None):
        with contextlib.suppress(KeyboardInterrupt), ferry.Session(address) as session:
            wait, queue = prepare_wait(name, session)
            with pytest.raises(KeyboardInterrupt):
                pipe.send("blocking")
                wait()
            if name == "enqueue":
                assert queue.dequeue(PATIENCE) == "first"
            if name != "close":
                queue.enqueue("next", PATIENCE)
                assert queue.dequeue(PATIENCE) == "next"
            raise KeyboardInterrupt  # Leaving the block must not wait for the endless update.
        pipe.send(name)


@pytest.mark.parametrize("place", ["local", "remote"])
def test_each_wait_yields_to_ctrl_c_and_breaks_nothing(local, place):
    address = spawn_server(local, bind=mount_executor).address if place == "remote" else None
    child = spawn(local, block, address, local.directory)
    for name in ("get", "shape", "plain call", "variable", "flush", "close", "enqueue", "dequeue"):
        child.send(name)
        assert child.receive() == "blocking"
        assert not child.pipe.poll(BRIEF), name
        os.kill(child.pid, signal.SIGINT)
        assert child.pipe.poll(PROMPT), name
        assert child.receive() == name
    child.send(None)
    child.finish()


def fork_with_sessions(address):
    default, remote = ferry.default_session(), ferry.Session(address)
    refs = [session.put(1) for session in (default, remote)]
    variable = ferry.Variable(1, session=remote)
    if (pid := os.fork()) == 0:
        for use in (refs[0].get, refs[1].get, variable.numpy):
            with pytest.raises(ferry.Unavailable):
                use()
        refs.clear()
        assert ferry.default_session() is not default
        assert add_one(1).get(PATIENCE) == 2
        assert ferry.Session(address).call(add_one, 2).get(PATIENCE) == 3
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
    assert [ref.get(PATIENCE) for ref in refs] == [1, 1]
    assert variable.numpy(PATIENCE) == 1


def test_forked_child_gets_a_new_default_and_leaves_its_parents_sessions_alone(worker):
    with Child.of(fork_with_sessions, worker.address) as child:
        child.finish()
        assert child.errors == ""


def exit_while_busy(address):
    engine = HeldEngine()
    executor = ferry.Executor(engine, trace=lambda event: None)
    LIVE.append(ferry.Session(executor).call(add_one, HOLD))
    engine.wait_for_entry()
    server = ferry.Server("127.0.0.1:0")
    server.mount("executor", ferry.Executor())
    server.bind("add_one", add_one)
    server.start()
    for session in (ferry.default_session(), ferry.Session(address), ferry.Session(server.address)):
        assert session.call(add_one, 1).get(PATIENCE) == 2
        endless = run(session, graphs.ENDLESS, ONE)
        ferry.Variable(1, session=session).assign_add(1)
        eventually(lambda session=session: session.stats()["executor"]["compiles"] == 2)
        threading.Thread(target=wait_quietly, args=(endless,), daemon=True).start()
    LIVE.append(server)
    sys.exit(3)


def wait_quietly(ref):
    with contextlib.suppress(ferry.Error):
        ref.get()


def test_interpreter_exits_quietly_with_live_sessions_and_running_graphs(worker):
    with Child.of(exit_while_busy, worker.address) as child:
        child.finish(status=3, timeout=PATIENCE)
        assert child.errors == ""
    assert_idle(worker.pid)


def exit_with_a_failed_update():
    LIVE.append(ferry.Variable(1, name="count"))
    LIVE[0].assign(0.5)


def test_exit_logs_an_update_that_failed_unseen():
    with Child.of(exit_with_a_failed_update) as child:
        child.finish()
        assert "count" in child.errors
        assert "Traceback" not in child.errors


def exit_inside_a_cluster():
    LIVE.append(ferry.Cluster({"work": ["local"]}).__enter__())
    LIVE.append(ferry.Variable(1))
    LIVE[-1].assign(0.5)


def test_exit_closes_a_cluster_before_its_sessions():
    """Whichever closes first is the one to find the failed update."""
    with Child.of(exit_inside_a_cluster) as child:
        child.finish()
        (line,) = child.errors.splitlines()
        assert line.startswith("at exit, <tensorferry.Cluster of 1 work> failed to update")


WITHOUT_ONNXRUNTIME = """
import os, sys
os.environ.pop("FERRY_ONNXRUNTIME", None)
sys.modules["onnxruntime"] = None
import tensorferry as ferry

variable = ferry.Variable(1)
variable.assign_add(2)
print(ferry.default_session().put({"a": variable})["a"].get())
try:
    (variable + 1).get()
except ferry.FailedPrecondition as error:
    print(error)
"""


def test_without_onnxruntime_only_a_graph_fails_and_says_what_to_install():
    with Child.python(WITHOUT_ONNXRUNTIME) as child:
        value, message = child.finish().splitlines()
    assert value == "3"
    assert "install" in message
