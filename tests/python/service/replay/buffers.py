"""Items and buffers that the tests of replay share."""

import numpy as np

import tensorferry as ferry


def mounted(rig, replay, **options):
    server = rig.server()
    server.mount("replay", replay)
    return server, ferry.Replay.connect(rig.start(server, **options), "replay")


def step(number):
    return {
        "obs": np.full((2, 3), number, np.float32),
        "extra": (np.int16(number), number % 2 == 0),
    }


def steps(numbers):
    numbers = np.array(numbers)
    obs = np.repeat(numbers, 6).reshape(-1, 2, 3).astype(np.float32)
    return {"obs": obs, "extra": (numbers.astype(np.int16), numbers % 2 == 0)}


def ids_by_item(replay):
    """For a buffer of ints whose priorities are all alike."""
    items, ids, _ = replay.sample(4 * len(replay))
    return dict(zip(items.tolist(), ids.tolist(), strict=True))
