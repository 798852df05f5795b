"""Models as `ferryd` and `ferry serve` load, list and serve them."""

import re
from pathlib import Path

import command
import graphs
import numpy as np
import onnx
import pytest
from support import Child, assert_same

import tensorferry as ferry
from cli.test_ferryd import PROGRAMS, both, serving

ROWS = np.arange(6, dtype=np.float32).reshape(3, 2)
SCALE = """g (float[n, 2] x, float[n, 2] b, float[1] gain = {2}) => (float[1, 2] y) {
    scaled = Mul(x, gain)
    y = Add(scaled, b) }"""
SPLIT = """g (string[n] text, seq(float[k]) more) => (string[n] same, int64 count) {
    same = Identity(text)
    count = SequenceLength(more) }"""

ALONE = """if True:
    import onnxruntime
    def peak():
        return open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
    onnxruntime.InferenceSession("small.onnx")
    print(peak())
    onnxruntime.InferenceSession("large.onnx")
    print(peak())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FERRY_ONNXRUNTIME", raising=False)


@both
def test_inputs_are_listed_by_name_and_defaults_may_be_given(program):
    Path("scale.onnx").write_bytes(graphs.build(SCALE))
    Path("split.onnx").write_bytes(graphs.build(SPLIT))
    with serving("scale.onnx", "split.onnx", program=program) as (server, client):
        lines = command.ask("list", server).output.splitlines()
        assert [line for line in lines if not line.startswith(" ")] == [
            "scale(x: float32[n, 2], b: float32[n, 2], gain: float32[1] = ...) -> float32[1, 2]",
            "split(text, more) -> {same: str[n], count: int64[]}",
        ]
        assert_same(client.scale(ROWS, ROWS), 3 * ROWS)
        assert_same(client.scale(ROWS, ROWS, gain=[10]), 11 * ROWS)
        with pytest.raises(ferry.InvalidArgument, match='"x", "b" and optionally "gain"'):
            client.scale(ROWS)
        for gain in "gain=[10]", "[10]":
            assert command.ask("call", server, "scale", "[[1, 2]]", "[[0, 0]]", gain).json() == [
                [10, 20]
            ]
        assert "x, b" in command.ask("call", server, "scale", "[[1, 2]]").error(2)
        result = client.split(["a", "é"], [ROWS[0]] * 3)
        assert (result["same"].tolist(), result["count"]) == (["a", "é"], 3)


def save_layers(path, count, width, divides):
    """Layers that each pass their input on, and a division of integers if `divides`."""
    layers = " ".join(f"h{index + 1} = MatMul(h{index}, w{index})" for index in range(count))
    model = graphs.parse(f"""g (float[n, {width}] h0, int32[n] by)
        => (float[n, {width}] h{count}, int32[n] z) {{
            {layers} z = {"Div" if divides else "Mul"}(by, by) }}""")
    for index in range(count):
        weights = np.roll(np.eye(width, dtype=np.float32), index, axis=1)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{index}"))
    onnx.save(model, path)


def peak_kib(server):
    return int(
        re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
    )


@pytest.mark.parametrize(
    ("name", "divides"), [("ferryd", False), ("ferryd", True), ("ferry serve", True)]
)
def test_loading_takes_little_more_memory_than_in_onnx_runtime_alone(name, divides):
    program = PROGRAMS[name]
    save_layers("small.onnx", 1, 4, divides)
    save_layers("large.onnx", 24, 1024, divides)
    with Child.python(ALONE) as alone:
        before, after = map(int, alone.finish().split())
    with serving("small.onnx", "--batch-size", "8", program=program) as (server, _):
        idle = peak_kib(server)
    with serving("large.onnx", "--batch-size", "8", program=program) as (server, client):
        assert peak_kib(server) - idle < 1.15 * (after - before)
        x = np.arange(1024, dtype=np.float32)
        assert_same(client.large(x, 1)["h24"], np.roll(x, sum(range(24))))
        if divides:
            with pytest.raises(ferry.InvalidArgument, match="division by zero"):
                client.large(x, 0)


def test_large_model_is_guarded_with_nowhere_to_write(monkeypatch):
    save_layers("large.onnx", 5, 1024, divides=True)
    monkeypatch.setenv("TMPDIR", "missing")
    x = np.arange(1024, dtype=np.float32)[None]
    with serving("large.onnx") as (_, client):
        assert_same(client.large(x, np.ones(1, "i4"))["h5"], np.roll(x, sum(range(5))))
        with pytest.raises(ferry.InvalidArgument, match="division by zero"):
            client.large(x, np.zeros(1, "i4"))
