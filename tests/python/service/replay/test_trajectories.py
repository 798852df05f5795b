"""The trajectory replay and its writers, which behave the same here and through a server."""

import gc
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import BRIEF, HERE, PATIENCE, Child, Rig, assert_same, eventually, isolated

import tensorferry as ferry


@pytest.fixture(params=["local", "shm"])
def make(request):
    """Makes a buffer, and returns it or what stands for it."""
    if request.param == "local":
        yield ferry.TrajectoryReplay
        return
    with Rig(request.param) as rig:
        yield lambda *args, **options: mounted(rig, ferry.TrajectoryReplay(*args, **options))[1]


def mounted(rig, replay, address=None):
    server = rig.server(address)
    server.mount("replay", replay)
    return server, ferry.TrajectoryReplay.connect(rig.start(server), "replay")


def write(replay, steps, **options):
    with replay.writer() as writer:
        for step in steps:
            writer.append(step, **options)


def windows(replay):
    """All the windows of a buffer of ints whose priorities are alike, without their padding."""
    steps, mask, _, _ = replay.sample(4 * len(replay))
    return sorted({tuple(row[keep].tolist()) for row, keep in zip(steps, mask, strict=True)})


def frame(number):
    pixels = np.zeros((84, 84), np.uint8)
    pixels[number % 84] = number % 200 + 1
    return pixels


def test_sample_has_steps_mask_ids_and_weights(make):
    replay = make(100, 3, 2)
    steps = [{"x": np.full(2, n, np.int16), "on": True, "task": "a", "r": n} for n in range(1, 5)]
    write(replay, steps)
    steps, mask, ids, weights = replay.sample(2)
    numbers = np.array([[1, 2, 3], [3, 4, 0]])
    x = np.stack([numbers, numbers], -1).astype(np.int16)
    assert_same(steps, {"x": x, "on": numbers > 0, "task": "a", "r": numbers})
    assert_same(mask, numbers > 0)
    assert_same(weights, np.ones(2, np.float32))
    assert (ids.dtype, len(set(ids))) == (np.int64, 2)
    assert replay.stats().items() >= {"size": 2, "steps": 4, "length": 3, "stride": 2}.items()


def test_window_is_there_once_it_is_whole(make):
    replay = make(100, 3)
    with replay.writer() as writer:
        for number in (1, 2):
            writer.append(number)
        writer.flush()
        assert (len(replay), replay.stats()["steps"]) == (0, 2)
        with pytest.raises(ferry.DeadlineExceeded):
            replay.sample(1, timeout=BRIEF)
        writer.append(3)
        writer.flush()
        assert windows(replay) == [(1, 2, 3)]
    assert windows(replay) == [(1, 2, 3), (2, 3), (3,)]
    writer.close()
    with pytest.raises(ferry.FailedPrecondition, match="this writer is closed"):
        writer.append(4)


def test_sample_waits_for_min_size_windows(make):
    replay = make(100, 2, 2, min_size=3)
    write(replay, range(4))
    with pytest.raises(ferry.DeadlineExceeded):
        replay.sample(1, timeout=BRIEF)
    with ThreadPoolExecutor() as pool:
        sample = pool.submit(replay.sample, 3, timeout=PATIENCE)
        write(replay, [4, 5])
        assert sample.result()[0].tolist() == [[0, 1], [2, 3], [4, 5]]


def test_min_size_that_the_capacity_cannot_hold_at_once_is_lowered_with_a_warning(caplog):
    replay = ferry.TrajectoryReplay(40, 10, min_size=40)
    with replay.writer() as writer:
        for number in range(200):
            writer.append(number)
        assert replay.sample(1, timeout=PATIENCE)[0][0, 0] >= 150
        assert replay.stats()["min_size"] <= len(replay) < 40
    eventually(lambda: "fewer windows than its min_size of 40" in caplog.text)


def test_one_thread_can_sample_as_soon_as_it_has_written_min_size_windows(make):
    replay = make(1000, 3, min_size=5)
    with replay.writer() as writer:
        for number in range(7):
            writer.append(number)
        assert replay.sample(5, timeout=PATIENCE)[0][:, 0].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("writer_count", [1, 6])
