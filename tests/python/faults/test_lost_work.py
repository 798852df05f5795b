"""What a session has accepted is done or reported, however the session ends."""

import gc
import logging
import multiprocessing
import threading

import numpy as np
import pytest
from remote import FAIL, HOLD, INT, Site, add_one
from support import BRIEF, PATIENCE, Child, eventually

import tensorferry as ferry
from faults.processes import spawn_server
from tensorferry._variables import homes

LIVE = []


def mount_executor(server):
    server.mount("executor", ferry.Executor())


@pytest.fixture
def worker(local):
    return spawn_server(local, bind=mount_executor)


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def queue_updates(session):
    """100 updates of "count" that wait for the engine's gate."""
    count = ferry.Variable(np.int32(0), "count", session=session)
    count.assign_add(session.call(add_one, HOLD) * 0)
    for _ in range(100):
        count.assign_add(1)
    return count


def held_executor(site, **methods):
    """The engine, the executor, and what a `Session` that nothing keeps alive is made from."""
    engine = site.engine()
    executor = site.enter_context(ferry.Executor(engine))
    address = site.host(executor, **methods).address
    return engine, executor, executor if site.place == "local" else address


def read_count(executor):
    with ferry.Session(executor, timeout=PATIENCE):
        return ferry.Variable.attach("count").numpy()


def test_dropped_session_finishes_its_updates_and_then_frees_everything(site):
    engine, executor, place = held_executor(site)
    queue_updates(ferry.Session(place, **site.client_options))
    engine.wait_for_entry()
    assert read_count(executor) == 0
    engine.open()
    eventually(lambda: executor.stats()["sessions"] == 0)
    assert read_count(executor) == 100


def test_dropped_session_stops_work_that_nobody_could_see(site):
    engine, executor, place = held_executor(site)
    session = ferry.Session(place, **site.client_options)
    ferry.Variable(np.int32(0), session=session).assign(session.call(add_one, HOLD))
    engine.wait_for_entry()
    del session
    assert engine.cancelled.wait(PATIENCE)
    eventually(lambda: executor.stats()["sessions"] == 0)


def test_dropped_session_logs_an_update_that_failed(site, caplog):
    _, _, place = held_executor(site)
    ferry.Variable(1, "count", session=ferry.Session(place, **site.client_options)).assign(0.5)
    eventually(lambda: any("dropped" in each and "count" in each for each in warnings_in(caplog)))


def update_and_return(address, keeps_session, has_returned):
    count = queue_updates(ferry.Session(address))
    if keeps_session:
        LIVE.append(count)
    del count
    has_returned.send(True)


@pytest.mark.parametrize("keeps_session", [False, True])
def test_multiprocessing_child_that_returns_finishes_its_updates(keeps_session):
    context = multiprocessing.get_context("forkserver")
    with Site("shm") as site:
        engine, executor, address = held_executor(site)
        near, far = context.Pipe()
        child = context.Process(target=update_and_return, args=(address, keeps_session, far))
        with near, far:
            child.start()
            assert near.poll(PATIENCE)
        child.join(4 * BRIEF)
        engine.open()
        child.join(PATIENCE)
        assert child.exitcode == 0
        assert read_count(executor) == 100


def test_dropped_sessions_that_wait_for_each_others_queues_end():
    with Site("shm") as site:
        executors = [site.enter_context(ferry.Executor()) for _ in range(2)]
        cluster = ferry.Cluster({"ps": [site.host(each).address for each in executors]})

        def wait_for_each_other(sessions):
            for here, there in (sessions, sessions[::-1]):
                queue = ferry.FifoQueue(1, session=there)
                item = ferry.computation(lambda queue=queue: queue.dequeue(spec=INT))()
                ferry.Variable(np.int32(0), session=here).assign(item)
                assert here.stats()["pending"] > 0

        wait_for_each_other([cluster.session(f"/job:ps/task:{task}") for task in range(2)])
        del cluster
        gc.collect()
        eventually(lambda: [each.stats()["sessions"] for each in executors] == [0, 0])


def enter(kind, address):
    """The block's manager, and its session."""
    if kind == "session":
        return (ferry.Session(address, timeout=PATIENCE),) * 2
    cluster = ferry.Cluster({"ps": [address]}, timeout=PATIENCE)
    return cluster, cluster.session("/job:ps")


@pytest.mark.parametrize("kind", ["session", "cluster"])
@pytest.mark.parametrize("is_traced", [False, True])
def test_leaving_a_block_raises_if_the_server_died_with_updates(worker, kind, is_traced):
    block, session = enter(kind, worker.address)
    count = ferry.Variable(np.int32(0), "count", session=session)
    update = lambda: count.assign_add(1)  # noqa: E731
    worker.freeze()
    (ferry.computation(update) if is_traced else update)()
    worker.kill()
    with pytest.raises(ferry.Unavailable, match="updates may not have been applied"), block:
        pass
    block.close()


CONFIRMATIONS = {
    "a read": ferry.Variable.numpy,
    "a read of many": lambda count: ferry.read_variables([count]),
    "a flush": lambda count: count.session.flush(),
}


