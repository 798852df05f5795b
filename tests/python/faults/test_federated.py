"""Federated rounds whose workers die, hang or are watched, and what the rounds leave behind."""

import concurrent.futures
import contextlib
import inspect
import multiprocessing
import select
import signal
import socket
import threading
import tracemalloc

import numpy as np
import psutil
import pytest
from federation import die_at, rows_of, spawn_worker, traced_train, train, wait_at
from support import PATIENCE, Child, Rig, eventually
from workers import Ferryd

import tensorferry as ferry
from faults.processes import MIB, Process, spawn
from tensorferry.federated import Runtime

NAMES = ["ada", "bo", "cy", "di", "ed"]
ZEROS = np.zeros(3, np.float32)


def mean_of(names):
    return np.mean([rows_of(name, 2000).mean(axis=0) for name in names], axis=0)


def train_all(fed, **options):
    updates = fed.map("train_on_own", fed.broadcast(ZEROS), fed.client_ids())
    return fed.mean(updates["weights"], updates["count"], **options)


class TooSlowError(Exception):
    """A round's timeout was too short for the clients that were not meant to be late."""


def with_enough_time(test):
    """Gives a test its rig and a timeout, and starts afresh with a longer one if that was short.

    A late client that holds up others does so however long the timeout is, and fails the last try.
    """

    def retry(**options):
        for seconds in (1, 4):
            with contextlib.suppress(TooSlowError), Rig("shm") as rig:
                test(rig, seconds, **options)
                return
        with Rig("shm") as rig:
            test(rig, 12, **options)

    retry.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values()][2:])
    return retry


def sum_without(late, fed, values, seconds):
    total = fed.sum(values, min_clients=1, timeout=seconds)
    try:
        value = total.get(PATIENCE)
    except ferry.DeadlineExceeded as error:
        raise TooSlowError from error
    assert {type(error) for error in total.errors.values()} == {ferry.DeadlineExceeded}
    if set(total.missing) > set(late):
        raise TooSlowError(total.missing)
    assert total.missing == late
    return value


def test_one_of_five_lost_gives_the_mean_of_four_until_it_is_back(local):
    steady, doomed = spawn_worker(local), spawn_worker(local)
    others = [name for name in NAMES if name != "cy"]
    with Runtime({doomed.address: ["cy"], steady.address: others}, timeout=PATIENCE) as fed:
        np.testing.assert_allclose(train_all(fed).get(), mean_of(NAMES), atol=1e-7)
        doomed.kill()
        result = train_all(fed, min_clients=4)
        np.testing.assert_allclose(result.get(), mean_of(others), atol=1e-7)
        assert result.missing == ["cy"]
        assert doomed.address in str(result.errors["cy"])
        spawn_worker(local, doomed.address)
        np.testing.assert_allclose(train_all(fed).get(), mean_of(NAMES), atol=1e-7)


def test_worker_that_dies_in_a_round_fails_it_with_its_clients_names(local):
    workers = [spawn_worker(local) for _ in range(2)]
    with Runtime([each.address for each in workers], default_num_clients=4) as fed:
        result = fed.mean(fed.map("die_at", fed.client_ids(), fed.broadcast(3)))
        with pytest.raises(ferry.Unavailable, match=f"clients 1, 3 .*{workers[1].address}"):
            result.get(PATIENCE)


def test_restarted_worker_gets_its_data_again_but_not_what_was_kept(local):
    worker = spawn_worker(local)
    with Runtime([worker.address], timeout=PATIENCE) as fed:
        data = fed.at_clients([1, 2])
        kept = fed.keep(data)
        worker.kill()
        spawn_worker(local, worker.address)
        assert fed.sum(data).get() == 3
        with pytest.raises(ferry.Unavailable, match="what was kept"):
            fed.sum(kept).get()


def test_worker_that_never_came_is_missing(local):
    workers = {local.vacant_address(): [0], spawn_worker(local).address: [1, 2]}
    with Runtime(workers, connect_timeout=0.5) as fed:
        result = fed.sum(fed.client_ids(), min_clients=1)
        assert (result.get(), result.missing) == (3, [0])


@with_enough_time
def test_timeout_does_without_a_hanging_client_and_a_frozen_worker(local, seconds):
    hanging, frozen = spawn_worker(local), spawn_worker(local)
    with Runtime({hanging.address: [0, 1, 2], frozen.address: [3, 4]}) as fed:
        kept = fed.keep(fed.client_ids())
        frozen.freeze()
        values = fed.map("hang_at", fed.client_ids(), fed.broadcast(1))
        assert sum_without([1, 3, 4], fed, values, seconds) == 2
        assert fed.sum(kept, min_clients=2).missing == [3, 4]  # With no timeout.
        frozen.thaw()
        assert fed.sum(kept).get(PATIENCE) == 10


