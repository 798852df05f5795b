"""Writers, samplers and the server itself are killed at random, and no window is torn."""

import collections
import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import traceback

import numpy as np
import pytest
from support import PATIENCE, eventually, isolated

import tensorferry as ferry

LENGTH = 6
STRIDE = 2
STACK = 3


def episode_length(episode):
    return 1 + episode * 7 % 45


def frame(writer, episode, time):
    return np.repeat(np.stack([writer, episode, time], -1).astype(np.int32), 100, -1)


def check(sample):
    steps, mask, _, _ = sample
    writer, episode, start = (steps[key][:, :1] for key in ("writer", "episode", "time"))
    times = start + np.arange(LENGTH)
    assert (start % STRIDE == 0).all()
    assert (mask == (times < episode_length(episode))).all()
    assert (steps["time"] == times * mask).all()
    assert (steps["writer"] == writer * mask).all()
    assert (steps["episode"] == episode * mask).all()
    stacked = np.maximum(times[..., None] + np.arange(1 - STACK, 1), 0)
    frames = frame(*np.broadcast_arrays(writer[..., None], episode[..., None], stacked))
    assert (steps["frame"] == frames * mask[..., None, None]).all()


def write(replay, name):
    writer = replay.writer()
    for episode in itertools.count():
        with contextlib.suppress(ferry.DataLoss):
            for time in range(episode_length(episode)):
                step = {"writer": name, "episode": episode, "time": time}
                step["frame"] = frame(name, episode, time)
                while not attempt(writer.append, step, last=time + 1 == episode_length(episode)):
                    pass


def attempt(function, *args, **options):
    with contextlib.suppress(ferry.Unavailable):
        return [function(*args, **options)]
    return []


def learn(replay):
    while True:
        for sample in attempt(replay.sample, 8):
            check(sample)
            attempt(replay.update_priorities, sample[2], np.linspace(1, 2, 8))


def serve(address, path):
    replay = ferry.TrajectoryReplay.load(path)
    server = ferry.Server(address)
    server.mount("replay", replay)
    server.start()
    while not threading.Event().wait(0.005):
        replay.save(path)


def fork(function, *args):
    if pid := os.fork():
        return pid
    try:
        function(*args)
    finally:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize("link", ["shm"])
@isolated
def test_no_window_is_torn_by_kills_and_restarts_from_the_file(rig):
    path = rig.directory / "replay"
    address = f"unix:{rig.directory}/socket"
    ferry.TrajectoryReplay(
        3000, LENGTH, STRIDE, frame_stack={"frame": STACK}, samples_per_insert=2, slack=200
    ).save(path)
    replay = ferry.TrajectoryReplay.connect(rig.client(address, timeout=PATIENCE), "replay")
    names = itertools.count(1)
    writers = {}
    latest = collections.Counter()

    def start(role):
        if role == "server":
            return fork(serve, address, path)
        if role == "sampler":
            return fork(learn, replay)
        writers[role] = next(names)
        return fork(write, replay, writers[role])

    def wait_for_every_writer():
        """Each has to show a later episode than any that was seen of it."""
        before = latest.copy()

        def have_all_gone_on():
            for sample in attempt(replay.sample, 16):
                check(sample)
                for name, episode in zip(sample[0]["writer"], sample[0]["episode"], strict=True):
                    latest[name[0]] = max(latest[name[0]], episode[0])
            return all(latest[name] > before[name] for name in writers.values())

        eventually(have_all_gone_on)

    pids = {role: start(role) for role in ("server", "sampler", "first", "second")}
    victims = [*pids] * 3
    random.Random(0).shuffle(victims)
    for role in victims:
        wait_for_every_writer()
        kill(pids[role])
        pids[role] = start(role)
    wait_for_every_writer()
    for pid in reversed(pids.values()):
        kill(pid)