@pytest.mark.parametrize("confirm", CONFIRMATIONS.values(), ids=CONFIRMATIONS)
def test_death_of_a_server_that_has_confirmed_all_updates_is_no_error(worker, confirm):
    cluster, session = enter("cluster", worker.address)
    with cluster:
        count = ferry.Variable(0, session=session)
        count.assign_add(1)
        confirm(count)
        worker.kill()


def test_get_of_another_value_confirms_no_update_that_still_waits(worker):
    session = ferry.Session(worker.address, timeout=PATIENCE)
    ferry.Variable(0, session=session).assign(session.call("never", 1))
    assert session.put(1).get() == 1
    worker.kill()
    with pytest.raises(ferry.Unavailable, match="updates"):
        session.close()


def test_loss_of_updates_is_raised_once(worker):
    cluster, session = enter("cluster", worker.address)
    with cluster:
        count = ferry.Variable(0, session=session)
        count.assign_add(1)
        worker.kill()
        with pytest.raises(ferry.Unavailable, match="updates may not have been applied"):
            count.numpy()


def test_cluster_that_has_dialled_a_restarted_task_still_raises_for_lost_updates(local, worker):
    cluster, session = enter("cluster", worker.address)
    ferry.Variable(0, session=session).assign_add(1)
    worker.kill()
    spawn_server(local, worker.address, bind=mount_executor)
    eventually(lambda: cluster.session("/job:ps") is not session)
    with pytest.raises(ferry.Unavailable, match="updates"):
        cluster.close()


def test_close_raises_if_the_executor_was_closed_under_its_updates(site):
    engine, executor, place = held_executor(site)
    session = ferry.Session(place, **site.client_options)
    queue_updates(session)
    engine.wait_for_entry()
    executor.close()
    with pytest.raises(ferry.Unavailable, match="updates"):
        session.close()


def exit_after_the_server(keeps_session):
    server = ferry.Server("127.0.0.1:0")
    server.mount("executor", ferry.Executor())
    server.bind_queue("never", ferry.BatchQueue(1))
    server.start()
    session = ferry.Session(server.address)
    ferry.Variable(0, "count", session=session).assign(session.call("never", 1))
    session.stats()
    if keeps_session:
        LIVE.append(session)
    del session
    server.stop(grace=0)


@pytest.mark.parametrize("keeps_session", [False, True])
def test_exit_logs_updates_that_went_with_their_server(keeps_session):
    with Child.of(exit_after_the_server, keeps_session) as child:
        child.finish()
        assert "updates may not have been applied" in child.errors


def test_server_logs_the_updates_that_a_client_leaves_behind(caplog):
    with Site("shm") as site:
        _, _, address = held_executor(site)
        session = ferry.Session(address)
        queue_updates(session)
        session.stats(PATIENCE)
        with pytest.raises(ferry.DeadlineExceeded):
            session.close(0)
        eventually(lambda: any("cancels 101 of" in each for each in warnings_in(caplog)))


@pytest.mark.parametrize("keeps_ref", [False, True])
def test_flush_raises_for_a_traced_update_whose_failure_nobody_got(site, keeps_ref):
    with site.session(site.engine()) as session:
        total = ferry.Variable(np.int32(0))
        step = ferry.computation(INT)(lambda x: total.assign_add(x + 1))
        refs = [step(FAIL) for _ in range(3)]
        eventually(lambda: session.stats()["pending"] == 0)
        if not keeps_ref:
            refs.clear()
        with pytest.raises(ferry.Error, match="broke"):
            session.flush()
        with pytest.raises(ferry.Error, match="broke"):
            step(FAIL).get()
        session.flush()


def test_read_that_is_dropped_does_not_swallow_a_failed_update(session):
    count = ferry.Variable(1)
    count.assign(0.5)
    read = count.read()
    eventually(lambda: session.stats()["pending"] == 0)
    del read
    with pytest.raises(ferry.InvalidArgument):
        session.flush()


@pytest.mark.parametrize("kind", [KeyError, SystemExit, GeneratorExit])
def test_block_that_an_exception_ends_finishes_its_updates(site, kind):
    engine, executor, target = held_executor(site)
    release = threading.Timer(BRIEF, engine.open)
    with pytest.raises(kind), ferry.Session(target) as session:
        queue_updates(session)
        release.start()
        raise kind
    release.join()
    assert read_count(executor) == 100


def test_block_that_an_exception_ends_logs_an_update_that_failed(site, caplog):
    with pytest.raises(KeyError), ferry.Session(held_executor(site)[2]):
        ferry.Variable(1).assign(0.5)
        raise KeyError
    assert "after KeyError, <tensorferry.Session" in caplog.text
    assert "failed to update a variable" in caplog.text


def test_close_waits_for_calls_of_methods(site):
    gate = site.gate()
    engine = site.engine()
    session = site.opener(ferry.Executor(engine), record=gate)()
    gate.open()
    session.call("record", session.call(add_one, HOLD))
    engine.wait_for_entry()
    opener = threading.Timer(BRIEF, engine.open)
    opener.start()
    session.close()
    opener.join()
    assert gate.seen == [HOLD + 1]


