"""Prioritized buffers behind one interface: ours, and each peer at its best settings."""

import logging
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

import tensorferry as ferry
from bench.links.ours import connect
from bench.replay.items import Batch, Items
from bench.work import Floats

ALPHA, BETA = 0.6, 0.4


class Buffer(ABC):
    """Is pickled to the process that opens and uses it."""

    # Adds one item, with the highest priority so far.
    add: Callable[[Any], object]
    # Takes ids and priorities.
    update: Callable[[Any, Any], object]

    @abstractmethod
    def open(self, items: Items, capacity: int) -> None:
        """Starts afresh, with no items."""

    @abstractmethod
    def add_batch(self, batch: Batch, priorities: Floats) -> None: ...

    @abstractmethod
    def sample(self, count: int) -> tuple[Any, ...]:
        """The items, their ids and their weights."""

    def convert(self, value: Any) -> Any:
        """Turns an item or an array into what the buffer takes best, off the clock."""
        return value


class Ours(Buffer):
    def open(self, items: Items, capacity: int) -> None:
        self.use(ferry.Replay(capacity, alpha=ALPHA, beta=BETA, seed=0))

    def use(self, replay: ferry.Replay) -> None:
        self.replay = replay
        self.add, self.update = replay.add, replay.update_priorities

    def add_batch(self, batch: Batch, priorities: Floats) -> None:
        self.replay.add_batch(batch, priorities)

    def sample(self, count: int) -> tuple[Any, ...]:
        return self.replay.sample(count)


class Remote(Ours):
    """The buffer of `loads.serve`, which must be empty and of the same capacity."""

    def __init__(self, address: str) -> None:
        self._address = address

    def open(self, items: Items, capacity: int) -> None:
        self.use(ferry.Replay.connect(connect(self._address), "replay"))


class Cpprb(Buffer):
    def open(self, items: Items, capacity: int) -> None:
        import cpprb  # type: ignore[import-not-found]

        fields = {
            key: {"shape": rows.shape[1:] or 1, "dtype": rows.dtype}
            for key, rows in items.span(0, 1).items()
        }
        self._buffer = cpprb.PrioritizedReplayBuffer(capacity, fields, alpha=ALPHA, eps=1e-8)
        add = self._buffer.add
        self.add, self.update = lambda item: add(**item), self._buffer.update_priorities

    def add_batch(self, batch: Batch, priorities: Floats) -> None:
        self._buffer.add(**batch, priorities=priorities)

    def sample(self, count: int) -> tuple[Any, ...]:
        sample = self._buffer.sample(count, BETA)
        return sample, sample["indexes"], sample["weights"]


class TorchRl(Buffer):
    """Preallocated tensors, its C++ sum tree, and TensorDicts, which are faster than dicts."""

    def open(self, items: Items, capacity: int) -> None:
        # Its locks are named semaphores, which another process removes once this one is killed.
        os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"
        import torch  # noqa: F401 (loads the libraries that TorchRL's extension needs)

        # Its wheel was built for another torch, and lacks two autograd functions that no buffer
        # calls. Python would otherwise demand them all when it loads the extension.
        sys.setdlopenflags(os.RTLD_LAZY)
        from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

        logging.getLogger("torchrl").setLevel(logging.WARNING)
        storage = LazyTensorStorage(capacity)
        self._buffer = PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=storage)
        self.add, self.update = self._buffer.add, self._buffer.update_priority

    def add_batch(self, batch: Batch, priorities: Floats) -> None:
        self.update(self._buffer.extend(self.convert(batch)), self.convert(priorities))

    def sample(self, count: int) -> tuple[Any, ...]:
        items, info = self._buffer.sample(count, return_info=True)
        return items, info["index"], info["priority_weight"]

    def convert(self, value: Any) -> Any:
        import torch
        from tensordict import TensorDict

        if isinstance(value, np.ndarray):
            return torch.from_numpy(value)
        fields = {key: torch.from_numpy(array) for key, array in value.items()}
        return TensorDict(fields, batch_size=value["serial"].shape)
