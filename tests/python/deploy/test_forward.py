"""A parent and its workers, and the statistics of workers and of replicas. The workers are servers
of this process; the C tests have the rules for placing calls."""

import os
import signal

import numpy as np
import pytest
from command import HOSTILE, PATIENT, Terminal, ask, assert_inert, run
from frontend.test_grpc import NOT_SERVING, SERVING, assert_echoed, check, dial, field, submit
from rpc.test_prometheus import scrape
from support import PATIENCE, Child, echo, eventually, method_stats, results, wait_for_pending

import tensorferry as ferry
from tensorferry import _native
from tensorferry._cli.readings import compare


def bind_rows(server):
    server.bind("f", echo, batch_size=64, collate="concat")


class Parent:
    def __init__(self, rig, setup=bind_rows, names=("a", "b"), **options):
        self.rig, self.setup, self.workers = rig, setup, {}
        self.server = ferry.Server(rig.new_address(), **options)
        rig.callback(self.server.stop, grace=0)
        self.forwarder = _native.Forwarder(self.server._listener, "")
        for name in names:
            self.add(name)
        self.client = rig.start(self.server)

    def add(self, name):
        worker = self.workers[name] = self.rig.server()
        _native.accept_forwarder(worker._listener)
        self.setup(worker)
        worker.start()
        self.forwarder.add(name, worker.address)
        self.wait_for(name, "serving")

    def wait_for(self, name, state):
        eventually(lambda: self.forwarder.workers()[name]["state"] == state)


def settled(client, runs):
    """A run is counted after its reply, and a stalled server is left out."""
    found = []

    def look():
        found[:] = [client.stats(buckets=True)]
        parts = found[0].get("workers") or found[0]["replicas"]
        return all(parts.values()) and found[0]["methods"]["f"]["handler_time"]["count"] == runs

    eventually(look)
    return found[0]


def test_python_methods_work_as_they_do_without_a_parent(local):
    def divide(x, *, by=1):
        return x / by

    def setup(server):
        server.bind("divide", divide)
        server.bind("count", lambda n: (yield from range(n)))
        server.bind("late", lambda n: (index for index in range(n)))
        server.bind(
            "sum",
            lambda x, state: (x + state, x + state),
            batch_size=8,
            collate="concat",
            state=np.zeros((), "int64"),
        )

    parent = Parent(local, setup)
    client = parent.client
    assert client.divide(6, by=4) == 1.5
    with pytest.raises(ferry.RemoteError, match="ZeroDivisionError") as caught:
        client.divide(1, by=0)
    assert caught.value.may_have_run
    for method in (client.count, client.late):
        assert method(3) == [0, 1, 2]
        assert list(method.stream(300)) == list(range(300))
    assert list(client.divide.stream(4)) == [4]
    with client.sum.open() as add:
        assert add(np.array([1, 2])).tolist() == [1, 2]
        add.reset(rows=[0])
        assert add(np.array([1, 2])).tolist() == [1, 4]
    assert client.methods() == local.client(parent.workers["b"].address).methods()


def test_grpc_clients_see_the_workers_methods_and_their_health(local):
    steps, pair = ferry.Spec((None, None), "float32"), ferry.Spec((2,), "float32")

    def setup(server):
        specs = {"collate": "concat", "signature": (steps,), "returns": steps}
        server.bind("rows", echo, 4, **specs)
        server.bind("columns", echo, 4, in_axes=1, out_axes=1, **specs)
        server.bind("stacked", echo, 8, signature=(pair,), returns=pair)
        server.bind("stream", lambda x: (yield x), signature=(pair,))
        zeros = np.zeros(2, "float32")
        server.bind("state", lambda x, state: (x, x), 4, signature=(pair,), state=zeros)

    parent = Parent(local, setup, ["a"])
    front, behind = dial(local, parent.server), dial(local, parent.workers["a"])
    for name in (b"rows", b"columns", b"stacked", b"stream", b"state"):
        for question in ("ModelConfig", "ModelMetadata"):
            path = f"/inference.GRPCInferenceService/{question}"
            answers = [each.unary_unary(path)(field(1, name), PATIENCE) for each in (front, behind)]
            assert answers[0] == answers[1]
    assert_echoed(submit(front, "echo"))
    assert check(front).result() == SERVING
    parent.workers["a"].stop(grace=0)
    parent.wait_for("a", "lost")
    assert [check(front, name).result() for name in (b"", b"rows")] == [NOT_SERVING] * 2