def test_close_logs_the_calls_of_methods_that_it_cancels(caplog):
    with Site("local") as site:
        gate = site.gate()
        session = site.opener(ferry.Executor(), record=gate)()
        for number in range(3):
            session.call("record", number)
        session.close(0)
        eventually(lambda: any("cancelled 3 of" in each for each in warnings_in(caplog)))


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("end", ["close", "drop"])
def test_calls_of_methods_that_went_with_their_server_are_logged(
    local, worker, caplog, is_traced, end
):
    server = local.server()
    server.bind("record", lambda x: x, signature=(INT,), returns=INT)
    client = local.start(server)
    function = ferry.computation(INT)(lambda x: client.record(x)) if is_traced else "never"
    session = ferry.Session(worker.address, timeout=PATIENCE)
    with server.paused("record"):
        for number in range(3):
            session.call(function, number)
        session.flush()
        assert session.put(1).get() == 1
        worker.kill()
    if end == "close":
        session.close()
    del session
    eventually(lambda: "up to 3 of its calls of methods may not have run" in caplog.text)


def lose_sessions_whose_calls_have_ended():
    with Site("shm") as site:
        server = site.host(site.enter_context(ferry.Executor()))
        got, flushed = ferry.Session(server.address), ferry.Session(server.address)
        assert got.call("echo", 1).get() == 1
        flushed.call("echo", 1)
        eventually(lambda: flushed.stats()["pending"] == 0)
        flushed.flush()
        server.stop(grace=0)
        got.close()
        flushed.close()


def test_loss_of_a_session_whose_calls_have_ended_logs_nothing():
    with Child.of(lose_sessions_whose_calls_have_ended) as child:
        child.finish()
        assert child.errors == ""


def test_executor_logs_the_calls_of_methods_that_its_close_cancels(site, caplog):
    executor = site.enter_context(ferry.Executor())
    session = site.opener(executor, record=site.gate())()
    for number in range(3):
        session.call("record", number)
    session.stats()
    executor.close(0)
    eventually(lambda: "cancels 3 of a session's calls of methods" in caplog.text)


def test_failed_call_of_a_method_is_logged_only_if_its_ref_is_dropped_unread(site, caplog):
    def fail(text):
        raise ValueError(text)

    session = site.opener(ferry.Executor(), fail=fail)()
    with pytest.raises(ferry.RemoteError):
        session.call("fail", "seen")["item"].get()
    held = session.call("fail", "held")
    session.call("fail", "dropped")
    eventually(lambda: "ValueError: dropped" in caplog.text)
    del held
    eventually(lambda: "ValueError: held" in caplog.text)
    assert "seen" not in caplog.text


def test_item_stays_when_a_frozen_server_answers_a_get_too_late(worker):
    with ferry.Session(worker.address, timeout=PATIENCE) as session:
        queue = ferry.FifoQueue(1)
        queue.enqueue(np.int32(7))
        item = ferry.computation(lambda: queue.dequeue(spec=INT))()
        eventually(lambda: session.stats()["pending"] == 0)
        worker.freeze()
        with pytest.raises(ferry.DeadlineExceeded):
            item.get(4 * BRIEF)
        del item
        worker.thaw()
        assert queue.dequeue() == 7


def test_closing_a_client_ends_the_connection_of_its_traced_calls(local):
    server = local.server()
    server.bind("double", lambda x: 2 * x, signature=(INT,), returns=INT)
    client = local.start(server)
    doubled = ferry.computation(INT)(lambda x: client.double(x))
    assert doubled(2).get(PATIENCE) == 4
    client.close()
    eventually(lambda: server.stats()["connections"] == 0)
    assert doubled(3).get(PATIENCE) == 6


def test_name_that_two_chiefs_make_on_two_tasks_at_once_stays_one_variable(monkeypatch):
    with Site("shm") as site:
        addresses = [site.host(site.enter_context(ferry.Executor())).address for _ in range(2)]
        make = homes._attach_or_make

        def make_after_the_other_chief(*args):
            monkeypatch.undo()
            with ferry.Session(addresses[1]):
                ferry.Variable(2, "w")
            return make(*args)

        monkeypatch.setattr(homes, "_attach_or_make", make_after_the_other_chief)
        with ferry.Cluster({"ps": addresses}), ferry.parameter_servers():
            with pytest.raises(ferry.AlreadyExists, match=r"task:1.*task:0"):
                ferry.Variable(1, "w")
            assert ferry.Variable.attach("w").numpy() == 2


def test_changing_what_a_get_returned_leaves_the_session_alone(session):
    ref, variable = session.put(np.ones(100_000)), ferry.Variable(np.ones(100_000))
    for fetch in (ref.get, variable.numpy, lambda: ferry.read_variables([variable])[0]):
        fetch()[:] = 5
        assert (fetch() == 1).all()
