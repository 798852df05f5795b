"""Handlers that answer with a stream: generators, and async ones where the two behave alike."""

import asyncio
import contextlib
import contextvars
import functools
import os
import threading
import time
import weakref

import numpy as np
import pytest
from support import BRIEF, PATIENCE, Child, Rig, eventually, isolated, method_stats

import tensorferry as ferry

CALLBACKS = "tensorferry-callbacks"  # The one thread that a process keeps.


def as_async(function):
    async def produce(*args, **kwargs):
        generator = function(*args, **kwargs)
        try:
            for item in generator:
                yield item
        finally:
            await asyncio.sleep(0)
            generator.close()

    return produce


@pytest.fixture(params=["sync", "async"])
def kind(request):
    """Makes a generator function one of either kind."""
    return as_async if request.param == "async" else lambda function: function


class Counter:
    """Counts for ever, and says how far each caller got and whose generator was closed."""

    def __init__(self):
        self.made = {}
        self.closed = []

    def count(self, name):
        self.made[name] = 0
        try:
            while True:
                self.made[name] += 1
                yield self.made[name]
        finally:
            self.closed.append(name)

    def wait_until_stalled(self, name):
        eventually(lambda: self.made.get(name, 0) >= 16)


def count(n):
    yield from range(n)


def test_items_come_in_order_and_a_plain_call_gets_their_list(rig, kind):
    _, client = rig.serve(kind(count))
    assert list(client.f.stream(1000)) == list(range(1000))
    assert list(client.f.stream(n=0)) == []
    assert client.f(3) == [0, 1, 2]
    assert client.methods()["f"]["streams"]


def test_item_may_be_changed_once_it_was_yielded(rig, kind):
    def reuse(size):
        buffer = np.zeros(size)
        for index in range(20):
            buffer[:] = index
            yield buffer

    _, client = rig.serve(kind(reuse))
    for size in (4, 100_000):
        for items in (list(client.f.stream(size)), client.f(size)):
            assert [set(item.tolist()) for item in items] == [{index} for index in range(20)]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda function: lambda n: function(n),
        functools.partial,
        lambda function: functools.wraps(function)(lambda n: function(n)),
    ],
    ids=["lambda", "partial", "decorator"],
)
def test_handler_that_returns_a_generator_streams(local, kind, wrap):
    _, client = local.serve(wrap(kind(count)))
    assert list(client.f.stream(40)) == list(range(40))
    assert client.f(2) == [0, 1]


def test_handler_may_stream_for_one_call_and_not_for_another(local):
    _, client = local.serve(lambda streams: (n for n in range(2)) if streams else "whole")
    assert [client.f(True), client.f(False)] == [[0, 1], "whole"]
    assert [list(client.f.stream(each)) for each in (True, False)] == [[0, 1], ["whole"]]


def test_error_comes_after_the_items_before_it(rig, kind):
    def halfway():
        yield from range(30)
        raise KeyError("halfway")

    _, client = rig.serve(kind(halfway))
    items = []
    with pytest.raises(ferry.RemoteError, match=r"KeyError.*halfway") as caught:
        items.extend(client.f.stream())
    assert items == list(range(30))
    assert "in halfway" in caught.value.traceback


def test_item_that_cannot_be_sent_fails_and_closes_its_stream(local, kind):
    closed = threading.Event()

    def produce(bad):
        try:
            yield np.float32(1)
            yield {"a": object()} if bad == "type" else np.zeros(3)
            yield np.float32(2)
        finally:
            closed.set()

    _, client = local.serve(kind(produce), returns=ferry.Spec((), "float32"))
    for bad, cause in (("type", r"item\[.a.\]"), ("shape", "item")):
        stream = client.f.stream(bad)
        assert next(stream) == 1
        with pytest.raises(ferry.Error, match=cause):
            next(stream)
        assert closed.wait(PATIENCE)
        closed.clear()


