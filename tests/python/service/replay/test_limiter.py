"""The rate limiter of both replay buffers. The C tests have its arithmetic."""

import contextlib
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from time import sleep

import numpy as np
import pytest
from support import BRIEF, HERE, PATIENCE, eventually

import tensorferry as ferry
from service.replay.kinds import fill


@pytest.fixture(params=["here", "mounted"])
def reach(request, local):
    """Gives a buffer itself, or what stands for it."""

    def connect(replay):
        server = local.server()
        server.mount("replay", replay)
        return type(replay).connect(local.start(server), "replay")

    return connect if request.param == "mounted" else lambda replay: replay


@pytest.mark.parametrize(
    ("ratio", "batch_size", "slack"), [(4, 32, None), (0.5, 1, 0), (2, 200, 1), (30, 7, 0.5)]
)
def test_ratio_holds_between_threads(kind, reach, ratio, batch_size, slack):
    inserts, min_size = 300, 10
    replay = reach(kind.create(500, min_size=min_size, samples_per_insert=ratio, slack=slack))
    allowed = 4 * batch_size if slack is None else slack
    lump = 32  # The most windows that a writer sends at once.
    is_drawn = threading.Event()

    def write():
        with kind.inserter(replay) as insert:
            while not is_drawn.is_set():
                insert(0)

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            for _ in range(int(inserts * ratio / batch_size)):
                replay.sample(batch_size, timeout=PATIENCE)
                stats = replay.stats()
                lead = (stats["added"] - min_size) * ratio - stats["sampled"]
                assert -allowed - batch_size <= lead <= allowed + lump * ratio
        finally:
            is_drawn.set()
            while not writing.done():
                with pytest.raises(ferry.DeadlineExceeded):
                    while True:
                        replay.sample(batch_size, timeout=BRIEF)
        writing.result()


@pytest.mark.parametrize("slack", [None, 0])
def test_one_thread_that_keeps_the_ratio_never_waits_for_itself(kind, reach, slack):
    replay = reach(kind.create(100, min_size=1, samples_per_insert=2, slack=slack))
    fill(kind, replay, {0: 1})
    with kind.inserter(replay) as insert:
        for number in range(80):
            insert(number)
            replay.sample(2, timeout=PATIENCE)
    assert (replay.stats()["added"], replay.stats()["sampled"]) == (81, 160)


@pytest.mark.parametrize("num_envs", [None, 5])
def test_writer_holds_back_no_window_that_a_sample_waits_for(reach, num_envs):
    envs = num_envs or 1
    replay = reach(ferry.TrajectoryReplay(10_000, 4, min_size=envs, samples_per_insert=1, slack=0))
    with replay.writer(num_envs) as writer:
        for time in range(70):
            writer.append(np.full((envs, 300), time, np.int32), timeout=PATIENCE)
            if time > 3:
                replay.sample(envs, timeout=PATIENCE)
    assert replay.stats()["sampled"] == 66 * envs


def test_closing_a_writer_does_not_wait_for_samples(reach):
    replay = reach(ferry.TrajectoryReplay(1000, 1, samples_per_insert=1, slack=0))
    writer = replay.writer()
    taken = 0
    while taken < 500 and not replay.stats()["insert_wait_seconds"]:
        try:
            writer.append(taken, timeout=BRIEF)
            taken += 1
        except ferry.DeadlineExceeded:
            pass
    assert taken < 500
    writer.close(timeout=PATIENCE)
    assert (len(replay), replay.stats()["waiting"]) == (taken, None)


def test_stats_say_which_side_waits_and_for_how_long(reach):
    replay = reach(ferry.Replay(10, samples_per_insert=2, slack=0))
    replay.add_batch(np.arange(2))
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(replay.add, 2, timeout=PATIENCE)
        eventually(lambda: replay.stats()["waiting"] == "inserts")
        eventually(lambda: replay.stats()["insert_wait_seconds"] > 0)
        assert replay.stats()["sample_wait_seconds"] == 0
        replay.sample(9)
        adding.result()
        waited = replay.stats()["insert_wait_seconds"]
        sampling = pool.submit(replay.sample, 1, timeout=PATIENCE)
        eventually(lambda: replay.stats()["waiting"] == "samples")
        replay.add_batch(np.arange(3))
        sampling.result()
    stats = replay.stats()
    assert stats["sample_wait_seconds"] > 0
    assert (stats["waiting"], stats["insert_wait_seconds"]) == (None, waited)
    assert (stats["sampled"], stats["samples_per_insert"], stats["slack"]) == (10, 2, 0)


