"""An item leaves its queue for good only when it has reached somebody."""

import os
import signal

import numpy as np
import pytest
from remote import FAIL, HOLD, INT
from support import BRIEF, PATIENCE, eventually

import tensorferry as ferry


def drain(queue):
    queue.close()
    return [int(item) for item in queue]


def fill(*items):
    queue = ferry.FifoQueue(8)
    queue.enqueue_many(np.int32(items))
    return queue


def wait_until_idle(session):
    eventually(lambda: session.stats()["pending"] == 0)


@pytest.mark.parametrize("updates", [False, True])
@pytest.mark.parametrize("selects", [False, True])
def test_call_that_timed_out_and_was_dropped_takes_no_item(session, updates, selects):
    queue, total = ferry.FifoQueue(8), ferry.Variable(np.int32(0))

    @ferry.computation
    def take():
        item = queue.dequeue(spec=INT)
        if updates:
            total.assign_add(item)
        return {"sum": item + total}

    with pytest.raises(ferry.DeadlineExceeded) as kept:
        (take()["sum"] if selects else take()).get(BRIEF)
    queue.enqueue(np.int32(7))
    assert drain(queue) == [7]
    assert total.numpy() == 0
    assert kept.tb is not None  # The traceback did not keep the call alive.


def test_item_that_came_after_the_timeout_stays_unless_the_ref_is_read(session):
    queue = ferry.FifoQueue(8)
    take = ferry.computation(lambda: queue.dequeue(spec=INT) * 10)
    dropped, read = take(), take()
    for ref in (dropped, read):
        with pytest.raises(ferry.DeadlineExceeded):
            ref.get(BRIEF)
    queue.enqueue_many(np.int32([1, 2, 3]))
    assert read.get() == 20
    assert dropped.shape == ()
    del ref, dropped, read
    assert drain(queue) == [1, 3]


def test_items_of_a_failed_computation_go_back_in_their_order(site):
    with site.session(site.engine()):
        queue = fill(FAIL, 2, FAIL, 4, 5)
        take_two = ferry.computation(lambda: queue.dequeue(spec=INT) + queue.dequeue(spec=INT))
        for _ in range(2):
            with pytest.raises(ferry.Error, match="broke"):
                take_two().get()
        assert drain(queue) == [FAIL, 2, FAIL, 4, 5]


def test_item_that_does_not_fit_its_spec_stays(session):
    queue = ferry.FifoQueue(1)
    queue.enqueue("text")
    with pytest.raises(ferry.InvalidArgument):
        ferry.computation(lambda: queue.dequeue(spec=INT))().get()
    assert queue.dequeue() == "text"


@pytest.mark.parametrize("end", [ferry.Ref.cancel, ferry.Ref.dispose])
def test_item_of_a_computation_that_is_stopped_goes_to_a_waiting_dequeue(site, end):
    engine = site.engine()
    with site.session(engine):
        queue = fill(HOLD)
        stopped = ferry.computation(lambda: queue.dequeue(spec=INT) + 1)()
        engine.wait_for_entry()
        waiting = ferry.computation(lambda: queue.dequeue(spec=INT))()
        end(stopped)
        assert waiting.get() == HOLD


def test_unread_results_give_their_items_back_in_order(session):
    queue = fill(1, 2, 3, 4)
    take = ferry.computation(lambda: queue.dequeue(spec=INT))
    refs = [take() for _ in range(3)]
    wait_until_idle(session)
    for index in (1, 0, 2):
        refs[index].dispose()
    assert drain(queue) == [1, 2, 3, 4]


def test_item_is_taken_once_by_a_get_an_op_or_an_update(session):
    queue, total = fill(1, 2, 3, 4), ferry.Variable(np.int32(0))
    take = ferry.computation(lambda: queue.dequeue(spec=INT))
    read = take()
    assert read.get() == 1
    read.cancel()
    del read
    assert (take() * 10).get() == 20
    ferry.computation(lambda: total.assign_add(queue.dequeue(spec=INT)))()
    assert total.numpy() == 3
    assert drain(queue) == [4]


def test_dropped_call_with_an_update_still_waits_for_its_item(session):
    queue, total = ferry.FifoQueue(1), ferry.Variable(np.int32(0))
    ferry.computation(lambda: total.assign_add(queue.dequeue(spec=INT)))()
    queue.enqueue(np.int32(7))
    assert total.numpy() == 7


@pytest.mark.parametrize("batch_size", [None, 2])
def test_items_of_a_bound_computation_go_back_unless_its_reply_arrives(session, local, batch_size):
    """With a batch size, each call is split in two, and takes two items."""
    queue = fill(1, 2, 3, 4, 5)
    rows = ferry.Spec((None, 1000), "int32")
    take = ferry.computation(rows)(
        lambda x: ferry.ops.concatenate([x] * 8, 1) + queue.dequeue(spec=INT)
    )
    server = local.server()
    server.bind(
        "take", take, **({"batch_size": batch_size, "collate": "concat"} if batch_size else {})
    )
    client = local.start(server)
    zeros = np.zeros((4, 1000), np.int32)
    with pytest.raises(ferry.ResourceExhausted):
        local.client(server.address, max_message_bytes=4 * zeros.nbytes).take(zeros)
    assert client.take(zeros)[:, 0].tolist() == ([1, 1, 2, 2] if batch_size else [1] * 4)
    server.stop()
    assert drain(queue) == ([3, 4, 5] if batch_size else [2, 3, 4, 5])


def take_and_freeze(address):
    client = ferry.Client(address)
    client.connect()
    client.take.submit()
    client.stats()
    os.kill(os.getpid(), signal.SIGSTOP)


def test_item_of_a_bound_computation_goes_back_if_its_caller_dies_with_the_reply(session, local):
    queue = ferry.FifoQueue(8)
    server = local.server()
    server.bind("take", ferry.computation(lambda: queue.dequeue(spec=INT)))
    server.start()
    child = local.spawn(take_and_freeze, server.address)
    os.waitid(os.P_PID, child.process.pid, os.WSTOPPED)
    queue.enqueue(np.int32(7))
    eventually(lambda: server.stats()["methods"]["take"]["handler_time"]["count"] == 1)
    child.kill()
    assert queue.dequeue(timeout=PATIENCE) == 7
