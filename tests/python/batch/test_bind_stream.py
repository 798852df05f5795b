"""`bind_stream`: streams whose steps are batched."""

import collections
import copy
import dataclasses
import weakref

import numpy as np
import psutil
import pytest
from support import PATIENCE, eventually, isolated, method_stats, wait_for_pending

import tensorferry as ferry


@dataclasses.dataclass(eq=False)
class Job:
    name: object
    script: list


class Script:
    """Each caller names its entries. "end", "fail" and "unsendable" stand for those."""

    def __init__(self):
        self.batches = []
        self.alive = weakref.WeakSet()

    def start(self, name, script):
        """Plays a script."""
        self.alive.add(job := Job(name, script))
        return job

    def step(self, jobs):
        self.batches.append([job.name for job in jobs])
        special = {"end": ferry.END, "fail": ferry.NotFound("no more"), "unsendable": object()}
        entries = [job.script.pop(0) if job.script else 0 for job in jobs]
        return [special.get(entry, entry) for entry in entries]


def serve(rig, start, step, batch_size=16, **options):
    server = rig.server()
    server.bind_stream("f", start, step, batch_size, **options)
    return server, rig.start(server)


def open_together(server, client, *calls):
    with server.paused("f"):
        streams = [client.f.stream(*args) for args in calls]
        wait_for_pending(server, "f", len(calls))
    return streams


def read(stream):
    """The items, and the error behind them."""
    items = []
    try:
        items.extend(stream)
    except ferry.Error as error:
        return items, error
    return items, None


def test_streams_share_steps_and_leave_as_they_end(rig):
    script = Script()
    server, client = serve(rig, script.start, script.step)
    streams = open_together(server, client, ("a", [1, "end"]), ("b", [2, 3, None, "end"]))
    assert [list(each) for each in streams] == [[1], [2, 3, None]]
    assert script.batches == [["a", "b"], ["a", "b"], ["b"], ["b"]]
    assert client.f("c", script=[4, 5, "end"]) == [4, 5]
    assert client.methods()["f"]["doc"] == "Plays a script."
    eventually(lambda: not script.alive)


def test_callers_join_and_leave_between_steps(rig):
    script, gate = Script(), rig.gate()
    server, client = serve(
        rig,
        script.start,
        lambda jobs: script.step(gate(0) or jobs if len(script.batches) == 1 else jobs),
    )
    leaving, staying = open_together(server, client, ("a", []), ("b", [1, 2, 3, "end"]))
    gate.wait_for_entry()
    leaving.close()
    joining = client.f.stream("c", [7, "end"])
    wait_for_pending(server, "f", 1)
    gate.open()
    assert [list(staying), list(joining)] == [[1, 2, 3], [7]]
    assert script.batches == [["a", "b"], ["a", "b"], ["b", "c"], ["b", "c"]]
    eventually(lambda: not script.alive)


def test_stalled_reader_leaves_the_batch_and_comes_back(rig):
    script = Script()
    server, client = serve(rig, script.start, script.step)
    items = list(range(200))
    slow, fast = open_together(server, client, ("slow", [*items, "end"]), ("fast", [*items, "end"]))
    assert list(fast) == items
    assert sum("slow" in batch for batch in script.batches) == 16
    assert list(slow) == items


def test_more_streams_than_a_batch_take_fair_turns(local):
    script = Script()
    server, client = serve(local, script.start, script.step, 3)
    streams = open_together(server, client, *((name, [*range(10), "end"]) for name in range(7)))
    assert [list(each) for each in streams] == [list(range(10))] * 7
    assert max(map(len, script.batches)) == 3
    turns = [name for batch in script.batches for name in batch]
    begin = turns.index(6)
    for offset in range(begin, begin + 40):
        assert collections.Counter(turns[offset : offset + 7]) == dict.fromkeys(range(7), 1)


