"""A trajectory replay beside a model in plain Python, through random lives."""

import contextlib
import itertools
import random

import numpy as np
import pytest
from support import PATIENCE

import tensorferry as ferry

FRAME = 300  # Bytes, so that runs of four or more are compressed and shorter ones are not.


def step_of(serial):
    """No two steps are alike, and none is zeros."""
    frame = np.full(FRAME, serial % 251 + 1, np.uint8)
    frame[:4] = np.array([serial], np.uint32).view(np.uint8)
    return {"serial": np.int64(serial), "obs": {"frame": frame}, "half": np.float32(serial / 2)}


def stacked(steps):
    frames = np.stack([step["obs"]["frame"] for step in steps])
    columns = {key: np.array([step[key] for step in steps]) for key in ("serial", "half")}
    return {"obs": {"frame": frames}, **columns}


class Model:
    def __init__(self, length, stride, frames):
        self.length, self.stride, self.frames = length, stride, frames
        self.episodes = []  # Lists of serials.
        self.ended = set()  # Their first serials.
        self.frame = {}  # By serial.

    def windows(self):
        """Maps each window's first serial to its episode and start."""
        return {
            episode[start]: (episode, start)
            for episode in self.episodes
            for start in range(0, len(episode), self.stride)
            if episode[0] in self.ended or start + self.length <= len(episode)
        }

    def check(self, replay):
        """Draws every window, checks it, and returns the first serials."""
        count = len(replay)
        if count == 0:
            return set()
        # Each has an equal mass, which holds a whole stratum.
        steps, mask, ids, _ = replay.sample(2 * count, timeout=PATIENCE)
        windows = self.windows()
        _, rows = np.unique(ids, return_index=True)
        for row in rows:
            episode, start = windows[steps["serial"][row, 0]]
            own = episode[start : start + self.length]
            padded = np.array(own + [0] * (self.length - len(own)))
            assert mask[row].tolist() == (padded > 0).tolist()
            assert steps["serial"][row].tolist() == padded.tolist()
            assert steps["half"][row].tolist() == (padded / 2).tolist()
            expected = np.zeros((self.length, self.frames or 1, FRAME), np.uint8)
            for at, back in itertools.product(range(len(own)), range(self.frames or 1)):
                expected[at, -1 - back] = self.frame[episode[max(start + at - back, 0)]]
            assert np.array_equal(
                steps["obs"]["frame"][row], expected if self.frames else expected[:, 0]
            )
        firsts = {int(serial) for serial in steps["serial"][rows, 0]}
        assert len(firsts) == len(rows) == count
        return firsts


class Actor:
    def __init__(self, replay, num_envs):
        self.writer, self.num_envs = replay.writer(num_envs), num_envs
        self.episodes = [[] for _ in range(num_envs or 1)]

    def act(self, model, serials, lasts):
        steps = [step_of(next(serials)) for _ in self.episodes]
        if self.num_envs:
            self.writer.append(stacked(steps), last=np.array(lasts[: self.num_envs]))
        else:
            self.writer.append(steps[0], last=lasts[0])
        for env, (step, last) in enumerate(zip(steps, lasts, strict=False)):
            episode = self.episodes[env]
            if not episode:
                model.episodes.append(episode)
            episode.append(int(step["serial"]))
            model.frame[episode[-1]] = step["obs"]["frame"]
            if last:
                model.ended.add(episode[0])
                self.episodes[env] = []

    def close(self, model):
        self.writer.close()
        model.ended.update(episode[0] for episode in self.episodes if episode)


def live(seed, reach, path):
    rng = random.Random(seed)
    length = rng.choice([1, 2, 3, 5, 8, 21])
    stride, frames = rng.randint(1, length), rng.choice([None, 1, 2, 4, 9])
    evicts = seed % 2 == 1
    capacity = length + 8 + rng.choice([0, 30, 150]) if evicts else 10_000
    local = ferry.TrajectoryReplay(
        capacity,
        length,
        stride,
        frame_stack=frames and {"obs": {"frame": frames}},
        compress=rng.random() < 0.8,
        seed=seed,
    )
    replay = reach(local)
    model = Model(length, stride, frames)
    serials = itertools.count(1)
    ending = rng.choice([0, 0.02, 0.3])
    actors = [Actor(replay, rng.choice([None, 1, 3])) for _ in range(rng.randint(1, 3))]

    def check():
        for actor in actors:
            actor.writer.flush()
        stats, held, windows = replay.stats(), model.check(replay), model.windows()
        assert stats["added"] == len(windows)
        assert stats["steps"] <= capacity
        if not evicts:
            assert held == windows.keys()
            assert stats["steps"] == len(model.frame)
        for first in held:  # The oldest leave first.
            episode, start = windows[first]
            assert all(later in held for later in episode[start::stride] if later in windows)
        return held

    for _ in range(8):
        actor = rng.choice(actors)
        for _ in range(rng.choice([1, 7, 40])):
            actor.act(model, serials, [rng.random() < ending for _ in range(3)])
        if rng.random() < 0.2:
            actor.close(model)
            actors[actors.index(actor)] = Actor(replay, rng.choice([None, 2]))
        if rng.random() < 0.3:
            check()
    held = check()
    local.save(path)
    assert model.check(ferry.TrajectoryReplay.load(path)) == held
    for actor in actors:
        actor.close(model)
    check()
    covered = {s for episode, at in model.windows().values() for s in episode[at : at + length]}
    assert covered == model.frame.keys()


@pytest.mark.parametrize("seeds", [range(0, 40), range(40, 80)])
def test_every_window_is_true_and_none_is_missing(seeds, tmp_path):
    for seed in seeds:
        with named(seed):
            live(seed, lambda replay: replay, tmp_path / "replay.ferry")


def test_the_same_through_a_server(local, tmp_path):
    def reach(replay):
        server = local.server()
        server.mount("replay", replay)
        return ferry.TrajectoryReplay.connect(local.start(server), "replay")

    for seed in range(100, 116):
        with named(seed):
            live(seed, reach, tmp_path / "replay.ferry")


@contextlib.contextmanager
def named(seed):
    try:
        yield
    except Exception as error:
        error.add_note(f"with the seed {seed}")
        raise
