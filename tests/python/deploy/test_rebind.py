"""Replacing a handler while its server runs."""

import gc
import threading
import weakref

import graphs
import numpy as np
import onnx
import pytest
from frontend.test_grpc import assert_echoed, dial, submit
from support import (
    BRIEF,
    PATIENCE,
    assert_same,
    eventually,
    method_stats,
    results,
    wait_for_pending,
)

import tensorferry as ferry


class Adder:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, x):
        return x + self.amount


def is_freed(reference):
    gc.collect()
    return reference() is None


def test_no_call_fails_and_versions_never_go_back(local):
    server, client = local.serve(Adder(0), 8)
    futures = []
    for version in range(1, 51):
        futures += [client.f.submit(np.int64(0)) for _ in range(20)]
        server.rebind("f", Adder(version))
    versions = results(futures)
    assert versions == sorted(versions)
    assert all(version >= index // 20 for index, version in enumerate(versions))
    assert client.f(np.int64(0)) == 50
    assert method_stats(server, "f")["calls"] == method_stats(server, "f")["rows"] == 1001
    assert list(client.methods()) == ["echo", "f"]


def test_waiting_calls_stay_with_the_old_handler_whatever_the_new_signature(local):
    gate = local.gate()
    server, client = local.serve(gate)
    old = [client.f.submit(word) for word in "ab"]
    gate.wait_for_entry()
    wait_for_pending(server, "f", 1)
    server.rebind("f", Adder(1), signature=[ferry.Spec((), "int64")])
    new = client.f.submit(1)
    gate.open()
    assert results([*old, new]) == ["a", "b", 2]
    with pytest.raises(ferry.InvalidArgument):
        client.f("c")


def test_options_stay_unless_they_are_changed(local):
    server, client = local.serve(Adder(0), 4, allowed_batch_sizes=iter([4]))
    server.rebind("f", lambda rows: rows * 0 + len(rows))
    assert client.f(np.int64(0)) == 4
    server.rebind("f", lambda rows: rows * 0 + len(rows), batch_size=2, allowed_batch_sizes=[2])
    assert client.f(np.int64(0)) == 2
    server.bind("f", str.upper, replace=True)
    assert client.f("a") == "A"


def test_a_refused_replacement_leaves_the_old_handler(local):
    server, client = local.serve(Adder(1))
    with pytest.raises(ferry.NotFound, match="have bound 'echo', 'f'"):
        server.rebind("g", Adder(2))
    with pytest.raises(TypeError, match="callable"):
        server.rebind("f", 3)
    with pytest.raises(ferry.InvalidArgument, match="returns"):
        server.rebind("f", Adder(2), batch_size=2, pad=0)
    assert client.f(1) == 2
    server.stop()
    with pytest.raises(ferry.FailedPrecondition, match="stopped"):
        server.rebind("f", Adder(2))


@pytest.mark.parametrize("is_async", [False, True])
def test_the_old_handler_and_its_threads_go(local, is_async):
    async def later(x):
        return x

    handler = later if is_async else Adder(0)
    server = local.server()
    server.bind("replaced", handler, num_threads=3)
    client = local.start(server)
    assert client.replaced(1) == 1
    reference = weakref.ref(handler)
    del handler, later
    server.rebind("replaced", Adder(1), num_threads=1)
    eventually(lambda: is_freed(reference))
    eventually(lambda: [t.name for t in threading.enumerate()].count("tensorferry-replaced") == 1)


def test_a_handler_past_its_time_does_not_hold_up_its_successor(local):
    gate = local.gate()
    server, client = local.serve(gate, handler_timeout=BRIEF)
    with pytest.raises(ferry.DeadlineExceeded):
        client.f(1)
    server.rebind("f", Adder(1), handler_timeout=None)
    assert client.f(1, timeout=PATIENCE / 2) == 2


def test_the_successor_has_its_time_limited_too(local):
    server, client = local.serve(Adder(1))
    server.rebind("f", local.gate(), handler_timeout=BRIEF)
    with pytest.raises(ferry.DeadlineExceeded, match="handler_timeout"):
        client.f(1)


def test_no_grpc_request_fails_while_it_is_decoded(local):
    server, _ = local.serve()
    channel = dial(local, server)
    requests = []
    for data in [b"x", bytes(1 << 20)] * 20:
        requests.append((submit(channel, "f", data), data))
        server.rebind("f", lambda x: x)
    for request, data in requests:
        assert_echoed(request, data)
    last = Adder(0)
    server.rebind("f", last)
    assert_echoed(submit(channel, "f"))
    reference = weakref.ref(last)
    del last
    server.rebind("f", Adder(0))
    eventually(lambda: is_freed(reference))


def test_a_handler_replaces_itself(local):
    server, client = local.serve(lambda x: server.rebind("f", Adder(1)))
    assert [client.f(1), client.f(1)] == [None, 2]


def test_sequences_end_and_are_told(local):
    server, client = local.serve(lambda x, state: (state + x, state + x), 4, state=np.int64(0))
    with client.f.open() as sequence:
        assert [sequence(np.int64(1)) for _ in range(2)] == [1, 2]
        server.rebind("f", lambda x, state: (state - x, state - x))
        with pytest.raises(ferry.FailedPrecondition, match="the method was replaced"):
            sequence(np.int64(1))
        eventually(lambda: method_stats(server, "f")["sequences"] == 0)
    with client.f.open() as sequence:
        assert sequence(np.int64(1)) == -1


def test_an_open_stream_ends_with_its_own_handler(local):
    goes_on = threading.Event()

    def old():
        yield "first"
        assert goes_on.wait(PATIENCE)
        yield "last"

    server, client = local.serve(old)
    stream = client.f.stream()
    assert next(stream) == "first"
    server.rebind("f", lambda: "new")
    assert client.f() == "new"
    goes_on.set()
    assert list(stream) == ["last"]


def test_streams_in_steps_get_both_functions(local):
    server = local.server()
    server.bind_stream("f", iter, lambda states: [next(each, ferry.END) for each in states])
    client = local.start(server)
    with pytest.raises(ferry.InvalidArgument, match="step="):
        server.rebind("f", reversed)
    server.rebind("f", reversed, step=lambda states: [next(each, ferry.END) for each in states])
    assert list(client.f.stream([1, 2])) == [2, 1]


def test_a_model_gives_way_to_one_of_another_shape_and_to_a_function(local, tmp_path):
    def model(columns):
        onnx.save(graphs.linear(np.ones((2, columns), np.float32)), tmp_path / f"{columns}.onnx")
        return ferry.Computation.load(tmp_path / f"{columns}.onnx")

    row = np.ones(2, np.float32)
    first = model(1)
    server, client = local.serve(first, 4)
    reference = weakref.ref(first)
    del first
    with server.paused("f"):
        waiting = client.f.submit(row)
        wait_for_pending(server, "f", 1)
        server.rebind("f", model(3))
    assert_same(waiting.result(PATIENCE), np.full(1, 2, np.float32))
    assert_same(client.f(row), np.full(3, 2, np.float32))
    eventually(lambda: is_freed(reference))
    server.rebind("f", Adder(1))
    assert_same(client.f(row), row + 1)
