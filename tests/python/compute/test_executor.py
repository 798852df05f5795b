"""The executor: its caches, limits, deadlines, engine and trace."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from remote import FAIL, HOLD, INT, HeldEngine, add_one
from support import BRIEF, PATIENCE, eventually

import tensorferry as ferry

MIB = 1 << 20


def test_graph_is_compiled_once_by_its_content(site):
    engine = site.engine()
    open_session = site.opener(ferry.Executor(engine))
    for session in (open_session(), open_session()):
        twin = ferry.computation(INT)(lambda x: x + 1)
        for number in range(3):
            assert session.call(session.put(twin), number).get() == number + 1
    assert engine.compiles == 1
    assert session.stats()["executor"]["runs"] == 6


def test_op_is_compiled_once_for_all_numbers_and_lengths(session):
    for length in range(1, 5):
        assert (session.put(np.zeros(length)) + length).sum().get() == length**2
    assert session.stats()["executor"]["compiles"] == 2


def test_cache_of_graphs_is_bounded():
    class Counting(ferry.engines.Engine):
        live = 0

        def compile(self, graph):
            self.live += 1

        def run(self, program, inputs, cancel):
            return inputs

        def release(self, program):
            self.live -= 1

    engine = Counting()
    with ferry.Session(ferry.Executor(engine)) as session:
        for number in range(1100):
            ferry.computation(INT)(lambda x, number=number: x + number)(0).get()
        assert session.stats()["executor"]["compiles"] == 1100
        eventually(lambda: engine.live == 1024)


@pytest.mark.parametrize(("cache_bytes", "runs"), [(0, 4), (MIB, 2)])
def test_equal_pure_calls_are_computed_once_with_cache_bytes(site, cache_bytes, runs):
    session = site.session(cache_bytes=cache_bytes)
    for number in (1, 2, 1, 2):
        assert session.call(add_one, session.put(np.int32(number))).get() == number + 1
    stats = session.stats()["executor"]
    assert (stats["runs"], stats["cache_hits"]) == (runs, 4 - runs)


def test_call_that_touches_a_variable_is_not_cached(site):
    variable = ferry.Variable(0, session=site.session(cache_bytes=MIB))

    @ferry.computation
    def count():
        variable.assign_add(1)
        return variable + 0

    assert [int(count()) for _ in range(3)] == [1, 2, 3]


def test_values_past_max_bytes_fail_alone_until_there_is_room(site):
    session = site.session(max_bytes=3 * MIB)
    block = np.ones(2 * MIB, np.uint8)
    first = session.put(block)
    with pytest.raises(ferry.ResourceExhausted, match="max_bytes"):
        session.put(block).get()
    assert first.get().all()
    first.dispose()
    assert session.put(block).get().all()


def test_computation_that_did_not_fit_is_sent_again(site):
    session = site.session(max_bytes=8 * MIB)
    weights = np.ones(MIB // 2, np.float32)
    large = ferry.computation(ferry.Spec((), "float32"))(lambda x: (x * weights).max())
    ballast = session.put(np.ones(7 * MIB, np.uint8))
    with pytest.raises(ferry.ResourceExhausted):
        session.call(large, 2).get()
    ballast.dispose()
    assert session.call(large, 2).get() == 2


@pytest.mark.parametrize("ending", ["deadline", "cancel", "drop", "clear", "close"])
def test_graph_is_told_to_stop_when_its_result_is_no_longer_wanted(site, ending):
    engine = site.engine()
    session = site.session(engine)
    assert session.call(add_one, 1).get() == 2  # So that the deadline is not spent on compiling.
    slow = session.call(add_one, HOLD, timeout=0.3 if ending == "deadline" else None)
    engine.wait_for_entry()
    if ending == "drop":
        del slow
    elif ending in ("clear", "close"):
        getattr(session, ending)()
    else:
        if ending == "cancel":
            slow.cancel()
        with pytest.raises(ferry.Cancelled if ending == "cancel" else ferry.DeadlineExceeded):
            (slow + 1).get()
    assert engine.cancelled.wait(PATIENCE)


def test_deadline_and_close_return_on_time_though_the_engine_is_stuck(site):
    engine = site.engine()
    engine.heeds_cancel = False
    session = site.session(engine)
    with pytest.raises(ferry.DeadlineExceeded):
        session.call(add_one, HOLD, timeout=BRIEF).get()
    stuck = session.call(add_one, HOLD)
    engine.wait_for_entry()
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(stuck.get)
        session.close()
        assert isinstance(waiter.exception(PATIENCE), ferry.FailedPrecondition)


def test_executor_closes_its_engine_once_after_releasing_its_graphs(site):
    engine = site.engine()
    executor = ferry.Executor(engine)
    session = site.opener(executor)()
    ref = session.call(add_one, 1)
    assert ref.get() == 2
    executor.close()
    assert (engine.releases, engine.closes) == (1, 1)
    executor.close()
    assert engine.closes == 1
    with pytest.raises(ferry.Unavailable):
        ref.get()


def test_engine_is_closed_only_once_its_last_graph_has_stopped(site):
    engine = site.engine()
    engine.heeds_cancel = False
    executor = ferry.Executor(engine)
    stuck = site.opener(executor)().call(add_one, HOLD)
    engine.wait_for_entry()
    executor.close(BRIEF)
    with pytest.raises(ferry.Unavailable):
        stuck.get()
    assert engine.closes == 0
    engine.open()
    eventually(lambda: engine.closes == 1)


def test_dropped_executor_closes_its_engine_and_ends_its_thread():
    engine = HeldEngine()
    threads = set(threading.enumerate())
    assert ferry.Session(ferry.Executor(engine, trace=id)).call(add_one, 1).get() == 2
    eventually(lambda: engine.closes == 1)
    eventually(lambda: all("trace" not in new.name for new in set(threading.enumerate()) - threads))


def test_trace_is_told_of_each_operation(site):
    events = []
    executor = ferry.Executor(site.engine(), trace=events.append)
    session = site.opener(executor)()
    function, x = session.put(add_one), session.put(np.int32(1))
    y = session.call(function, x)
    pair = session.put([y * 2])
    assert pair[0].get() == 4
    with pytest.raises(ferry.Error):
        session.call(function, FAIL).get()
    executor.stats()
    shown = ("put", "call", "apply", "select", "get")
    told = [(each.operation, each.detail, each.code) for each in events if each.operation in shown]
    put, call, select, get = (
        (name, "", ferry.Code.OK) for name in ("put", "call", "select", "get")
    )
    assert told[:7] == [put, put, call, ("apply", "multiply", ferry.Code.OK), put, select, get]
    assert [(name, code != ferry.Code.OK) for name, _, code in told[7:]] == [
        ("call", True),
        ("get", True),
    ]
    made_y = next(each for each in events if each.operation == "call")
    assert repr(y) == f"<tensorferry.Ref {made_y.ref}>"
    assert made_y.duration > 0


def test_trace_is_told_without_being_asked(site):
    told = threading.Event()
    ref = site.session(trace=lambda event: event.operation == "put" and told.set()).put(1)
    assert told.wait(PATIENCE)
    assert ref.get() == 1


def test_trace_may_use_the_session_and_what_it_raises_is_logged(caplog):
    seen = []

    def trace(event):
        if event.operation == "apply":
            seen.append(ref.get())
            raise ValueError("from trace")

    session = ferry.Session(ferry.Executor(trace=trace))
    ref = session.put(np.int32(5))
    with caplog.at_level(logging.ERROR, "tensorferry"):
        assert (ref + 1).get() == 6
    assert seen == [5]
    assert "from trace" in caplog.text


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"engine": "cuda"}, TypeError),
        ({"trace": True}, TypeError),
        ({"max_bytes": 0}, ferry.InvalidArgument),
        ({"cache_bytes": -1}, ferry.InvalidArgument),
        ({"cache_bytes": "lots"}, ferry.InvalidArgument),
    ],
)
def test_bad_option_is_named(options, kind):
    with pytest.raises(kind, match=next(iter(options))):
        ferry.Executor(**options)