def test_one_thread_can_drive_writers_and_sample_at_the_ratio(make, writer_count):
    replay = make(1000, 1, min_size=48, samples_per_insert=2, slack=40)
    writers = [replay.writer() for _ in range(writer_count)]
    for number in range(1, 301):
        writers[number % writer_count].append(number, timeout=PATIENCE)
        if number >= 48:
            replay.sample(2, timeout=PATIENCE)
    for writer in writers:
        writer.close()
    assert replay.stats()["sampled"] == 2 * 253


def test_window_has_the_highest_priority_of_its_steps(make):
    replay = make(100, 4, 2, alpha=1, beta=1)
    with replay.writer() as writer:
        for number, priority in enumerate([1, 2, None, 0.5, 8, 0, None, 0, 0, 0]):
            writer.append(number, priority=priority)
    steps, _, ids, weights = replay.sample(18)
    assert steps[:, 0].tolist() == [0] * 2 + [2] * 8 + [4] * 8
    assert weights.tolist() == [1] * 2 + [0.25] * 16
    assert replay.update_priorities(ids[[0, 2]], [0, 0]) == 2
    write(replay, [100])  # Without one, it has the highest so far.
    assert replay.sample(4)[0][:, 0].tolist() == [4, 4, 100, 100]


@pytest.mark.parametrize(
    "last",
    [[False, True], (0, 1), np.array([0.0, 1.0]), np.array([[False], [True]]), [np.False_, True]],
)
def test_each_environment_has_its_own_end_and_priority(last):
    replay = ferry.TrajectoryReplay(100, 2, 2, alpha=1)
    with replay.writer(num_envs=2) as writer:
        writer.append(np.array([1, 10]), last=last, priority=[1, 0])
        writer.append(np.array([2, 20]), priority=np.float32(1))
    assert (len(replay), windows(replay)) == (3, [(1, 2), (20,)])


@pytest.mark.parametrize(
    ("stack", "shapes"),
    [
        (2, [(2,), (2, 3), (2,)]),
        ({"obs": np.int32(2)}, [(2,), (2, 3), ()]),
        ({"obs": {1: 1}, "r": 3}, [(), (1, 3), (3,)]),
        ({}, [(), (3,), ()]),
    ],
)
def test_frame_stack_names_leaves_or_whole_parts(stack, shapes):
    replay = ferry.TrajectoryReplay(100, 5, frame_stack=stack)
    write(replay, [{"obs": (1, np.ones(3)), "r": 0.5}])
    steps = replay.sample(7)[0]
    assert [leaf.shape for leaf in (*steps["obs"], steps["r"])] == [(7, 5, *s) for s in shapes]


def test_ints_and_floats_mix_without_rounding(make):
    replay = make(100, 2, 2)
    write(replay, [1, 2**24 + 1])
    assert_same(replay.sample(1)[0], np.array([[1, 2**24 + 1]]))
    write(replay, [3, 0.5])
    assert_same(replay.sample(2)[0], np.array([[1, 2**24 + 1], [3, 0.5]]))
    with pytest.raises(ferry.InvalidArgument, match="step has the int 9007199254740993, which"):
        write(replay, [2**53 + 1])


def test_writer_whose_float_would_round_anothers_int_is_told(make):
    replay = make(100, 1)
    with replay.writer() as writer:
        writer.append(1)
        writer.flush()
        write(replay, [2**53 + 1])
        writer.append(0.5)
        with pytest.raises(ferry.DataLoss, match="would round"):
            writer.flush()
        writer.append(2)
    assert windows(replay) == [(1,), (2,), (2**53 + 1,)]