def test_callers_take_turns_in_a_worker(local):
    gate, order = local.gate(), []

    def note(value):
        order.append(value)
        return gate(value)

    parent = Parent(local, lambda server: server.bind("f", note), ["a"])
    greedy = [parent.client.f.submit("greedy") for _ in range(200)]
    wait_for_pending(parent.workers["a"], "f", 199)
    polite = local.client(parent.server.address).f.submit("polite")
    wait_for_pending(parent.workers["a"], "f", 200)
    gate.open()
    results([polite, *greedy])
    assert order.index("polite") <= 2


def test_stop_of_the_parent_releases_partial_batches_in_its_workers(local):
    parent = Parent(local, lambda server: server.bind("f", echo, 8, max_wait=1000), ["a"])
    futures = [parent.client.f.submit(index) for index in range(2)]
    wait_for_pending(parent.workers["a"], "f", 2)
    parent.server.stop(grace=PATIENCE)
    assert results(futures) == [0, 1]


def test_steps_do_not_wait_for_batch_mates_in_a_draining_worker(local):
    def setup(server):
        server.bind("f", lambda x, state: (x + state, x + state), 8, max_wait=1000, state=0)

    parent = Parent(local, setup, ["a"])
    with parent.client.f.open() as add:
        first = add.submit(1)
        wait_for_pending(parent.workers["a"], "f", 1)
        parent.forwarder.drain("a")
        assert (first.result(), add(2)) == (1, 3)
    parent.wait_for("a", "drained")


def test_list_of_methods_follows_a_rebind_in_a_worker(local):
    parent = Parent(local, names=["a"])
    worker = parent.workers["a"]
    worker.rebind("f", lambda other: -other)
    direct = local.client(worker.address).methods()
    assert "other" in repr(direct["f"])
    eventually(lambda: parent.client.methods() == direct)
    assert parent.client.f(other=np.ones(1)) == -1