@pytest.mark.parametrize(
    ("entry", "kind", "cause"),
    [("fail", ferry.NotFound, "no more"), ("unsendable", ferry.RemoteError, "object")],
)
def test_bad_entry_fails_its_stream_alone_after_its_items(rig, entry, kind, cause):
    script = Script()
    server, client = serve(rig, script.start, script.step)
    bad, good = open_together(server, client, ("a", [1, entry]), ("b", [1, 2, 3, "end"]))
    items, error = read(bad)
    assert items == [1]
    assert isinstance(error, kind)
    assert cause in str(error)
    assert list(good) == [1, 2, 3]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda entries: entries[:1], "a list of 1 for a batch of 2"),
        (lambda entries: [*entries, 0], "a list of 3 for a batch of 2"),
        (lambda entries: None, "not NoneType"),
        (lambda entries: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_bad_step_fails_its_streams_and_sends_none_of_its_entries(local, spoil, cause):
    script = Script()

    def step(jobs):
        entries = script.step(jobs)
        return spoil(entries) if len(script.batches) == 2 else tuple(entries)

    server, client = serve(local, script.start, step)
    for stream in open_together(server, client, ("a", [1, 2]), ("b", [1, 2])):
        items, error = read(stream)
        assert items == [1]
        assert cause in str(error)
    assert client.f("c", [3, "end"]) == [3]
    eventually(lambda: not script.alive)


def test_start_that_raises_fails_its_caller_alone(local):
    script = Script()
    server, client = serve(local, script.start, script.step)
    bad, good = open_together(server, client, ("a",), ("b", [1, "end"]))
    assert "TypeError" in str(read(bad)[1])
    assert list(good) == [1]


def test_context_has_a_call_for_each_object_of_a_step(local):
    def step(callers):
        calls = ferry.context().calls
        assert [call.caller for call in calls] == callers
        calls[0].fail("the first goes")
        return [len(calls)] * len(calls)

    server, client = serve(local, lambda: ferry.context().calls[0].caller, step)
    with server.paused("f"):
        first = client.f.stream()
        wait_for_pending(server, "f", 1)
        second = local.connect(server.address).f.stream()
        wait_for_pending(server, "f", 2)
    outcomes = [read(each) for each in (first, second)]
    assert [(items, error.message) for items, error in outcomes] == [
        ([], "the first goes"),
        ([2], "the first goes"),
    ]


def test_signature_and_returns_are_checked(local):
    spec = ferry.Spec((2,), "float32")
    _, client = serve(
        local,
        lambda x: iter([x, x[:1]]),
        lambda streams: [next(each) for each in streams],
        signature=[spec],
        returns=spec,
    )
    assert isinstance(read(client.f.stream(np.zeros(3)))[1], ferry.InvalidArgument)
    items, error = read(client.f.stream(x=np.ones(2, np.float32)))
    assert [item.tolist() for item in items] == [[1, 1]]
    assert "item" in str(error)


def test_bad_arguments_are_refused(local):
    async def later(jobs): ...

    server = local.server()
    with pytest.raises(TypeError, match="callable"):
        server.bind_stream("f", list, None)
    with pytest.raises(ferry.InvalidArgument, match="step cannot be an async def"):
        server.bind_stream("f", list, later)
    with pytest.raises(ValueError, match="batch_size"):
        server.bind_stream("f", list, list, 0)
    assert copy.deepcopy(ferry.END) is ferry.END


@isolated
def abandon_streams(rig):
    script = Script()
    server, client = serve(rig, script.start, lambda jobs: [0] * len(jobs))

    def abandon(count):
        for _ in range(count // 100):
            streams = [client.f.stream(0, [], timeout=1e-3 if n < 9 else None) for n in range(100)]
            next(streams[50])
        del streams
        client.echo(0)
        eventually(lambda: not script.alive and method_stats(server, "f")["streams"] == 0)
        return psutil.Process().memory_info().rss

    warm = abandon(10_000)
    assert abandon(100_000) - warm < 4 << 20


def test_100_000_abandoned_streams_leave_nothing(local):
    abandon_streams(local)


def test_stop_drops_the_objects_and_cuts_their_streams(rig):
    script = Script()
    server, client = serve(rig, script.start, script.step)
    stream = client.f.stream("a", [], timeout=PATIENCE)
    assert next(stream) == 0
    server.stop(grace=0)
    assert isinstance(read(stream)[1], ferry.Unavailable)
    eventually(lambda: not script.alive)
