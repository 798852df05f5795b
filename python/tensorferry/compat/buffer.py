"""The `buffer` module that comes with postman: prioritized replay, and versions of a model."""

import collections
import operator
import threading
from collections.abc import Sequence
from typing import Any

import torch

import tensorferry as ferry
from tensorferry.compat import nest

__all__ = ["Future", "ModelQueue", "NestPrioritizedReplay"]


class Future:
    """What `add_batch_async` returns."""

    def get(self) -> None:
        """Returns at once, since the items are in the buffer already."""


class NestPrioritizedReplay:
    """A `tensorferry.Replay` whose items go in and come out one by one, as nests of torch tensors.

    Every item must be like the first in structure, dtypes and shapes. `prefetch` has no effect.
    Priorities refer to the calling thread's last sample, or to the last of all if that thread has
    never sampled.
    """

    def __init__(
        self, capacity: int, seed: int, alpha: float, beta: float, prefetch: int = 0
    ) -> None:
        self._replay = ferry.Replay(capacity, alpha=alpha, beta=beta, seed=seed)
        # Each is a list of the sample's ids, which is emptied when it gets its priorities.
        self._last_sample: list[torch.Tensor] = []
        self._thread = threading.local()

    def add_one(self, item: object, priority: object) -> None:
        """Copies an item in. The oldest leaves if the buffer is full."""
        self._replay.add(nest.map(torch.as_tensor, item), priority)

    def add_batch(self, items: Sequence[object], priorities: Any) -> None:
        """Copies a tuple or list of items in, all or none, with a priority for each."""
        if not isinstance(items, tuple | list):
            raise TypeError(f"items must be a tuple or a list of nests, not {type(items).__name__}")
        if len(items) != len(priorities):
            raise ferry.InvalidArgument(
                f"{len(items)} items came with {len(priorities)} priorities"
            )
        if items:
            self._replay.add_batch(nest.map_many(_stack, *items), priorities)

    def add_batch_async(self, items: Sequence[object], priorities: Any) -> Future:
        """Like `add_batch`. The items are in the buffer on return, and a refusal is raised here."""
        self.add_batch(items, priorities)
        return Future()

    def size(self) -> int:
        """The number of items in the buffer."""
        return len(self._replay)

    def num_add(self) -> int:
        """The number of items that were ever added."""
        return int(self._replay.stats()["added"])

    def get_new_content(self) -> tuple[int, tuple[Any, ...], torch.Tensor]:
        """Removes what came since the last call: (count, items, float32 priorities as given)."""
        items, priorities = self._replay.take_new(tensors="torch")
        return len(priorities), _unstack(items, len(priorities)), priorities.float()

    def sample(
        self, batch_size: int, device: object = "cpu", *, timeout: float | None = None
    ) -> tuple[tuple[Any, ...], torch.Tensor]:
        """Draws items, and returns them with their weights on `device`. Waits while it is empty."""
        items, ids, weights = self._replay.sample(
            batch_size, tensors="torch", device=device, timeout=timeout
        )
        self._last_sample = self._thread.last_sample = [ids]
        return _unstack(items, batch_size), weights

    def update_priority(self, priorities: object) -> None:
        """Gives new priorities to the items of the last sample that are still in the buffer."""
        sample = self._own_sample()
        if not sample:
            raise ferry.FailedPrecondition("no sample is waiting for its priorities")
        self._replay.update_priorities(sample[0], priorities)
        sample.clear()

    def keep_priority(self) -> None:
        """Leaves the priorities of the last sample as they are."""
        self._own_sample().clear()

    def _own_sample(self) -> list[torch.Tensor]:
        return getattr(self._thread, "last_sample", self._last_sample)


class ModelQueue:
    """Numbered versions of any Python object, for the threads of one process. Nothing is copied.

    The queue lets go of a replaced version once everyone who got it has released it.
    """

    def __init__(self, model: object = None) -> None:
        # Reentrant, because dropping a model can run any code.
        self._lock = threading.RLock()
        self._latest = -1
        self._models: dict[int, object] = {}
        self._holders: collections.Counter[int] = collections.Counter()
        if model is not None:
            self.update_model(model)

    def get_model(self) -> tuple[int, Any]:
        """The latest version's id, counted from 0, and its model. Release the id after use."""
        with self._lock:
            if self._latest < 0:
                raise ferry.FailedPrecondition("there is no model yet; call update_model() first")
            self._holders[self._latest] += 1
            return self._latest, self._models[self._latest]

    def release_model(self, id: int) -> None:
        """Ends one `get_model`."""
        id = operator.index(id)  # Over postman it comes as a tensor, which hashes by identity.
        with self._lock:
            if not self._holders[id]:
                raise ferry.InvalidArgument(f"nobody holds the model with the id {id!r}")
            self._holders[id] -= 1
            self._drop_if_unused(id)

    def update_model(self, model: object) -> None:
        """Makes `model` the latest version."""
        with self._lock:
            self._latest += 1
            self._models[self._latest] = model
            self._drop_if_unused(self._latest - 1)

    def _drop_if_unused(self, id: int) -> None:
        if id != self._latest and not self._holders[id]:
            self._holders.pop(id, None)
            self._models.pop(id, None)


def _stack(leaves: list[object]) -> torch.Tensor:
    tensors = [torch.as_tensor(leaf) for leaf in leaves]
    first = tensors[0]
    for index, other in enumerate(tensors):
        # torch.stack would cast.
        if (other.dtype, other.shape) != (first.dtype, first.shape):
            raise ferry.InvalidArgument(
                f"items[{index}] has {other.dtype}{list(other.shape)} "
                f"where items[0] has {first.dtype}{list(first.shape)}"
            )
    return torch.stack(tensors)


def _unstack(items: object, count: int) -> tuple[Any, ...]:
    def row(index: int) -> Any:
        return nest.map(lambda leaf: leaf[index], items)

    return tuple(row(index) for index in range(count))