@with_enough_time
def test_frozen_worker_that_takes_no_more_bytes_costs_the_others_nothing(local, seconds):
    frozen, steady = spawn_worker(local), spawn_worker(local)
    with Runtime([frozen.address, steady.address], default_num_clients=4) as fed:
        kept = fed.keep(fed.client_ids())
        ballast = [fed.broadcast(np.zeros(24 * MIB, np.uint8)) for _ in range(5)]
        values = fed.zip(kept, ballast)[0]
        assert fed.sum(fed.select([1], values)).get(PATIENCE) == 1
        frozen.freeze()
        assert sum_without([0, 2], fed, values, seconds) == 4
        frozen.thaw()
        assert fed.sum(values).get(PATIENCE) == 6


@pytest.mark.parametrize("way", ["threads", "thread pool", "process pool", "worker"])
@with_enough_time
def test_only_the_late_client_of_sixty_on_two_threads_is_missing(local, seconds, way):
    workers = [spawn_worker(local).address] if way == "worker" else None
    if way == "thread pool":
        workers = local.enter_context(concurrent.futures.ThreadPoolExecutor(2))
    elif way == "process pool":
        context = multiprocessing.get_context("forkserver")
        workers = local.enter_context(concurrent.futures.ProcessPoolExecutor(2, context))
    local.callback((release := local.directory / "release").touch)
    function = "wait_at" if way == "worker" else wait_at
    with Runtime(workers, default_num_clients=60, max_threads=2) as fed:

        def run(late):
            return fed.map(function, kept, fed.broadcast(late), fed.broadcast(str(release)))

        kept = fed.keep(fed.client_ids())
        assert fed.sum(run(None)).get(PATIENCE) == 1770
        for _ in range(2 if way == "thread pool" else 1):  # The second time it has the last thread.
            values = run(7)
            assert sum_without([7], fed, values, seconds) == 1763
        if way == "thread pool":
            release.touch()
        others = [client for client in range(60) if client != 7]
        assert fed.collect(values, min_clients=1).get(PATIENCE / 2) == others
        assert fed.sum(run(None)).get(PATIENCE / 2) == 1770


@with_enough_time
def test_late_computation_on_ferryd_costs_no_other_client_and_nothing_kept(local, seconds):
    @ferry.computation(ferry.Spec((None, None), "float32"))
    def power(matrix):
        product = matrix
        for _ in range(600):
            product = product @ matrix
        return ferry.ops.max(product)

    address = local.enter_context(Ferryd()).address
    with Runtime([address], max_threads=2) as fed, ferry.Session(address) as session:
        sizes = (2000, 2, 2, 2)
        kept = fed.keep(fed.at_clients([np.eye(size, dtype=np.float32) for size in sizes]))
        quick = fed.map(power, fed.select([1, 2, 3], kept))
        assert fed.sum(quick).get(PATIENCE) == 3
        assert sum_without([0], fed, fed.map(power, kept), seconds) == 3
        assert fed.sum(quick).get(PATIENCE) == 3
        eventually(lambda: session.stats()["executor"]["pending"] == 0)


def test_broken_pool_loses_its_clients():
    context = multiprocessing.get_context("forkserver")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool, Runtime(pool) as fed:
        for _ in range(2):
            with pytest.raises(ferry.Unavailable, match="pool is broken"):
                fed.sum(fed.map(die_at, fed.select([0, 1]), fed.broadcast(0))).get(PATIENCE)


def test_ctrl_c_ends_the_wait_for_a_round(local):
    source = f"""
import tensorferry as ferry
with ferry.federated.Runtime([{(worker := spawn_worker(local)).address!r}]) as fed:
    fed.sum(fed.map("hang", fed.select([0]))).get()
"""
    with Child.python(source) as child:
        assert worker.receive() == "running"
        child.process.send_signal(signal.SIGINT)
        child.finish(-signal.SIGINT)


@contextlib.contextmanager
def tapped(address):
    """Gives the address of a relay for one connection, and the bytes that it has passed on."""
    host, port = address.rsplit(":", 1)
    heard = bytearray()

    def relay():
        with listener.accept()[0] as near, socket.create_connection((host, port)) as far:
            while ready := select.select([near, far], [], [], PATIENCE)[0]:
                with contextlib.suppress(ConnectionError):
                    if data := ready[0].recv(MIB):
                        heard.extend(data)
                        (far if ready[0] is near else near).sendall(data)
                        continue
                return

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        thread = threading.Thread(target=relay)
        thread.start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", heard
        thread.join()