def test_client_that_does_not_read_loses_no_reply(local):
    """Its replies are many times the parent's budget, so the worker has to hold its calls back."""
    gate = local.gate()

    def make_block(index):
        gate(index)
        parent.client.stats()  # So the parent has had its say on the reply before.
        return np.full(1 << 18, index, "uint8")

    parent = Parent(
        local, lambda server: server.bind("f", make_block), ["a"], max_buffered_bytes=4 << 20
    )
    source = f"""
import os, signal, tensorferry
client = tensorferry.Client({parent.server.address!r})
futures = [client.f.submit(index) for index in range(60)]
client.echo(0)
os.kill(os.getpid(), signal.SIGSTOP)
assert [future.result()[-1] for future in futures] == list(range(60))
"""
    with Child.python(source) as child:
        os.waitid(os.P_PID, child.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        gate.open()
        eventually(lambda: len(gate.seen) > 4)
        for _ in range(300):
            parent.client.stats()
        assert len(gate.seen) < 16
        child.process.send_signal(signal.SIGCONT)
        child.finish()


def test_totals_of_workers_are_those_of_one_server(local):
    parent = Parent(local)
    alone, direct = local.serve(batch_size=64, collate="concat")
    for rows in (1, 2, 2, 8, 60, 3):
        parent.client.f(np.zeros(rows))
        direct.f(np.zeros(rows))
    stats = settled(parent.client, 6)
    eventually(lambda: method_stats(alone, "f")["handler_time"]["count"] == 6)
    total, expected = stats["methods"]["f"], alone.stats(buckets=True)["methods"]["f"]
    assert list(total) == list(expected)
    for key in ("calls", "errors", "rows", "batches", "pending", "split_by"):
        assert total[key] == expected[key]
    assert total["batch_size"].pop("buckets") == expected["batch_size"].pop("buckets")
    assert total["batch_size"] == pytest.approx(expected["batch_size"])
    assert stats["connections"] == 1
    assert [each["methods"]["f"]["rows"] for each in stats["workers"].values()] == [63, 13]
    for source in (parent.client, parent.server):
        eventually(lambda source=source: all(source.stats()["workers"].values()))
        plain = source.stats()
        assert plain["methods"]["f"]["rows"] == 76
        assert "buckets" not in repr(plain)


def test_top_and_prometheus_show_the_totals_and_each_worker(local):
    parent = Parent(local, names=["a", HOSTILE])
    before = settled(parent.client, 0)
    parent.client.f(np.zeros(2))
    parent.client.f(np.zeros(5))
    reading = compare(before, settled(parent.client, 2), 1.0)
    assert reading["methods"]["f"]["rows_per_second"] == 7
    assert reading["workers"]["a"]["methods"]["f"]["rows_per_second"] == 2

    parent.workers["a"].stop()
    parent.wait_for("a", "lost")
    eventually(
        lambda: scrape(parent.server).get(("ferry_worker_rows_total", "f", "", HOSTILE)) == 5
    )
    samples = scrape(parent.client)
    assert (samples["ferry_rows_total", "f"], samples["ferry_worker_up", "", "a"]) == (7, 0)
    status, output, _ = ask("top", parent.server, "-n", "1", "-i", "10ms")
    assert status == 0
    assert "worker a does not answer" in output
    assert_inert(output)


@pytest.mark.parametrize(("lines", "text"), [(24, r"\n  worker b +0"), (8, "a taller terminal")])
def test_screen_shows_each_worker_if_there_is_room(local, lines, text):
    address = Parent(local).server.address
    with Terminal("top", address, "-i", "50ms", *PATIENT, columns=140, lines=lines) as terminal:
        terminal.expect(text)
        terminal.press(b"q")
        assert terminal.finish() == 0


def test_replicas_add_up_and_the_totals_never_fall(local):
    parent = Parent(local)
    plain = local.server()
    bind_rows(plain)
    local.start(plain).f(np.zeros(3))
    parent.client.f(np.zeros(4))
    addresses = [parent.server.address, plain.address]
    client = local.client(addresses)
    before = settled(client, 2)
    assert (before["methods"]["f"]["rows"], list(before["replicas"])) == (7, addresses)
    assert compare(before, before, 1.0)["clients"] == 2
    eventually(lambda: scrape(client).get(("ferry_worker_rows_total", "f", addresses[0], "a")) == 4)
    eventually(lambda: scrape(client).get(("ferry_replica_rows_total", "f", addresses[1])) == 3)

    def shows_each():
        lines = run(
            "top", ",".join(addresses), *PATIENT, "-n", "1", "-i", "10ms"
        ).output.splitlines()
        labels = [
            "f ",
            f"  {addresses[0]} ",
            "    worker a ",
            "    worker b ",
            f"  {addresses[1]} ",
        ]
        return len(lines) == 14 and all(map(str.startswith, lines[8:], labels))

    eventually(shows_each)
    plain.stop()
    stats = client.stats()
    assert (stats["methods"]["f"]["rows"], stats["replicas"][addresses[1]]) == (7, None)
    successor = local.server(addresses[1])
    bind_rows(successor)
    local.start(successor).f(np.zeros(5))
    assert settled(client, 3)["methods"]["f"]["rows"] == 12


def test_statistics_of_absent_replicas_fail_as_a_call_does(local):
    client = local.client([local.vacant_address(), local.vacant_address()])
    with pytest.raises(ferry.DeadlineExceeded, match="was reached"):
        client.stats(timeout=0.01)
    client.close()
    with pytest.raises(ferry.FailedPrecondition):
        client.stats()
