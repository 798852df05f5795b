"""How the library calls an engine that is written in Python, and what only `Iree` does."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import graphs
import numpy as np
import psutil
import pytest
from support import BRIEF, PATIENCE, Child, assert_same, eventually

import tensorferry as ferry
from tensorferry import engines
from tensorferry.engines import CancelToken
from tensorferry.engines._onnxruntime import native_engine

ONES = np.ones(2, np.float32)


class Scripted(engines.Engine):
    """Runs `action(inputs, cancel)` whatever the graph, and records what it is asked."""

    def __init__(self, action):
        self.action = action
        self.log = []

    def compile(self, graph):
        self.log.append(graph)
        return ("program", len(self.log))

    def run(self, program, inputs, cancel):
        return self.action(inputs, cancel)

    def release(self, program):
        self.log.append(program)

    def close(self):
        self.log.append("close")


def run_scripted(action, cancel=None):
    model = native_engine(Scripted(action)).compile(graphs.ADD)
    return model.run((ONES, ONES), cancel or CancelToken())


def test_engine_sees_the_graph_and_is_closed_after_its_last_release(tmp_path):
    (path := tmp_path / "add.onnx").write_bytes(graphs.ADD)
    engine = Scripted(None)
    native = native_engine(engine)
    models = [native.compile(graphs.ADD), native.compile(str(path))]
    del native
    spec = ferry.Spec((None,), "float32")
    specs = {"x": spec, "y": spec}, {"z": spec}
    compiled = [engines.Graph(graphs.ADD, source, *specs) for source in (None, str(path))]
    assert engine.log == compiled
    while models:
        models.pop()
    assert engine.log == [*compiled, ("program", 2), ("program", 1), "close"]


def raising(error):
    def action(inputs, cancel):
        raise error

    return action


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (raising(KeyError("lost")), ferry.RemoteError, "KeyError: 'lost'"),
        (raising(ferry.ResourceExhausted("full")), ferry.ResourceExhausted, "^full$"),
        (lambda inputs, cancel: ONES, ferry.RemoteError, "Scripted.run must return a list"),
        (lambda inputs, cancel: [ONES, ONES], ferry.Error, "must give a tuple of 1"),
        (lambda inputs, cancel: [1.0], ferry.Error, 'gave the float 1.* for "z"'),
        (lambda inputs, cancel: [np.ones(2)], ferry.Error, r"float64\[2\] .* not float32"),
        (lambda inputs, cancel: [object()], ferry.RemoteError, r"outputs\[0\]"),
        (lambda inputs, cancel: inputs[0].fill(0), ferry.RemoteError, "read-only"),
    ],
)
def test_engine_at_fault_fails_the_run(action, kind, message):
    with pytest.raises(kind, match=message):
        run_scripted(action)


def test_traceback_of_an_engines_own_mistake_is_logged(caplog):
    def stop(inputs, cancel):
        cancel.request()
        raise RuntimeError("stopped")

    for action in raising(ferry.ResourceExhausted("full")), stop, raising(OSError("lost\x1b")):
        with pytest.raises(ferry.Error):
            run_scripted(action)
    (text,) = (message for message in caplog.messages if "the engine Scripted" in message)
    assert "in action\n    raise error\nOSError: lost\\x1b" in text


def test_engine_may_reuse_its_output_and_keep_its_inputs_and_token():
    kept = []
    scratch = np.ones(100_000, np.float32)

    def action(inputs, cancel):
        kept.extend((inputs, cancel))
        return [scratch]

    outputs = run_scripted(action)
    scratch[:] = 0
    assert_same(outputs, (np.ones_like(scratch),))
    np.testing.assert_array_equal(kept[0], [ONES, ONES])
    assert not kept[1].wait(0)


def test_request_reaches_an_engine_that_waits_for_it():
    cancel = CancelToken()

    def action(inputs, token):
        assert not token.wait(BRIEF)
        threading.Thread(target=cancel.request).start()
        if token.wait(PATIENCE):
            raise RuntimeError("stopped")
        return [ONES]

    with pytest.raises(ferry.Cancelled):
        run_scripted(action, cancel)


@pytest.mark.parametrize("engine", [engines.OnnxRuntime, "cuda", object()])
def test_what_is_no_engine_is_refused(engine):
    with pytest.raises(TypeError, match=r"must be a tensorferry\.engines\.Engine"):
        native_engine(engine)


def exit_during_a_run(kind):
    entered = threading.Event()

    def spin(inputs, cancel):
        entered.set()
        while kind == "deaf" or not cancel.requested:
            pass

    if kind == "onnxruntime":
        model = native_engine(None).compile(graphs.ENDLESS)
        threading.Timer(BRIEF, entered.set).start()
        arguments = {"target": model.run, "args": ((ONES[:1],), CancelToken())}
    else:
        arguments = {"target": run_scripted, "args": (spin,)}
    threading.excepthook = lambda failure: None
    threading.Thread(**arguments, daemon=True).start()
    assert entered.wait(PATIENCE)


@pytest.mark.parametrize("kind", ["listening", "deaf", "onnxruntime"])
def test_interpreter_exits_cleanly_during_a_run(kind):
    with Child.of(exit_during_a_run, kind) as child:
        child.finish()
        assert child.errors == ""


def iree_workers():
    return [
        child for child in psutil.Process().children() if "_iree_worker" in str(child.cmdline())
    ]


def test_iree_survives_its_worker_and_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    others = iree_workers()
    native = native_engine(engines.Iree(" CPU "))
    endless, add = native.compile(graphs.ENDLESS), native.compile(graphs.ADD)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(endless.run, (ONES[:1],), CancelToken())
        eventually(lambda: list(tmp_path.glob("*/*/*.vmfb")))
        (worker,) = set(iree_workers()) - set(others)
        worker.send_signal(signal.SIGKILL)
        assert "IREE's process ended: Killed" in str(running.exception(PATIENCE))
    assert_same(add.run((ONES, ONES), CancelToken()), (2 * ONES,))
    del native, endless, add, running
    assert set(iree_workers()) <= set(others)
    assert not os.listdir(tmp_path)


def test_iree_broadcasts_axes_of_any_length():
    add = native_engine(engines.Iree()).compile(graphs.ADD)
    assert_same(add.run((ONES[:1], ONES), CancelToken()), (2 * ONES,))


def test_iree_on_vulkan_runs_or_says_that_there_is_no_device():
    add = native_engine(engines.Iree("vulkan")).compile(graphs.ADD)
    try:
        assert_same(add.run((ONES, ONES), CancelToken()), (2 * ONES,))
    except ferry.FailedPrecondition as error:
        assert "there is no vulkan device" in str(error)
        pytest.skip(str(error))


def test_iree_refuses_an_unknown_target():
    with pytest.raises(ferry.InvalidArgument, match='"cpu" or "vulkan"'):
        engines.Iree("tpu")


def test_iree_without_its_packages_says_what_to_install():
    source = "sys.modules['iree'] = None; import tensorferry; tensorferry.engines.Iree()"
    with Child.python(source) as child:
        child.finish(1)
        assert "pip install iree-base-compiler" in child.errors