def test_add_that_gives_up_names_the_limiter_and_adds_nothing():
    replay = ferry.Replay(10, samples_per_insert=1, slack=0)
    replay.add_batch(np.arange(2))
    with pytest.raises(ferry.DeadlineExceeded, match="samples to catch up with samples_per_insert"):
        replay.add(2, timeout=BRIEF)
    assert (len(replay), replay.stats()["waiting"]) == (2, None)


@pytest.mark.parametrize("change", ["take", "update"])
def test_waiting_add_goes_on_once_samples_need_it(reach, change):
    replay = reach(ferry.Replay(10, samples_per_insert=100, slack=0))
    replay.add_batch(np.arange(2))
    _, ids, _ = replay.sample(2)
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(replay.add, 2, timeout=PATIENCE)
        eventually(lambda: replay.stats()["waiting"] == "inserts")
        replay.take_new() if change == "take" else replay.update_priorities(ids, [0, 0])
        adding.result()
    assert replay.sample(1)[0].tolist() == [2]


def test_client_that_leaves_no_longer_counts_as_waiting(local):
    replay = ferry.Replay(10)
    server = local.server()
    server.mount("replay", replay)
    client = local.start(server)
    future = client["replay.sample"].submit(1)
    eventually(lambda: replay.stats()["waiting"] == "samples")
    future.cancel()
    eventually(lambda: replay.stats()["waiting"] is None)


def test_writer_for_each_episode_does_not_pass_the_limiter_by_closing(reach):
    replay = reach(ferry.TrajectoryReplay(100, 2, 2, samples_per_insert=1, slack=2))

    def play(timeout):
        with replay.writer() as writer:
            writer.append(0, timeout=timeout)

    for _ in range(4):
        play(PATIENCE)
    with pytest.raises(ferry.DeadlineExceeded):
        play(BRIEF)
    assert len(replay) == 4
    replay.sample(1)
    play(PATIENCE)
    assert len(replay) == 5


def test_writer_that_was_held_up_for_long_still_waits_for_its_server_to_return(local):
    replay = ferry.TrajectoryReplay(10, 1, samples_per_insert=1, slack=0)
    server = local.server()
    server.mount("replay", replay)
    server.start()
    client = local.client(server.address, connect_timeout=BRIEF)

    def is_connected():
        with contextlib.suppress(ferry.Unavailable):
            return client.methods()

    eventually(is_connected)
    writer = ferry.TrajectoryReplay.connect(client, "replay").writer()
    for number in range(3):
        writer.append(number)
    with pytest.raises(ferry.DeadlineExceeded, match="until samples catch up"):
        writer.flush(timeout=BRIEF)
    eventually(lambda: replay.stats()["waiting"] == "inserts")
    with ThreadPoolExecutor() as pool:
        flushing = pool.submit(writer.flush)
        sleep(2 * BRIEF)
        server.stop(grace=0)
        with pytest.raises(ferry.Unavailable, match="within connect_timeout"):
            flushing.result()
    successor = local.server(server.address)
    successor.mount("replay", replay)
    successor.start()
    eventually(is_connected)
    writer.close()
    assert sorted(replay.sample(3)[0].flat) == [0, 1, 2]


def test_limiter_comes_back_from_a_file(kind, tmp_path):
    replay = fill(kind, kind.create(10, samples_per_insert=1.5), {1: 1, 2: 1})
    replay.sample(3)
    replay.save(tmp_path / "replay")
    loaded = kind.type.load(tmp_path / "replay").stats()
    assert [loaded[key] for key in ("samples_per_insert", "slack", "sampled")] == [1.5, 12, 3]


def test_stored_file_with_a_limiter_opens():
    """It had three items and a sample of four."""
    replay = ferry.Replay.load(HERE / "data/replay-limited-v2.ferry")
    stats = replay.stats()
    assert [stats[key] for key in ("samples_per_insert", "slack", "sampled")] == [1.5, 0.5, 4]
    with pytest.raises(ferry.DeadlineExceeded, match="inserts to catch up"):
        replay.sample(1, timeout=0)
    assert replay.take_new()[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"samples_per_insert": 0}, "samples_per_insert must be finite and above 0"),
        ({"samples_per_insert": math.nan}, "samples_per_insert must be finite"),
        ({"samples_per_insert": math.inf}, "samples_per_insert must be finite"),
        ({"samples_per_insert": "4"}, "samples_per_insert must be a number"),
        ({"samples_per_insert": 1, "slack": -1}, "slack must be finite and not negative"),
        ({"slack": 5}, "slack needs samples_per_insert"),
    ],
)
def test_bad_option_is_named(kind, options, words):
    with pytest.raises((ferry.InvalidArgument, TypeError), match=words):
        kind.create(10, **options)
