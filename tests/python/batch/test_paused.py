import _thread
import math
import threading
import time

import numpy as np
import pytest
from support import BRIEF, PATIENCE, isolated, method_stats, results, wait_for_pending

import tensorferry as ferry


def test_calls_wait_while_other_methods_go_on(rig):
    weights = {"scale": 1}
    server, client = rig.serve(lambda x: x * weights["scale"], 8)
    with server.paused("f"):
        futures = [client.f.submit(number) for number in range(3)]
        wait_for_pending(server, "f", 3)
        assert client.echo(1) == 1
        with pytest.raises(ferry.DeadlineExceeded):
            client.f(9, timeout=BRIEF)
        weights["scale"] = 10
    assert results(futures) == [0, 10, 20]


def test_pause_waits_for_the_running_batch_and_a_timeout_undoes_it(local):
    gate = local.gate()
    server, client = local.serve(gate, num_threads=2)
    first = client.f.submit(1)
    gate.wait_for_entry()
    with pytest.raises(ferry.DeadlineExceeded, match="running batches"), server.paused("f", BRIEF):
        pass
    second = client.f.submit(2)
    gate.wait_for_entry()
    threading.Timer(BRIEF, gate.open).start()
    with server.paused("f", PATIENCE):
        assert method_stats(server, "f")["handler_time"]["count"] == 2
    assert results([first, second]) == [1, 2]


def test_no_batch_sees_half_swapped_weights(local):
    weights = np.zeros(1 << 16)
    server, client = local.serve(lambda: weights, num_threads=3)
    futures = []
    for version in range(1, 30):
        futures += [client.f.submit() for _ in range(6)]
        with server.paused("f"):
            weights[::2] = version
            client.echo(0)
            weights[1::2] = version
    assert all(np.ptp(result) == 0 for result in results(futures))


@pytest.mark.parametrize("max_wait", [0, math.inf])
def test_rows_of_a_split_call_all_see_one_version(local, max_wait):
    gate = local.gate()
    weights = {"version": 1}

    def handler(rows):
        return gate(rows) * weights["version"], weights["version"]

    def swap():
        with server.paused("f", PATIENCE):
            weights["version"] = 2

    server, client = local.serve(handler, 2, collate="concat", max_wait=max_wait)
    split = client.f.submit(np.ones(5))
    gate.wait_for_entry()
    threading.Timer(BRIEF, gate.open).start()
    swap()
    rows, version = split.result(PATIENCE)
    assert (rows.tolist(), version) == ([1] * 5, 1)
    assert [len(batch) for batch in gate.seen] == [2, 2, 1]
    assert client.f(np.ones(2))[0].tolist() == [2, 2]


def test_only_thread_of_a_queue_is_told_that_it_cannot_wait_for_a_split_call(local):
    server, client, queue = local.serve_queue(2, collate="concat")
    split = client.f.submit(np.arange(3))
    with queue.get() as batch:
        batch.reply(batch.inputs[0])
    with pytest.raises(ferry.FailedPrecondition, match="another thread"), server.paused("f"):
        pass
    with queue.get() as batch:
        batch.reply(batch.inputs[0])
    assert split.result(PATIENCE).tolist() == [0, 1, 2]


def test_pauses_nest_and_an_exception_ends_one(local):
    server, client = local.serve()
    with server.paused("f"):
        with pytest.raises(KeyError), server.paused("f"):
            raise KeyError
        with pytest.raises(ferry.DeadlineExceeded):
            client.f(1, timeout=BRIEF)
    assert client.f(2) == 2


def test_paused_queue_hands_out_nothing_and_waits_for_answers(local):
    server, client, queue = local.serve_queue(1)
    futures = [client.f.submit(number) for number in (1, 2)]
    batch = queue.get()
    with pytest.raises(ferry.DeadlineExceeded), server.paused("f", BRIEF):
        pass
    batch.reply(batch.inputs[0])
    with server.paused("f", PATIENCE), pytest.raises(ferry.DeadlineExceeded):
        queue.get(timeout=BRIEF)
    with queue.get() as batch:
        batch.reply(batch.inputs[0])
    assert results(futures) == [1, 2]


def test_handler_may_pause_another_method_but_not_itself(local):
    server = local.server()

    def swap(name):
        with server.paused(name):
            return "swapped"

    server.bind("swap", swap)
    client = local.start(server)
    assert client.swap("echo") == "swapped"
    with pytest.raises(ferry.Error, match="cannot wait for itself"):
        client.swap("swap")


def test_unknown_name_is_not_found(local):
    with pytest.raises(ferry.NotFound, match='nearest are "echo"'), local.server().paused("ecko"):
        pass


def test_stop_fails_the_calls_that_a_pause_holds(local):
    server, client = local.serve()
    with server.paused("f"):
        future = client.f.submit(1)
        wait_for_pending(server, "f", 1)
        server.stop(grace=0)
    error = future.exception(PATIENCE)
    assert isinstance(error, ferry.Unavailable)
    assert not error.may_have_run


@isolated
def test_ctrl_c_just_before_the_pause_begins_does_not_leave_it_on(rig):
    gate = rig.gate()
    server, client = rig.serve(gate)
    client.f.submit(1)
    gate.wait_for_entry()
    threading.Timer(BRIEF / 2, lambda: (_thread.interrupt_main(), gate.open())).start()
    with pytest.raises(KeyboardInterrupt), server.paused("f"):
        time.sleep(PATIENCE)
    assert client.f(2) == 2