@pytest.mark.parametrize("way", ["close", "deadline", "disconnect", "stop"])
def test_stalled_generator_is_closed_when_its_stream_is_cut(rig, kind, way):
    counter = Counter()
    server, client = rig.serve(kind(counter.count))
    stream = client.f.stream("a", timeout=1 if way == "deadline" else PATIENCE)
    counter.wait_until_stalled("a")
    if way == "stop":
        server.stop(grace=0)
        with pytest.raises(ferry.Unavailable):
            list(stream)
    elif way != "deadline":
        (stream if way == "close" else client).close()
    eventually(lambda: counter.closed == ["a"])
    assert counter.made == {"a": 16}


def test_generator_takes_no_step_after_the_one_in_which_its_reader_left(rig):
    gate, steps, closed = rig.gate(), [], threading.Event()

    def produce():
        try:
            while True:
                steps.append(len(steps))
                yield gate(0) if len(steps) == 3 else 0
        finally:
            closed.set()

    server, client = rig.serve(produce)
    with client.f.stream():
        gate.wait_for_entry()
    eventually(lambda: method_stats(server, "f")["streams"] == 0)
    gate.open()
    assert closed.wait(PATIENCE)
    assert steps == [0, 1, 2]


def test_stalled_readers_hold_no_thread_and_pause_nobody_else(rig, kind):
    counter = Counter()
    _, client = rig.serve(kind(counter.count), max_concurrency=1)
    stalled = [client.f.stream(name) for name in range(50)]
    for name in range(50):
        counter.wait_until_stalled(name)
    with client.f.stream("eager") as eager:
        assert [next(eager) for _ in range(2000)] == list(range(1, 2001))
    assert {counter.made[name] for name in range(50)} == {16}
    assert [next(stalled[7]) for _ in range(100)] == list(range(1, 101))


def test_slow_generators_run_side_by_side_on_several_threads(local):
    barrier = threading.Barrier(3)

    def meet():
        for index in range(5):
            barrier.wait(PATIENCE)
            yield index

    _, client = local.serve(meet, num_threads=3)
    assert [list(each) for each in [client.f.stream() for _ in range(3)]] == [[0, 1, 2, 3, 4]] * 3


@pytest.mark.parametrize("is_declared", [True, False])
def test_open_streams_past_max_pending_are_refused(local, is_declared):
    counter = Counter()
    handler = counter.count if is_declared else lambda name: counter.count(name)
    _, client = local.serve(handler, max_pending=2)
    streams = [client.f.stream(name) for name in "ab"]
    assert [next(each) for each in streams] == [1, 1]
    with pytest.raises(ferry.ResourceExhausted, match="2 open streams"):
        next(client.f.stream("c"))


@pytest.mark.parametrize("is_declared", [True, False])
def test_arguments_of_stalled_streams_are_bounded_by_the_budget(rig, is_declared):
    def hold(data):
        while True:
            yield data.size

    server = rig.server(max_buffered_bytes="4MiB")
    server.bind("f", hold if is_declared else lambda data: hold(data))
    client = rig.start(server)
    data = np.zeros(1 << 20, np.uint8)
    for _ in range(2):
        with contextlib.ExitStack() as streams:
            assert next(streams.enter_context(client.f.stream(data=data))) == data.size
            for _ in range(3):
                assert next(streams.enter_context(client.f.stream(data))) == data.size
            with pytest.raises(ferry.ResourceExhausted, match=r"4 open streams.*max_buffered"):
                next(client.f.stream(data))
            assert client.echo(data).size == data.size


def test_session_gets_the_list_of_a_generator_on_its_own_server(local, kind):
    def produce(n):
        yield from (np.full(2, index) for index in range(abs(n)))
        if n < 0:
            raise ValueError("halfway")

    server = local.server()
    server.bind("f", kind(produce))
    server.mount("executor", ferry.Executor())
    server.start()
    with ferry.Session(server.address) as session:
        assert np.array_equal(session.call("f", 40).get(), [[index] * 2 for index in range(40)])
        with pytest.raises(ferry.RemoteError, match="halfway"):
            session.call("f", -3).get()
    assert method_stats(server, "f")["streams"] == 0