GOOD = {"x": np.zeros(2, np.float32)}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            {"step": {"x": np.zeros(3, np.float32)}},
            r'step\["x"\] must be float32\[2\] as in the fi',
        ),
        ({"step": {"y": np.zeros(2, np.float32)}}, 'step must be a map with the key.* "x"'),
        ({"step": GOOD, "priority": -1}, "priority must be finite and not negative, not -1"),
        ({"step": GOOD, "priority": float("nan")}, "priority must be finite"),
        ({"step": GOOD, "priority": [1, 2]}, "priority must be a number, not a list"),
        ({"step": GOOD, "priority": "high"}, "priority must be real numbers"),
        ({"step": GOOD, "last": "no"}, "last must be a bool, not"),
        ({"step": GOOD, "last": 0.7}, "last must be a bool, not"),
        ({"step": GOOD, "last": np.zeros(2, bool)}, r"last must be a bool, not bool\[2\]"),
    ],
)
def test_bad_step_is_refused_at_once_and_changes_nothing(make, arguments, cause):
    replay = make(100, 2, 2)
    with replay.writer() as first, replay.writer() as second:
        first.append(GOOD)
        for writer in (first, second):
            with pytest.raises(ferry.InvalidArgument, match=cause):
                writer.append(**arguments)
        first.append(GOOD)
    assert (replay.stats()["steps"], replay.sample(2)[1].tolist()) == (2, [[True, True]] * 2)


def test_refused_first_step_decides_nothing(make):
    replay = make(100, 1, frame_stack={"obs": 1})
    with replay.writer(2) as writer:
        for step, cause in [
            ({"ob": np.zeros(2)}, r'frame_stack\["obs"\] names nothing in a step'),
            ({"obs": np.zeros(3)}, "a row for each of 2 environments, not 3 rows"),
            ({"obs": 1.0}, r'step\["obs"\] must be a tensor with a row for each environment'),
            ({"obs": np.array(["a", "b"])}, "which a replay buffer cannot hold"),
        ]:
            with pytest.raises(ferry.InvalidArgument, match=cause):
                writer.append(step)
        writer.append({"obs": np.array([True, True])})
    assert_same(replay.sample(1)[0], {"obs": np.ones((1, 1, 1), bool)})


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((100, 4, 5), {}, "stride must be from 1 to the length of 4"),
        ((100, 4, 0), {}, "stride must be"),
        ((100, 0), {}, "length must be"),
        ((5, 4), {"frame_stack": 3}, "capacity counts steps, and must be at least the 6"),
        ((100, 4), {"frame_stack": {"obs": 0}}, r'frame_stack\["obs"\] must be an int from 1'),
        ((100, 4), {"frame_stack": ["obs"]}, "frame_stack must be an int from 1 to 1024, or a map"),
        ((100, 4, 4), {"min_size": 26}, "min_size counts windows, and must be at most the 25"),
    ],
)
def test_bad_options_are_refused(arguments, options, cause):
    with pytest.raises(ferry.InvalidArgument, match=cause):
        ferry.TrajectoryReplay(*arguments, **options)


def test_sample_over_the_limit_is_refused(make):
    replay = make(100, 80, frame_stack=4)
    write(replay, [frame(0)])
    with pytest.raises(ferry.ResourceExhausted, match="over the limit"):
        replay.sample(2000)


def test_only_what_shrinks_is_compressed(make):
    frames = [frame(number) for number in range(64)]
    noise = np.random.default_rng(0).integers(0, 256, (64, 84, 84), np.uint8)
    for steps, compress, least, most in [
        (frames, True, 0, 100),
        (frames, False, 7056, 7100),
        (noise, True, 7056, 7100),
    ]:
        replay = make(1000, 64, 64, compress=compress)
        write(replay, steps)
        assert least <= replay.stats()["bytes"] / 64 <= most
        assert np.array_equal(replay.sample(1)[0][0], steps)


def test_sample_that_several_threads_unpack_is_right(make):
    replay = make(1000, 6, frame_stack=2)
    write(replay, map(frame, range(84)))
    steps, mask, _, _ = replay.sample(168)
    frames = np.stack([frame(number) for number in range(84)])
    numbers = np.arange(168)[:, None, None] // 2 + np.arange(6)[:, None] + [-1, 0]
    assert np.array_equal(mask, numbers[..., 1] < 84)
    assert np.array_equal(steps, frames[numbers.clip(0, 83)] * mask[..., None, None, None])


