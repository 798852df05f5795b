"""TensorFlow's own RPC client against a Python server."""

import functools
import sysconfig

import numpy as np
import pytest
from peers import checks_of
from support import Rig, eventually, method_stats

import tensorferry as ferry

INT = ferry.Spec((), "int32")
FLOAT = ferry.Spec((), "float32")
ROWS = ferry.Spec((None, 2), "float32")


def step(step, scale):
    points, (counts,) = step["obs"]
    total = step["reward"] + points.sum() + counts.sum(dtype=np.float32)
    return {"total": total, "parts": [points * scale, ("seen",)]}


def fail():
    raise KeyError("é 100%")


@pytest.fixture(scope="module")
def address():
    with Rig("tcp") as rig:
        server = rig.server()
        server.bind("add", lambda a, b: a + b, signature=(INT, INT), returns=INT)
        server.bind("describe", lambda x: f"{x.dtype}{list(x.shape)}")
        server.bind(
            "step",
            step,
            signature=({"reward": FLOAT, "obs": (ROWS, [ferry.Spec((2,), "uint8")])}, FLOAT),
            returns={"total": FLOAT, "parts": [ROWS, (str,)]},
        )
        server.bind(
            "greet",
            lambda name, data: (f"hello {name.upper()}", data[::-1]),
            signature=(str, bytes),
            returns=(str, bytes),
        )
        words = ferry.Spec(("words",), "str")
        server.bind("upper", np.strings.upper, 4, signature=(words,), returns=words)
        server.bind("reset", lambda: None, signature=())
        server.bind("count", lambda *args: (len(args), len(args) / 2, None, bool(args[0] == 2)))
        server.bind("length", lambda *args: len(args), returns=INT)
        server.bind(
            "by_number", lambda x: x[9] - x[10], signature=({10: INT, 9: INT},), returns=INT
        )
        deep = functools.reduce(lambda nest, _: {"k": nest}, range(40), INT)
        server.bind("deep", lambda x: 0, signature=(deep,))
        sparse = {"x": INT, "absent": None}
        server.bind("sparse", lambda x: x, signature=(sparse,), returns=sparse)
        server.bind(
            "norm",
            lambda x: np.linalg.norm(x, axis=1),
            batch_size=4,
            signature=(ferry.Spec((2,), "float32"),),
            returns=FLOAT,
        )
        server.bind(
            "scale",
            lambda rows, factor: rows * factor,
            batch_size=4,
            collate="concat",
            signature=(ROWS, FLOAT),
            returns=ROWS,
        )
        server.bind("fail", fail)
        server.start()
        yield server.address


@checks_of("tensorflow")
def test_client(tensorflow, address, check):
    tensorflow.run(check, address)


def test_a_call_that_times_out_while_it_waits_never_runs(tensorflow):
    with Rig("tcp") as rig:
        gate = rig.gate()
        server, client = rig.serve(gate)
        first = client.f.submit("first")
        gate.wait_for_entry()
        tensorflow.run("time_out", server.address)
        eventually(lambda: method_stats(server, "f")["pending"] == 0)
        gate.open()
        assert (first.result(), client.f("last")) == ("first", "last")
        assert gate.seen == ["first", "last"]


def test_a_server_of_tf_functions_moves_with_no_change_to_its_clients(tensorflow, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tf")  # A socket's path must be short.
    tensorflow.run("move_a_server", sysconfig.get_path("platlib"), str(directory))


def test_tensorflows_tensors_travel(tensorflow):
    tensorflow.run("send_tensors", sysconfig.get_path("platlib"))


def test_the_log_says_once_why_a_client_misses_a_result(tensorflow, caplog):
    with Rig("tcp") as rig:
        server = rig.server()
        server.bind("reset", lambda: None, signature=())
        server.bind("negate", lambda x: -x, signature=(INT,))
        server.bind("last", lambda: 1, signature=())
        server.start()
        tensorflow.run("miss_a_result", server.address)
        eventually(lambda: '"last"' in caplog.text)
    assert [line.split(", so")[0] for line in caplog.messages] == [
        f'"{name}" has a result but no `returns`' for name in ("negate", "last")
    ]
