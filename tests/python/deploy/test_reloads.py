"""SIGHUP, the warm-up, and what a crash leaves, in `ferryd` and a `ferry serve` without workers."""

import os
import signal
from pathlib import Path

import graphs
import numpy as np
import onnx
import pytest
from cli.test_ferryd import FERRYD, both, serving
from command import spawn
from support import Child, assert_same, eventually, results

import tensorferry as ferry
from tensorferry import engines

ROW = np.ones(2, np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FERRY_ONNXRUNTIME", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


def save(weight):
    onnx.save(graphs.linear(np.full((2, 1), weight, np.float32)), "next.onnx")
    os.replace("next.onnx", "model.onnx")


def reload(server, text):
    before = server.errors.count(text)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.errors.count(text) > before)


@both
def test_sighup_reloads_a_model_and_a_corrupt_one_leaves_the_old(program):
    save(1)
    with serving("model.onnx", "-b", "4", program=program) as (server, client):
        futures = []
        for weight in (2, 3):
            save(weight)
            futures += [client.model.submit(ROW) for _ in range(200)]
            reload(server, "reloaded model")
            assert client.model(ROW) == 2 * weight
        assert {float(each[0]) for each in results(futures)} <= {2, 4, 6}
        Path("model.onnx").write_bytes(Path("model.onnx").read_bytes()[:40])
        reload(server, "cannot reload model, so the old one goes on serving: ")
        Path("model.onnx").unlink()
        reload(server, "No such file")
        assert_same(client.model(ROW), np.full(1, 6, np.float32))
        assert client.stats()["methods"]["model"]["calls"] == 403


def test_sighup_reads_external_weights_of_an_unchanged_graph():
    model = graphs.linear(np.ones((2, 1), np.float32))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    with serving("model.onnx", "-b", "4") as (server, client):
        assert client.model(ROW) == 2
        Path("next").write_bytes(np.full(2, 5, np.float32).tobytes())
        os.replace("next", "weights")
        reload(server, "reloaded model")
        assert client.model(ROW) == 10


@pytest.mark.parametrize("target", ["model:f", "model.py:f"])
def test_sighup_imports_anew_and_a_failing_import_leaves_the_old(local, target):
    source = "import settings\ndef f(): return settings.NUMBER"
    Path("model.py").write_text(source)
    Path("settings.py").write_text("NUMBER = 0")
    server = local.enter_context(spawn("serve", target))
    client = local.connect(server.read_line())
    for number in (1, 2):  # Within one second, and at one size, if the machine is fast.
        Path("settings.py").write_text(f"NUMBER = {number}")
        reload(server, "reloaded f")
        assert client.f() == number
    Path("model.py").write_text("import settings\nraise ValueError('no weights')")
    reload(server, "cannot reload f, so the old one goes on serving: importing model")
    assert "ValueError: no weights" in server.errors
    assert client.f() == 2
    Path("model.py").write_text(source + " + 10")
    reload(server, "reloaded f")
    assert client.f() == 12


def test_a_reload_mixes_no_old_code_with_new(local):
    source = (
        "def early(): return READY\n"
        "def late(): import settings; return settings.NUMBER\n"
        "{}\n"
        "READY = {}"
    )
    Path("model.py").write_text(source.format("", 1))
    Path("settings.py").write_text("NUMBER = 1")
    server = local.enter_context(spawn("serve", "model.py:late", "model.py:early"))
    client = local.connect(server.read_line())
    eventually(lambda: "serving late, early" in server.errors)
    assert (client.early(), client.late()) == (1, 1)
    Path("model.py").write_text(source.format("import settings; 1 / 0", 20))
    Path("settings.py").write_text("NUMBER = 20")
    reload(server, " early")
    assert (client.early(), client.late()) == (1, 1)
    Path("model.py").write_text(source.format("", 300))
    Path("settings.py").write_text("NUMBER = 300")
    reload(server, "reloaded early")
    assert (client.early(), client.late()) == (300, 300)


def test_a_segfault_in_a_handler_logs_its_trace(local):
    Path("model.py").write_text(
        "import ctypes, resource\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "def crash(): ctypes.string_at(0)"
    )
    server = local.enter_context(spawn("serve", "model:crash"))
    with pytest.raises(ferry.Unavailable):
        local.connect(server.read_line()).crash()
    server.finish(-signal.SIGSEGV)
    assert 'model.py", line 3 in crash' in server.errors


def test_ferryd_says_that_it_crashed():
    with Child("sh", "-c", 'ulimit -c 0; exec "$0" --executor', FERRYD) as server:
        server.read_line()
        server.process.send_signal(signal.SIGSEGV)
        server.finish(-signal.SIGSEGV)
        assert "ferryd: crashed with SIGSEGV, in\n" in server.errors
        assert "[0x" in server.errors


class Recording(engines.Engine):
    def __init__(self):
        self.inputs = []
        self.programs = []

    def compile(self, graph):
        self.programs.append(object())
        return self.programs[-1]

    def release(self, program):
        self.programs.remove(program)

    def run(self, program, inputs, cancel):
        self.inputs.append(inputs)
        raise ValueError("not on zeros")


@pytest.mark.parametrize("warm_up", [True, False])
def test_a_model_runs_once_as_it_is_bound_even_if_it_refuses_zeros(local, warm_up):
    save(1)
    engine = Recording()
    server = local.server()
    with ferry.Session(ferry.Executor(engine)) as session:
        server.bind("f", ferry.Computation.load("model.onnx"), session=session, warm_up=warm_up)
        assert [[each.tolist() for each in run] for run in engine.inputs] == [[[[0, 0]]]] * warm_up
        assert server.stats()["methods"]["f"]["calls"] == 0


def test_a_replaced_model_leaves_the_engine(local):
    engine = Recording()
    server = local.server()
    with ferry.Session(ferry.Executor(engine)) as session:
        for weight in range(3):
            save(weight)
            model = ferry.Computation.load("model.onnx")
            server.bind("f", model, session=session, replace=weight > 0)
        newest = engine.programs[-1]
        eventually(lambda: engine.programs == [newest])