def test_pause_holds_streams_between_two_items(local, kind):
    weights = {"version": 0}

    def produce():
        while True:
            before = weights["version"]
            time.sleep(0.001)
            yield before, weights["version"]

    server, client = local.serve(kind(produce))
    with client.f.stream() as stream:
        for version in range(1, 4):
            with server.paused("f", PATIENCE):
                steps = method_stats(server, "f")["batches"]
                weights["version"] = version
                time.sleep(BRIEF)
                assert method_stats(server, "f")["batches"] == steps
            for before, after in stream:
                assert before == after
                if after == version:
                    break


def test_generator_cannot_pause_itself(local, kind):
    def produce():
        with server.paused("f", PATIENCE):
            yield

    server, client = local.serve(kind(produce))
    with pytest.raises(ferry.FailedPrecondition, match="itself"):
        client.f()


def test_stop_lets_a_stream_finish_within_its_grace(rig, kind):
    server, client = rig.serve(kind(count))
    stream = client.f.stream(3000)
    assert next(stream) == 0
    stopper = threading.Thread(target=server.stop, args=(PATIENCE,))
    stopper.start()
    assert list(stream) == list(range(1, 3000))
    stopper.join()


def test_stop_leaves_no_thread_and_has_closed_every_generator(kind):
    before = set(threading.enumerate())
    counter = Counter()
    with Rig("shm") as rig:
        server, client = rig.serve(kind(counter.count), num_threads=2)
        streams = [client.f.stream(name) for name in range(5)]
        assert [next(each) for each in streams] == [1] * 5
        with server.paused("f"):
            server.stop(grace=0)
        eventually(lambda: sorted(counter.closed) == list(range(5)))
    eventually(lambda: {t.name for t in set(threading.enumerate()) - before} <= {CALLBACKS})


def test_error_in_finally_is_logged_and_the_method_goes_on(local, kind, caplog):
    def produce():
        try:
            while True:
                yield 1
        finally:
            raise KeyError("cleanup")

    _, client = local.serve(kind(produce))
    for times in (1, 2):
        with client.f.stream() as stream:
            assert next(stream) == 1
        eventually(lambda times=times: caplog.text.count("raised while it was closed") == times)


def test_context_follows_the_call_for_the_whole_stream(local, kind):
    seen = {}

    def produce():
        seen["context"] = context = ferry.context()
        try:
            while True:
                (call,) = context.calls
                yield ferry.context() is context, call.caller, call.cancelled
        finally:
            seen.setdefault("at the end", ferry.context().cancelled)

    server, client = local.serve(kind(produce))
    streams = [each.f.stream() for each in (client, local.connect(server.address))]
    first, second = ({next(stream) for _ in range(40)} for stream in streams)
    assert [(same, gone) for same, _, gone in (*first, *second)] == [(True, False)] * 2
    assert first != second
    seen["context"].calls[0].fail("from outside")
    eventually(lambda: seen.get("at the end") is True)


def test_context_variables_are_each_streams_own(local, kind):
    variable = contextvars.ContextVar("variable")

    def produce(value):
        variable.set(value)
        while True:
            yield variable.get()

    _, client = local.serve(kind(produce))
    streams = [client.f.stream(value) for value in range(3)]
    assert [{next(stream) for _ in range(40)} for stream in streams] == [{0}, {1}, {2}]


def test_options_that_a_generator_cannot_have_are_refused(local, kind):
    server = local.server()
    with pytest.raises(ferry.InvalidArgument, match="bind_stream"):
        server.bind("f", kind(count), batch_size=4)
    with pytest.raises(ferry.InvalidArgument, match="state="):
        server.bind("f", kind(count), state=np.zeros(1))
    server.bind("f", lambda n: kind(count)(n), batch_size=4)
    with pytest.raises(ferry.InvalidArgument, match="bind_stream"):
        local.start(server).f(np.zeros(1))