def test_idle_writer_pins_nothing_and_misses_no_window(make):
    replay = make(64, 8, 4, frame_stack=2)
    with replay.writer() as idle:
        for number in range(1, 11):
            idle.append(number)
        idle.flush()
        write(replay, range(1000, 1200))
        steps, mask, _, _ = replay.sample(64)
        # Only the rest of the oldest window's first run is held beside the windows.
        assert 0 <= replay.stats()["steps"] - len(np.unique(steps[mask])) < 4
        for number in (11, 12):
            idle.append(number)
        idle.flush()
        assert [[n - 1, n] for n in range(5, 13)] in replay.sample(64)[0].tolist()


def test_writer_whose_server_restarted_raises_once_and_starts_anew(local, tmp_path):
    first = ferry.TrajectoryReplay(100, 3, 3)
    server, replay = mounted(local, first)
    with replay.writer() as writer:
        for number in range(1, 5):
            writer.append(number)
        writer.flush()
        old_ids = replay.sample(1)[2]
        first.save(tmp_path / "replay")
        server.stop(grace=0)
        mounted(local, ferry.TrajectoryReplay.load(tmp_path / "replay"), server.address)
        writer.append(5)
        with pytest.raises(ferry.DataLoss, match="was restarted"):
            writer.flush()
        for number in (6, 7):
            writer.append(number)
    assert windows(replay) == [(1, 2, 3), (6, 7)]
    assert replay.update_priorities(old_ids, [2]) == 1


def test_writer_goes_on_where_only_its_connection_broke(local):
    buffer = ferry.TrajectoryReplay(100, 3, 3)
    server, replay = mounted(local, buffer)
    with replay.writer() as writer:
        writer.append(1)
        writer.flush()
        server.stop(grace=0)
        writer.append(2)
        with pytest.raises(ferry.DeadlineExceeded):
            writer.flush(timeout=BRIEF)
        mounted(local, buffer, server.address)
        writer.append(3)
    assert windows(buffer) == [(1, 2, 3)]


def test_dropped_writer_is_closed(make):
    replay = make(100, 3, 3)
    replay.writer().append(1)
    gc.collect()
    assert windows(replay) == [(1,)]


def leave_a_writer_open(address):
    leave_a_writer_open.writer = ferry.TrajectoryReplay.connect(
        ferry.Client(address), "replay"
    ).writer()
    leave_a_writer_open.writer.append(1)
    if os.fork() == 0:
        with pytest.raises(ferry.FailedPrecondition, match="make a new one after a fork"):
            leave_a_writer_open.writer.append(2)
        return
    assert os.wait()[1] == 0


def test_exit_closes_a_writer_and_a_forked_child_leaves_it_alone(local):
    server, replay = mounted(local, ferry.TrajectoryReplay(100, 3, 3))
    with Child.of(leave_a_writer_open, server.address) as child:
        child.finish()
        assert child.errors == ""
    assert (windows(replay), len(replay)) == ([(1,)], 1)


def test_block_that_raises_keeps_its_exception_and_logs_a_loss(local, caplog):
    server, replay = mounted(local, ferry.TrajectoryReplay(100, 3))
    with pytest.raises(KeyboardInterrupt), replay.writer() as w:
        w.append(1)
        server.stop(grace=0)
        raise KeyboardInterrupt
    assert "after KeyboardInterrupt, a trajectory writer's last steps may be lost" in caplog.text


def test_connected_buffer_pickles_and_a_writer_does_not(local):
    _, replay = mounted(local, ferry.TrajectoryReplay(100, 1))
    write(pickle.loads(pickle.dumps(replay)), [7])
    assert windows(replay) == [(7,)]
    with pytest.raises(TypeError, match="cannot pickle a writer"):
        pickle.dumps(replay.writer())
    with pytest.raises(ferry.FailedPrecondition, match="cannot save a connected"):
        replay.save("never")


