"""A sender that outruns its executor waits, and whatever the backlog needs still gets through."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from remote import HOLD, INT, Site, add_one
from support import BRIEF, PATIENCE, eventually

import tensorferry as ferry

MIB = 1 << 20
LENGTH = MIB // 4
ONES = np.ones(LENGTH, np.int32)


def hold_up(variable, engine):
    """Puts an update that waits for the engine's gate first in the variable's line."""
    variable.assign_add(variable.session.call(add_one, HOLD) * 0)
    engine.wait_for_entry()


def wait_until_sender_waits(executor):
    """Returns the bytes that the executor holds once they have stopped growing."""
    readings = [0]

    def has_stopped():
        readings.append(executor.stats()["bytes"])
        return readings[-1] > 2 * MIB and len(set(readings[-50:])) == 1

    eventually(has_stopped)
    return readings[-1]


def test_adam_steps_that_outrun_max_bytes_are_all_applied(site):
    session = site.session(max_bytes=32 * MIB)
    gradient = np.ones(LENGTH, np.float32)
    weights = ferry.Variable(np.zeros_like(gradient), session=session)
    for _ in range(300):
        weights.apply_gradient(gradient, ferry.Adam(lr=0.01))
    np.testing.assert_allclose(weights.numpy(), -3, rtol=1e-4)


SENDS = {
    "an array": lambda variable: variable.assign_add(ONES),
    "a dropped Ref": lambda variable: variable.assign_add(variable.session.put(ONES)),
}


@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
def test_sender_waits_behind_a_slow_value_and_others_do_not(site, send):
    engine = site.engine()
    executor = ferry.Executor(engine, max_bytes=32 * MIB)
    open_session = site.opener(executor)
    session = open_session()
    total = ferry.Variable(0 * ONES, session=session)
    hold_up(total, engine)
    with ThreadPoolExecutor(1) as pool:
        sender = pool.submit(lambda: [send(total) for _ in range(100)])
        assert wait_until_sender_waits(executor) < 16 * MIB
        assert session.stats()["pending"] > 0
        assert open_session().put(ONES).get().sum() == LENGTH
        assert not sender.done()
        engine.open()
        sender.result(PATIENCE)
    assert (total.numpy() == 100).all()


def test_many_senders_together_stay_within_max_bytes():
    with Site("shm") as site, ThreadPoolExecutor(24) as pool:
        open_session = site.opener(ferry.Executor(max_bytes=16 * MIB))
        handles = [ferry.Variable(0 * ONES, "total", session=open_session()) for _ in range(24)]

        def send(total):
            for _ in range(10):
                total.assign_add(ONES)
            total.session.flush()

        list(pool.map(send, handles))
        assert (handles[0].numpy() == 240).all()


def test_backlog_stays_within_the_budget_of_the_server():
    with Site("shm") as site, ThreadPoolExecutor(1) as pool:
        engine = site.engine()
        executor = site.enter_context(ferry.Executor(engine))
        server = site.server(max_buffered_bytes=16 * MIB)
        server.mount("executor", executor)
        server.start()
        with ferry.Session(server.address, timeout=PATIENCE):
            total = ferry.Variable(0 * ONES)
            hold_up(total, engine)
            sender = pool.submit(lambda: [total.assign_add(ONES) for _ in range(100)])
            assert wait_until_sender_waits(executor) < 16 * MIB
            engine.open()
            sender.result(PATIENCE)
            assert (total.numpy() == 100).all()


def test_timeout_of_the_session_ends_a_wait_for_room_and_sends_nothing():
    with Site("local") as site:
        engine = site.engine()
        executor = site.enter_context(ferry.Executor(engine, max_bytes=16 * MIB))
        total = ferry.Variable(0 * ONES, session=ferry.Session(executor, timeout=BRIEF))
        hold_up(total, engine)
        sent = []
        with pytest.raises(ferry.DeadlineExceeded, match="assign_add was not sent"):
            sent.extend(map(total.assign_add, [ONES] * 100))
        engine.open()
        assert (total.numpy(PATIENCE) == len(sent)).all()


def wait_for_item(session):
    """A variable whose first update waits for an item, and the queue."""
    total = ferry.Variable(0 * ONES, session=session)
    queue = ferry.FifoQueue(1, session=session)
    total.assign_add(ferry.computation(lambda: queue.dequeue(spec=INT))())
    return total, queue


def test_sender_that_has_yet_to_release_its_backlog_gets_more_than_its_share(site):
    total, queue = wait_for_item(site.session(max_bytes=32 * MIB))
    for _ in range(20):
        total.assign_add(ONES)
    queue.enqueue(np.int32(5))
    assert (total.numpy() == 25).all()


def test_item_from_another_thread_gets_past_a_sender_that_waits(site):
    executor = ferry.Executor(max_bytes=32 * MIB)
    total, queue = wait_for_item(site.opener(executor)())
    with ThreadPoolExecutor(1) as pool:
        sender = pool.submit(lambda: [total.assign_add(ONES) for _ in range(60)])
        eventually(lambda: executor.stats()["bytes"] > 22 * MIB)
        queue.enqueue(np.int32(5))
        sender.result(PATIENCE)
    assert (total.numpy() == 65).all()


def test_backlog_that_only_its_sender_could_release_is_an_error_and_no_deadlock():
    with Site("local") as site:
        total, queue = wait_for_item(site.session(max_bytes=8 * MIB))
        sent = []
        with pytest.raises(ferry.ResourceExhausted, match="wait on a queue"):
            sent.extend(map(total.assign_add, [ONES] * 100))
        queue.enqueue(np.int32(0))
        assert (total.numpy() == len(sent)).all()


def test_sender_of_values_of_this_process_waits_behind_a_slow_one():
    with Site("shm") as site, ThreadPoolExecutor(1) as pool:
        engine = site.engine()
        remote = site.enter_context(ferry.Executor(max_bytes=48 * MIB))
        here = ferry.Session(site.enter_context(ferry.Executor(engine)))
        with ferry.Cluster({"ps": [site.host(remote).address]}, timeout=PATIENCE):
            with ferry.device("/job:ps"):
                total = ferry.Variable(0 * ONES)
            total.assign_add(here.call(add_one, HOLD) * ONES)
            sender = pool.submit(lambda: [total.assign_add(here.put(ONES)) for _ in range(100)])
            assert wait_until_sender_waits(remote) < 32 * MIB
            engine.open()
            sender.result(PATIENCE)
            assert (total.numpy() == HOLD + 101).all()


def test_gradients_that_the_executor_computes_do_not_outrun_their_updates(site):
    session = site.session(max_bytes=64 * MIB)
    half = session.put(np.full(LENGTH, 0.5, np.float32))
    weights = ferry.Variable(np.zeros(LENGTH, np.float32), session=session)
    for _ in range(600):
        weights.apply_gradient(half + half, ferry.Adam(lr=0.01))
    np.testing.assert_allclose(weights.numpy(), -6, rtol=1e-4)


def test_results_do_not_pile_up_behind_a_slow_graph(site):
    engine = site.engine()
    executor = ferry.Executor(engine, max_bytes=32 * MIB)
    session = site.opener(executor)()
    total, ones = ferry.Variable(0 * ONES, session=session), session.put(ONES)
    hold_up(total, engine)
    for _ in range(100):
        total.assign_add(ones * 1)
    assert session.call(add_one, 1).get() == 2
    engine.open()
    assert (total.numpy() == 100).all()
