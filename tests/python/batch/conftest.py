import logging
import threading

import graphs
import onnx
import pytest
from support import PATIENCE

from tensorferry._base import callbacks

CONSTANTS = """
    zero = Constant <value = int64 {0}> ()
    one = Constant <value = int64 {1}> ()
    first = Constant <value = int64[1] {0}> ()
    second = Constant <value = int64[1] {1}> ()
    open = Constant <value = int64[1] {-1}> ()
    low = Constant <value = int64[1] {-9999}> ()
    limit = Constant <value = float {100}> ()
    w = Constant <value = float[4] {1, 1, 1, 1}> ()
"""


@pytest.fixture
def lines(caplog, local):
    """Gives what has been logged about rows, at a level."""
    caplog.set_level(logging.INFO, "tensorferry")
    _, client = local.serve()

    def at(level=logging.WARNING):
        # The thread that passes lines on also runs callbacks, in one order.
        passed = threading.Event()
        callbacks.start().when_done(client.f.submit(0), passed.set)
        assert passed.wait(PATIENCE)
        return [text for _, rank, text in caplog.record_tuples if rank == level and '"f"' in text]

    return at


@pytest.fixture
def save(tmp_path):
    def save(body, inputs="float[n, 4] x", outputs="float[?, ?] y", more=""):
        path = tmp_path / "model.onnx"
        onnx.save(
            graphs.parse(f"g ({inputs}) => ({outputs}) {{ {CONSTANTS} {body} }} {more}"), path
        )
        return path

    return save
