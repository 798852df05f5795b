"""What goes into a buffer. An item follows from its serial number, so a sample can be checked."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.work import WrongResult, same

Serials = NDArray[np.int64]
Batch = dict[str, NDArray[Any]]


class Items(ABC):
    @abstractmethod
    def batch(self, serials: Serials) -> Batch:
        """The items, stacked. Their field "serial" holds `serials`."""

    def span(self, start: int, count: int) -> Batch:
        return self.batch(np.arange(start, start + count))

    def singles(self, start: int, count: int) -> list[Batch]:
        batch = self.span(start, count)
        return [{key: rows[row, ...] for key, rows in batch.items()} for row in range(count)]

    @property
    def size_bytes(self) -> int:
        return sum(rows.nbytes for rows in self.span(0, 1).values())

    def check(self, sample: Any, count: int) -> Serials:
        """Returns the serial numbers of a sample, which must have `count` whole items."""
        serials: Serials = np.asarray(sample["serial"]).reshape(count)
        for key, expected in self.batch(serials).items():
            if not same(expected, np.asarray(sample[key]).reshape(expected.shape)):
                raise WrongResult(f"a sample's {key!r} is not what was added")
        return serials


class Transitions(Items):
    """Five fields of 77 bytes in all."""

    def batch(self, serials: Serials) -> Batch:
        obs = (serials[:, None] + np.arange(8)).astype(np.float32)
        return {
            "obs": obs,
            "serial": serials,
            "reward": (serials % 7).astype(np.float32),
            "next_obs": -obs,
            "done": serials % 3 == 0,
        }


class Frames(Items):
    """An Atari observation, uint8[84, 84, 4]."""

    def batch(self, serials: Serials) -> Batch:
        pattern = np.random.default_rng(0).integers(256, size=(84, 84, 4), dtype=np.uint8)
        return {"frame": pattern + serials.astype(np.uint8)[:, None, None, None], "serial": serials}
