"""A queue of rollouts between producers and consumers."""

import threading
import weakref
from types import TracebackType
from typing import Any, Literal

from tensorferry import _native
from tensorferry._base.errors import FailedPrecondition, InvalidArgument
from tensorferry._base.options import Count
from tensorferry._replay.service import Buffer
from tensorferry._server.collating import pack_collating


class Rollouts:
    """What one `get` took. A `with` block gives the rollouts, and removes them if it ends well.

    Attributes:
        versions: The version of each rollout, or None where it has none.
    """

    def __init__(
        self,
        rollouts: Any,
        versions: list[int | None],
        delivery: _native.Delivery,
        unsettled: "weakref.WeakSet[Rollouts]",
    ) -> None:
        self.versions = versions
        self._rollouts = rollouts
        self._delivery = delivery
        self._unsettled = unsettled
        unsettled.add(self)

    def __enter__(self) -> Any:
        if self not in self._unsettled:
            raise FailedPrecondition("these rollouts' block has ended; call get() again")
        return self._rollouts

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._unsettled.discard(self)
        self._rollouts = None
        if kind is None:
            self._delivery.confirm()
        else:
            self._delivery.give_back()


class _Consumer(threading.local):
    """Each thread is a consumer, which must not wait for rollouts that it holds itself."""

    def __init__(self) -> None:
        self.unsettled: weakref.WeakSet[Rollouts] = weakref.WeakSet()


_consumer = _Consumer()


class RolloutQueue(Buffer, _native.RolloutQueue):
    """A bounded queue of any values, which come again if their consumer fails.

        queue.put({"tokens": tokens, "reward": 1.0}, version=version)
        with queue.get(8, min_version=version - 2) as rollouts:
            train(rollouts)

    It is thread-safe. `Server.mount` serves it, and `RolloutQueue.connect` reaches it.

    Args:
        capacity: The number of rollouts at which `put` waits. Those in a `with` block do not count.
        max_bytes: Their size at which it waits too. A single larger rollout is refused.
    """

    def __init__(
        self, capacity: Count, *, max_bytes: Count = _native.DEFAULT_ROLLOUT_BYTES
    ) -> None:
        self._create(capacity, max_bytes)

    def get(
        self,
        count: Count = 1,
        *,
        min_version: int | None = None,
        collate: Literal["list", "stack"] = "list",
        pad: object = None,
        tensors: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> Rollouts:
        """Waits for `count` rollouts, and takes the oldest for a `with` block.

        They leave for good when the block ends without an error. Otherwise they come again, as they
        do if this process dies or drops the result. There are fewer only if the queue is full or
        closed. Once a closed queue is drained, it raises `QueueClosed`.

        Args:
            count: How many to take.
            min_version: Rollouts of lower versions are dropped, and counted in "stale".
            collate: "list" gives a list of them, and "stack" one with a new first axis.
            pad: For "stack", a fill value or a nest of them shaped like a rollout. Tensors that
                have one may differ in their first axis.
            tensors: "numpy" (the default), "torch" or "jax".
            device: Where the tensors go, such as "cuda". It implies torch in place of NumPy.
            timeout: The seconds after which it gives up with `DeadlineExceeded`.
        """
        if collate not in ("list", "stack"):
            raise InvalidArgument(f'collate must be "list" or "stack", not {collate!r}')
        if pad is not None and collate != "stack":
            raise InvalidArgument('pad is for stacked rollouts, so it needs collate="stack"')
        if pad is not None:
            pad = pack_collating(pad=pad)["pad"]
        unsettled = _consumer.unsettled
        converter = self._converter(tensors, device)
        (rollouts, versions), delivery = self._get(
            count, min_version, bool(unsettled), collate == "stack", pad, converter, timeout
        )
        return Rollouts(rollouts, versions, delivery, unsettled)

    def close(self, timeout: float | None = None) -> None:
        """Ends the queue for all: puts raise `QueueClosed`, and so do gets once it is drained."""
        self._close(timeout)

    def stats(self, timeout: float | None = None) -> dict[str, Any]:
        """Describes the queue.

        It has "size", "capacity", "bytes", "max_bytes", "added" (ever), "sampled" (used for good),
        "held" (by consumers), "stale" (dropped), "closed", the side that is "waiting", and
        "insert_wait_seconds" and "sample_wait_seconds".
        """
        return self._stats(timeout)

    def __len__(self) -> int:
        size: int = self.stats()["size"]
        return size