def test_no_raw_row_and_no_single_update_crosses_the_wire(local):
    rows = {name: rows_of(name, 2000) for name in NAMES}
    with (
        tapped(spawn_worker(local).address) as (address, heard),
        Runtime({address: NAMES}, shared_memory=False, timeout=PATIENCE) as fed,
    ):
        np.testing.assert_allclose(train_all(fed).get(), mean_of(NAMES), atol=1e-7)
        for data in rows.values():
            update = data.mean(axis=0)
            secrets = [*data, update, update.astype(np.float64) * len(data)]
            assert not any(secret.tobytes() in heard for secret in secrets)
        fed.broadcast(rows["ada"][0]).get()
        assert rows["ada"][0].tobytes() in heard  # The tap would have seen one.


def test_ferryd_workers_run_computations(local):
    data = [rows_of(client) for client in range(100)]
    addresses = [local.enter_context(Ferryd()).address for _ in range(2)]
    with Runtime(addresses, timeout=PATIENCE) as fed:
        updates = fed.map(traced_train, fed.broadcast(ZEROS), fed.at_clients(data))
        mean = fed.mean(updates, fed.at_clients([len(rows) for rows in data])).get()
        np.testing.assert_allclose(mean, np.concatenate(data).mean(axis=0), atol=1e-6)
        with pytest.raises(ferry.NotFound, match="train"):
            fed.map("train", fed.select([0])).get()


def test_workers_are_dialled_with_the_token_and_tls():
    with Rig("tls") as rig:
        rig.server_options["token"] = "secret"
        workers = [spawn_worker(rig).address]
        with Runtime(workers, token="secret", **rig.client_options) as fed:
            assert fed.sum(fed.at_clients([1, 2])).get(PATIENCE) == 3
        stranger = rig.enter_context(Runtime(workers, token="wrong", **rig.client_options))
        with pytest.raises(ferry.Unauthenticated):  # Which is not a lost client.
            stranger.sum(stranger.at_clients([1, 2]), min_clients=1)


def hundred_counts(pipe, workers):
    """Reports this process's threads and Python's bytes after ten counts, and after all."""
    function = "train" if workers else train
    tracemalloc.start()
    with Runtime(workers, max_threads=3) as fed:
        for count in range(1, 101):
            data = fed.at_clients([ZEROS[None]] * count)
            assert fed.sum(fed.map(function, fed.broadcast(ZEROS), data))["count"].get() == count
            del data
            if count in (10, 100):
                pipe.send((psutil.Process().num_threads(), tracemalloc.get_traced_memory()[0]))
        pipe.recv()
    pipe.send([thread.name for thread in threading.enumerate() if "federated" in thread.name])


@pytest.mark.parametrize("on_worker", [False, True])
def test_hundred_client_counts_leave_threads_and_memory_bounded(local, on_worker):
    worker = spawn_worker(local) if on_worker else None
    process = spawn(local, hundred_counts, worker and [worker.address])
    (threads, size), (later_threads, later_size) = process.receive(), process.receive()
    assert later_threads <= threads + 3
    assert later_size < size + 100_000
    if on_worker:
        with ferry.Session(worker.address) as session:
            eventually(lambda: session.stats()["executor"]["values"] == 0)
    process.send("close")
    assert process.receive() == []


def average_large_updates(pipe, workers):
    with Runtime(workers, max_threads=2) as fed:
        model = fed.broadcast(np.ones(MIB // 4, np.float32))
        while count := pipe.recv():
            updates = fed.map("negate" if workers else np.negative, model)
            pipe.send(fed.mean(fed.select(range(count), updates)).get().max())


@pytest.mark.parametrize("on_worker", [False, True])
def test_memory_of_a_mean_does_not_follow_the_number_of_clients(local, on_worker):
    worker = spawn_worker(local) if on_worker else None
    driver = spawn(local, average_large_updates, worker and [worker.address])
    processes: list[Process] = [driver, worker] if on_worker else [driver]
    peaks = []
    for count in (8, 200):
        driver.send(count)
        assert driver.receive() == -1
        peaks.append(sum(process.memory("VmHWM") for process in processes))
    assert peaks[1] - peaks[0] < 40 * MIB  # All the updates would take 200.
