"""The steps that buffers are given, and the check of a sample. Peers' environments import this."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.work import WrongResult

Columns = dict[str, NDArray[Any]]

GAME, EPISODES, FRAME_SKIP, SIDE = "ms_pacman", 16, 4, 84
SMALL_STEPS, SMALL_EPISODE = 10_000, 200


@dataclass(frozen=True)
class Windows:
    length: int
    stride: int


class Tape:
    """Whole episodes that are played again and again. A step's "serial" is its place here."""

    def __init__(self, columns: Columns, last: NDArray[np.bool_]) -> None:
        self.columns = columns | {"serial": np.arange(len(last))}
        self.last = last

    def steps(self) -> Iterator[tuple[dict[str, Any], bool]]:
        steps = [
            ({key: column[index] for key, column in self.columns.items()}, bool(last))
            for index, last in enumerate(self.last)
        ]
        while True:
            yield from steps

    def check(self, sample: Any, mask: Any, count: int, length: int) -> None:
        """Each window has to be a run of one episode. A `mask` of None is true everywhere."""
        serials = np.asarray(sample["serial"])
        if serials.shape != (count, length):
            raise WrongResult(f"the sample has the shape {serials.shape}")
        mask = np.ones(serials.shape, bool) if mask is None else mask
        goes_on = mask[:, :-1] & ~self.last[serials[:, :-1]]
        if not mask[:, 0].all() or (goes_on != mask[:, 1:]).any():
            raise WrongResult("a window does not end with its episode")
        expected = (serials[:, :1] + np.arange(length))[mask]
        for key, column in self.columns.items():
            if not np.array_equal(np.asarray(sample[key])[mask], column[expected]):
                raise WrongResult(f"a window's {key} are not those of consecutive steps")


def small_tape() -> Tape:
    """Steps of 88 bytes, as from a MuJoCo task."""
    random = np.random.default_rng(0)
    columns: Columns = {
        "obs": random.random((SMALL_STEPS, 17), np.float32),
        "action": random.integers(6, size=SMALL_STEPS),
        "reward": random.random(SMALL_STEPS, np.float32),
    }
    return Tape(columns, np.arange(1, SMALL_STEPS + 1) % SMALL_EPISODE == 0)


def load_game(path: Path) -> Tape:
    columns = dict(np.load(path))
    last = columns.pop("last")
    return Tape(columns, last)


def averaging(size: int) -> NDArray[np.float32]:
    """The matrix that shrinks an axis to SIDE, by the mean over each new pixel's area."""
    pixels = np.repeat(np.eye(size, dtype=np.float32), SIDE, axis=0)
    shrinking: NDArray[np.float32] = pixels.reshape(SIDE, size, size).mean(axis=1)
    return shrinking


def record_game(folder: Path) -> Path:
    """Plays at random, unless that was done before. Frames are prepared as for DQN."""
    path = folder / f"{GAME}.npz"
    if path.exists():
        return path
    import ale_py
    from ale_py import roms

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    game, random = ale_py.ALEInterface(), np.random.default_rng(0)
    game.setInt("random_seed", 0)
    game.loadROM(str(roms.get_rom_path(GAME)))
    actions = game.getMinimalActionSet()
    rows, columns = map(averaging, game.getScreenDims())
    steps = []
    for _ in range(EPISODES):
        game.reset_game()
        while not game.game_over():
            action = random.integers(len(actions))
            reward = sum(game.act(actions[action]) for _ in range(FRAME_SKIP - 1))
            before = game.getScreenGrayscale()
            reward += game.act(actions[action])
            screen = np.maximum(before, game.getScreenGrayscale())
            frame = (rows @ screen @ columns.T).round().astype(np.uint8)
            steps.append((frame, action, np.float32(reward), game.game_over()))
    obs, chosen, rewards, last = map(np.array, zip(*steps, strict=True))
    folder.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft.npz")
    np.savez(draft, obs=obs, action=chosen, reward=rewards, last=last)
    return draft.replace(path)