def test_loaded_buffer_draws_what_the_saved_one_would(tmp_path):
    replay = ferry.TrajectoryReplay(50, 4, 2, frame_stack={"obs": 2}, alpha=0.9, min_size=2)
    replay.save(tmp_path / "empty")
    assert ferry.TrajectoryReplay.load(tmp_path / "empty").stats() == replay.stats()
    with replay.writer() as writer:
        for n in range(90):
            writer.append({"obs": frame(n), "r": n if n < 70 else 0.5}, n % 13 == 0, n % 5)
    replay.save(tmp_path / "full")
    loaded = ferry.TrajectoryReplay.load(tmp_path / "full")
    assert loaded.stats() == replay.stats()
    assert_same(loaded.sample(40), replay.sample(40))


def test_saves_while_a_writer_goes_on_are_whole(tmp_path):
    replay = ferry.TrajectoryReplay(500, 5)
    stop = threading.Event()

    def count():
        with replay.writer() as writer:
            number = 0
            while not stop.is_set():
                writer.append(np.full(9000, number := number + 1))

    with ThreadPoolExecutor() as pool:
        counting = pool.submit(count)
        try:
            eventually(lambda: len(replay) > 0)
            for _ in range(2):
                replay.save(tmp_path / "replay")
                steps = ferry.TrajectoryReplay.load(tmp_path / "replay").sample(20)[0]
                assert (steps - steps[:, :1, :1] == np.arange(5)[:, None]).all()
        finally:
            stop.set()
        counting.result()


def test_damaged_or_foreign_file_is_refused(tmp_path):
    stored = (HERE / "data" / "trajectories-v2.ferry").read_bytes()
    for damaged in (stored[:-40], stored[:200] + b"\xff" + stored[201:]):
        (tmp_path / "bad").write_bytes(damaged)
        with pytest.raises(ferry.DataLoss):
            ferry.TrajectoryReplay.load(tmp_path / "bad")
    with pytest.raises(ferry.InvalidArgument, match=r"read it with Replay\.load"):
        ferry.TrajectoryReplay.load(HERE / "data" / "replay-v2.ferry")


def test_stored_file_opens():
    """It had steps 1 to 7 as one episode with their numbers as priorities, and then step 8."""
    replay = ferry.TrajectoryReplay.load(HERE / "data" / "trajectories-v2.ferry")
    expected = {"size": 4, "steps": 8, "capacity": 1000, "length": 4, "stride": 3, "alpha": 1}
    assert replay.stats().items() >= expected.items()
    steps, mask, ids, weights = replay.sample(25, beta=1)
    _, rows, counts = np.unique(ids, return_index=True, return_counts=True)
    assert counts.tolist() == [4, 7, 7, 7]
    np.testing.assert_allclose(weights[rows], [1, 4 / 7, 4 / 7, 4 / 7])
    assert mask[rows].sum(1).tolist() == [4, 4, 1, 1]
    assert steps["reward"][rows[:2]].tolist() == [[1, 2, 3, 4], [4, 0.5, 0.5, 0.5]]
    assert np.array_equal(steps["obs"][rows[1]], [[frame(n - 1), frame(n)] for n in range(4, 8)])
    assert np.array_equal(steps["obs"][rows[3], 0], [frame(8), frame(8)])
    assert (steps["env"], steps["on"].tolist()) == ("a", mask.tolist())


@pytest.mark.parametrize("link", ["shm"])
@isolated
def test_memory_stays_flat_through_endless_episodes_and_idle_writers(rig):
    replay = mounted(rig, ferry.TrajectoryReplay(2000, 20, 5, frame_stack=4))[1]
    noise = np.random.default_rng(0).integers(0, 256, (8, 1000), np.uint8)
    sizes, idle = [], []
    with replay.writer(8) as endless:
        for _ in range(25):
            for _ in range(250):
                endless.append(noise := np.roll(noise, 1) ^ noise[::-1] + 1)
            idle.append(replay.writer())
            idle[-1].append(noise[0])
            idle[-1].flush()
            replay.sample(8)
            assert replay.stats()["steps"] <= 2000
            sizes.append(psutil.Process().memory_info().rss - psutil.Process().memory_info().shared)
    assert sizes[-1] - sizes[4] < 8 << 20  # 40 MB went through.