@isolated
def check_torch_modes(rig):
    import torch

    def modes():
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    class Model(torch.nn.Module):
        def forward(self, x):
            for _ in range(2):
                yield type(x).__name__, *modes()

    class AsyncModel(torch.nn.Module):
        async def forward(self, x):
            await asyncio.sleep(0)
            return type(x).__name__, *modes()

    def produce(name):
        with {"no_grad": torch.no_grad(), "cast": torch.autocast("cpu")}.get(
            name, contextlib.nullcontext()
        ):
            while True:
                yield modes()

    server = rig.server()
    server.bind("module", Model())
    server.bind("async_module", AsyncModel())
    server.bind("sync", produce)
    server.bind("later", as_async(produce))
    client = rig.start(server)
    assert client.module(np.zeros(1)) == [("Tensor", False, False)] * 2
    assert client.async_module(np.zeros(1)) == ("Tensor", False, False)
    for method in (client.sync, client.later):
        streams = [method.stream(name) for name in ("no_grad", "cast", "plain")]
        seen = [{next(stream) for _ in range(40)} for stream in streams]
        assert seen == [{(False, False)}, {(True, True)}, {(True, False)}]


def test_module_runs_without_autograd_and_torch_modes_stay_in_their_stream(local):
    check_torch_modes(local)


@isolated
def check_inference_mode(rig):
    import torch

    def modes():
        return torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def produce(count):
        yield modes()
        with torch.inference_mode():
            cache = torch.zeros(())
            for _ in range(count):
                yield *modes(), int(cache.add_(1))  # Which fails outside the mode.
        yield modes()

    server = rig.server()
    server.bind("sync", produce, num_threads=2)
    server.bind("later", as_async(produce))
    client = rig.start(server)
    counts = (40, 200, 0, 100)
    for method in (client.sync, client.later):
        with method.stream(1000) as abandoned:
            streams = [method.stream(count) for count in counts]
            assert next(abandoned) == (False, True)
            for stream, count in zip(streams, counts, strict=True):
                inside = [(True, False, index + 1) for index in range(count)]
                assert list(stream) == [(False, True), *inside, (False, True)]
        assert method(0) == [(False, True)] * 2


def test_inference_mode_around_a_yield_stays_in_its_stream(local):
    check_inference_mode(local)


def test_abandoned_streams_leave_no_object(local, kind):
    class Held:
        pass

    alive = weakref.WeakSet()

    def produce():
        alive.add(held := Held())
        while held:
            yield 1

    server, client = local.serve(kind(produce))
    for index in range(1000):
        with client.f.stream() as stream:
            if index % 2:
                next(stream)
    client.echo(0)
    eventually(lambda: not alive and method_stats(server, "f")["streams"] == 0)


def exit_in_mid_stream(is_async):
    def produce():
        try:
            while True:
                yield 1
        finally:
            print("closed in", "the parent" if os.getpid() == parent else "a child")

    global server, stream
    parent = os.getpid()
    server = ferry.Server("127.0.0.1:0")
    server.bind("f", as_async(produce) if is_async else produce)
    server.start()
    stream = ferry.Client(server.address).f.stream(timeout=2)
    next(stream)
    if os.fork() == 0:
        return
    assert os.wait()[1] == 0
    assert sum(next(stream) for _ in range(100)) == 100


@pytest.mark.parametrize("is_async", [False, True])
def test_exit_closes_a_generator_and_a_forked_childs_exit_does_not(is_async):
    with Child.of(exit_in_mid_stream, is_async) as child:
        assert child.finish() == "closed in the parent\n"
        assert "Traceback" not in child.errors
