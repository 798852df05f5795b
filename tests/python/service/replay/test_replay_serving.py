"""A replay buffer among threads, clients and forked children."""

import contextlib
import inspect
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import BRIEF, PATIENCE, eventually, wait_for_pending

import tensorferry as ferry
from service.replay.buffers import mounted


def test_threads_never_see_a_torn_or_lost_item(make):
    replay = make(64)
    replay.add(np.zeros(20_000, np.int32))

    def work(number):
        for rows in (1, 2, 16) * 8:
            replay.add_batch(np.full((rows, 20_000), number, np.int32))
            items, ids, _ = replay.sample(rows)
            assert (items == items[:, :1]).all()
            replay.update_priorities(ids, np.ones(rows))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert replay.stats()["added"] == 1 + 4 * 8 * 19


def test_signal_handler_can_use_the_buffer_that_its_thread_waits_for(local):
    local.spawn(count_in_a_signal_handler).finish()


def count_in_a_signal_handler():
    replay, sizes = ferry.Replay(4), []
    replay.add(True)
    signal.signal(signal.SIGALRM, lambda *_: sizes.append(replay.stats(PATIENCE / 3)["size"]))
    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(replay.sample, 2**23)
        while not sampling.done():
            with contextlib.suppress(ferry.DeadlineExceeded):
                replay.stats(timeout=0)
                continue
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            assert len(replay) == 1
            eventually(lambda: sizes == [1])
            break


def test_calls_of_a_connection_keep_their_order_whatever_their_size(rig):
    _, replay = mounted(rig, ferry.Replay(1000))
    client, futures = replay._client, []
    for number, rows in enumerate((40, 1, 1, 40, 1) * 4):
        client["replay.add_batch"].submit(np.full((rows, 10_000), number, np.uint8))
        futures.append(client["replay.size"].submit())
    sizes = [future.result(PATIENCE) for future in futures]
    assert sizes == np.cumsum((40, 1, 1, 40, 1) * 4).tolist()
    assert (np.diff(replay.take_new()[0][:, 0].astype(int)) >= 0).all()


def test_waiting_samples_take_no_thread_and_leave_with_their_client(rig):
    local = ferry.Replay(4)
    server, replay = mounted(rig, local)
    threads = psutil.Process().num_threads()
    futures = [replay._client["replay.sample"].submit(2) for _ in range(200)]
    with rig.connect(server.address) as leaver:
        leaver["replay.sample"].submit(2)
        wait_for_pending(server, "replay.sample", 201)
        assert psutil.Process().num_threads() <= threads + 4  # Some may look up addresses.
        leaver.close(grace=0)
    assert futures.pop().cancel()
    wait_for_pending(server, "replay.sample", 199)
    local.add(7)
    assert [future.result(PATIENCE)[0][0].tolist() for future in futures] == [[7, 7]] * 199


def test_waiting_sample_fails_when_the_server_stops(local):
    server, replay = mounted(local, ferry.Replay(4))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(replay.sample, 1)
        wait_for_pending(server, "replay.sample", 1)
        server.stop(grace=0)
        assert isinstance(waiting.exception(), ferry.Unavailable)


def test_malformed_calls_get_errors_and_the_buffer_goes_on(local):
    _, replay = mounted(local, ferry.Replay(4))
    replay.add(np.ones(1000))
    for name, args in [
        ("add", ()),
        ("add", (1, 2, 3)),
        ("size", (1,)),
        ("sample", (-1,)),
        ("sample", ("many",)),
        ("sample", (1, "half")),
        ("take_new", (0,)),
        ("take_new", (1, -2)),
        ("take_new", (1, 2, 3)),
        ("update_priorities", ({}, {})),
    ]:
        with pytest.raises(ferry.InvalidArgument):
            replay._client.call(f"replay.{name}", args)
    with pytest.raises(ferry.ResourceExhausted, match="4 GiB"):
        replay.sample(2**20)
    replay._client["replay.add"](priority=2.0, item=np.ones(1000))
    assert replay.take_new()[1].tolist() == [1, 2]


def test_connected_buffer_pickles_and_takes_its_clients_defaults(local):
    import torch

    buffer = ferry.Replay(4)
    server, replay = mounted(local, buffer, tensors="torch")
    with pytest.raises(ferry.DeadlineExceeded):
        ferry.Replay.connect(local.client(server.address, timeout=BRIEF), "replay").sample(1)
    copy = pickle.loads(pickle.dumps(replay))
    copy.add(1)
    assert isinstance(copy.sample(1)[0], torch.Tensor)
    assert isinstance(copy.sample(1, tensors="numpy")[0], np.ndarray)
    assert repr(copy) == f"<tensorferry.Replay 'replay' at {server.address}>"
    with pytest.raises(TypeError, match="cannot pickle a local Replay"):
        pickle.dumps(buffer)
    assert list(inspect.signature(copy.add).parameters) == ["item", "priority", "timeout"]


