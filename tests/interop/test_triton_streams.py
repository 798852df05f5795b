"""Triton's own clients against methods that have a state or that stream."""

import itertools
import threading

import numpy as np
import onnx
import onnx.parser
import pytest
from servers import FERRYD, serving
from support import PATIENCE, Rig, eventually, method_stats

import tensorferry as ferry

PAIR = ferry.Spec((2,), "float32")
ROWS = ferry.Spec((None, 2), "float32")
INT = ferry.Spec((), "int64")
FINAL = {"enable_empty_final_response": True}


def total(x, state):
    if (x < 0).any():
        raise ValueError("negative")
    return state + x, state + x


def count(n):
    yield from range(n)


def fail_after(n):
    yield from range(n)
    raise ValueError("halfway")


def advance(counters):
    return [next(counter, ferry.END) for counter in counters]


class Blocks:
    def __init__(self):
        self.made = 0
        self.closed = threading.Event()

    def produce(self, n):
        try:
            for self.made in itertools.count(int(n)):
                yield np.full(8192, self.made)
        finally:
            self.closed.set()


@pytest.fixture
def server(triton):
    with Rig("tcp") as rig:
        server = rig.server()
        zeros = np.zeros(2, np.float32)
        server.bind("total", total, 4, state=zeros, signature=(PAIR,), max_sequences=100)
        server.bind("joined", total, 4, collate="concat", state=zeros, signature=(ROWS,))
        server.bind("stateless", lambda x: x, 4, signature=(PAIR,))
        data = ferry.Spec((None,), "uint8")
        server.bind("sizes", lambda x, state: (state, len(x)), state=0, signature=(data,))
        server.bind("count", count, signature=(INT,), returns=INT)
        server.bind("fail_after", fail_after, signature=(INT,))
        server.bind("negate", lambda n: -n, signature=(INT,))
        server.bind_stream("batched", count, advance, batch_size=4, signature=(INT,))
        server.blocks = Blocks()
        server.bind("blocks", server.blocks.produce, signature=(INT,))
        server.start()
        yield server
        triton.run("disconnect")


@pytest.mark.parametrize(
    ("model", "scheduler", "sequences", "decoupled", "name"),
    [
        ("total", "sequence_batching", 100, False, "x"),
        ("stateless", "dynamic_batching", 0, False, "x"),
        ("count", None, 0, True, "n"),
    ],
)
def test_the_config_tells_the_kind(triton, server, model, scheduler, sequences, decoupled, name):
    assert triton.run("describe_scheduling", server.address, model) == {
        "scheduler": scheduler,
        "sequences": sequences,
        "decoupled": decoupled,
        "inputs": [name],
    }


@pytest.mark.parametrize(("model", "left"), [("total", 2), ("joined", 1)])
def test_each_id_has_a_state_until_its_end_or_its_connections(triton, server, model, left):
    triton.run("take_steps", server.address, model)
    assert method_stats(server, model)["sequences"] == left
    triton.run("disconnect")
    eventually(lambda: method_stats(server, model)["sequences"] == 0)


@pytest.mark.parametrize("model", ["total", "joined"])
def test_no_step_continues_after_one_that_failed(triton, server, model):
    triton.run("break_sequences", server.address, model)
    assert method_stats(server, model)["sequences"] == 0


def test_a_served_model_feeds_its_state_back(triton, tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        total (float[N, 2] x, float[N, 2] before) => (float[N, 2] OUTPUT0, float[N, 2] after) {
            after = Add(x, before)
            OUTPUT0 = Identity(after)
        }""")
    onnx.save(model, path := tmp_path / "total.onnx")
    options = "--address", "127.0.0.1:0", "--batch-size", "4", "--state", "before=after"
    with serving(FERRYD, *options, path) as server:
        assert triton.run("describe_scheduling", server.address, "total")["inputs"] == ["x"]
        triton.run("take_steps", server.address, "total")
        triton.run("disconnect")


def test_pipelined_sequences_keep_their_order(triton, server):
    steps = [
        ([[index, id], [1, 1]], {"sequence_id": id, "sequence_start": index == 0})
        for index in range(50)
        for id in (1, 2, 3)
    ]
    assert triton.run("pipeline_steps", server.address, steps) == [
        ["", [[index * (index + 1) / 2, id * (index + 1)], [index + 1] * 2], True]
        for index in range(50)
        for id in (1, 2, 3)
    ]


def test_a_small_step_does_not_pass_a_large_one(triton, server):
    sizes = [1, 2_000_000, 2, 100_000, 3, 4]
    assert triton.run("pipeline_large_steps", server.address, sizes) == [0, *sizes[:-1]]


@pytest.mark.parametrize(
    ("x", "options", "text"),
    [
        ([[-1, 1]], {}, "negative"),
        ([[1, 1, 1]], {}, "must be FP32"),
        ([[1, 1]], {"model_version": "2"}, "only version 1"),
        ([[1, 1], [1, 1]], {}, "started with 1 row"),
    ],
)
def test_a_bad_step_fails_those_behind_it_until_a_start(triton, server, x, options, text):
    later = {"sequence_id": "a"}
    start, good = ([[1, 1]], later | {"sequence_start": True}), ([[1, 1]], later)
    steps = [start, good, (x, later | options), good, start, good]
    answers = triton.run("pipeline_steps", server.address, steps)
    assert answers[:2] == answers[4:] == [["", [[1, 1]], True], ["", [[2, 2]], True]]
    assert text in answers[2]
    assert "step" in answers[3] and "failed" in answers[3]


@pytest.mark.parametrize("model", ["count", "batched"])
def test_items_are_responses_and_the_end_comes_if_it_is_asked_for(triton, server, model):
    requests = [
        (model, 500, {"request_id": "a"} | FINAL),
        (model, 3, {"request_id": "b"}),
        (model, 0, {"request_id": "c"} | FINAL),
        ("negate", 4, {"request_id": "d"} | FINAL),
    ]
    answers = triton.run("read_items", server.address, requests)
    by_id = {id: [rest for each, *rest in answers if each == id] for id in "abcd"}
    assert by_id == {
        "a": [*([index, False] for index in range(500)), [None, True]],
        "b": [[0, False], [1, False], [2, False]],
        "c": [[None, True]],
        "d": [[-4, True]],
    }


def test_an_error_follows_the_items_before_it(triton, server):
    *items, error = triton.run("read_items", server.address, [("fail_after", 200, FINAL)])
    assert items == [["", index, False] for index in range(200)]
    assert "halfway" in error


def test_the_asyncio_client_reads_items(triton, server):
    items = triton.run("read_items_with_asyncio", server.address, 2)
    assert items == [["", 0, False], ["", 1, False]]


def test_infer_says_to_use_a_stream(triton, server):
    triton.run("infer_without_stream", server.address)


def test_a_stalled_reader_pauses_its_own_stream_and_a_cancel_ends_it(triton, server):
    triton.run("stall", server.address)
    eventually(lambda: server.blocks.made > 0)

    def is_paused():
        made = server.blocks.made
        assert len(triton.run("read_items", server.address, [("count", 100, {})])) == 100
        return server.blocks.made == made

    eventually(is_paused)
    assert method_stats(server, "blocks")["streams"] == 1
    more = server.blocks.made + 100
    assert triton.run("resume_and_cancel", more) == list(range(more))
    assert server.blocks.closed.wait(PATIENCE)
    assert method_stats(server, "blocks")["streams"] == 0