def test_tensors_and_device_each_default_to_the_clients(local):
    import torch

    server, replay = mounted(local, ferry.Replay(4), tensors="torch", device="meta")
    replay.add(1)
    assert replay.sample(1, device="cpu")[0].device == torch.device("cpu")
    assert replay.sample(1, tensors="torch")[0].is_meta
    assert isinstance(replay.sample(1, tensors="numpy")[0], np.ndarray)
    implied = ferry.Replay.connect(local.client(server.address, device="meta"), "replay")
    assert implied.sample(1, tensors="torch")[0].is_meta


def test_misuse_of_mount_and_connect_is_explained(local, tmp_path):
    server = local.server()
    server.mount("replay", ferry.Replay(4))
    server.bind("fake.sample", lambda *_: "a joke")
    with pytest.raises(ferry.AlreadyExists):
        server.mount("replay", ferry.ModelStore())
    client = local.start(server)
    replay = ferry.Replay.connect(client, "replay")
    with pytest.raises(ferry.FailedPrecondition, match="before the server starts"):
        server.mount("late", ferry.Replay(4))
    with pytest.raises(ferry.FailedPrecondition, match="cannot save a connected replay buffer"):
        replay.save(tmp_path / "replay")
    with pytest.raises(ferry.FailedPrecondition, match="cannot mount a connected"):
        local.server().mount("again", replay)
    with pytest.raises(ferry.NotFound, match=r'"replay\.add"'):
        ferry.Replay.connect(client, "reply").add(1)
    with pytest.raises(ferry.FailedPrecondition, match="no replay buffer's method"):
        ferry.Replay.connect(client, "fake").sample(1)
    with pytest.raises(TypeError, match="client must be a Client"):
        ferry.Replay.connect(server.address, "replay")
    with pytest.raises(ferry.FailedPrecondition, match="not initialized"):
        len(ferry.Replay.__new__(ferry.Replay))


def test_forked_child_has_a_whole_buffer_and_ids_of_its_own(local):
    local.spawn(fork_while_a_thread_adds).finish()


def fork_while_a_thread_adds():
    replay = ferry.Replay(64)
    replay.add(np.zeros(50_000))
    is_done = threading.Event()

    def keep_adding():
        while not is_done.is_set():
            replay.add_batch(np.full((16, 50_000), float(replay.stats()["added"])))

    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(keep_adding)
        try:
            for _ in range(3):
                old_id = replay.sample(1)[1][0]
                if (pid := os.fork()) == 0:
                    items = replay.take_new(timeout=PATIENCE)[0]
                    replay.add(items[0])
                    is_apart = abs(replay.sample(1)[1][0] - old_id) > 2**20
                    os._exit(0 if is_apart and (items == items[:, :1]).all() else 1)
                assert os.waitpid(pid, 0)[1] == 0
        finally:
            is_done.set()
        adding.result()


def test_forked_children_draw_their_own_samples_unless_there_is_a_seed(local, tmp_path):
    local.spawn(sample_in_children, tmp_path / "replay").finish()


def sample_in_children(path):
    def count_different_samples(replay):
        reader, writer = os.pipe()
        for _ in range(2):
            if (pid := os.fork()) == 0:
                os.write(writer, replay.sample(16)[0].tobytes())
                os._exit(0)
            os.waitpid(pid, 0)
        return len({os.read(reader, 128), os.read(reader, 128), replay.sample(16)[0].tobytes()})

    unseeded, seeded = ferry.Replay(1000), ferry.Replay(1000, seed=0)
    for replay in (unseeded, seeded):
        replay.add_batch(np.arange(1000))
    unseeded.save(path)
    counts = map(count_different_samples, (unseeded, ferry.Replay.load(path), seeded))
    assert list(counts) == [3, 3, 1]


def test_memory_is_the_payload_and_little_more(local):
    local.spawn(fill_and_measure).finish()


def fill_and_measure():
    def resident():
        return psutil.Process().memory_info().rss

    batch = {"obs": np.ones((1000, 8), np.float32), "r": np.ones(1000)}
    ferry.Replay(1000).add_batch(batch)
    before = resident()
    replay = ferry.Replay(2_000_000)
    replay.add_batch(batch)
    assert resident() - before < 16 << 20
    for _ in range(5000):
        replay.add_batch(batch)
    assert 2_000_000 * 40 < resident() - before < 2_000_000 * (40 + 32)
    del replay
    assert resident() - before < 4 << 20
