"""Prioritized replay."""

from typing import Any

from tensorferry import _native
from tensorferry._base.options import Count
from tensorferry._replay.service import Buffer


class Replay(Buffer, _native.Replay):
    """A ring of items that are drawn with probability proportional to priority ** alpha.

        replay.add({"obs": obs, "reward": 1.0})
        items, ids, weights = replay.sample(256)
        replay.update_priorities(ids, abs(errors))

    An item is a nest of tensors and numbers, and all are like the first in structure, dtypes and
    shapes. The buffer is thread-safe. `Server.mount` serves it, and `Replay.connect` reaches it.

    Args:
        capacity: The most items. Memory is taken as they come.
        alpha: How much priorities count. With 0, all above 0 are equally likely.
        beta: How much the weights correct for that, where 1 is fully.
        min_size: The number of items that `sample` waits for.
        seed: Makes the samples repeatable. Without it, each forked child draws its own.
        samples_per_insert: Holds sampled rows over added items near this, by making the side that
            is ahead wait. The first `min_size` items do not count.
        slack: The rows that a side may be ahead. By default four times the largest sample.
    """

    def __init__(
        self,
        capacity: Count,
        *,
        alpha: float = _native.DEFAULT_REPLAY_ALPHA,
        beta: float = _native.DEFAULT_REPLAY_BETA,
        min_size: Count = 1,
        seed: int | None = None,
        samples_per_insert: float | None = None,
        slack: float | None = None,
    ) -> None:
        self._create(capacity, alpha, beta, min_size or 1, seed, samples_per_insert, slack)

    def sample(
        self,
        batch_size: Count,
        *,
        beta: float | None = None,
        tensors: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> tuple[Any, Any, Any]:
        """Draws items, with replacement, and returns them stacked, their ids and their weights.

        It waits for `min_size` items and a priority above 0. The ids are int64. The weights are
        float32, (n * P) ** -beta over the batch's largest.

        Args:
            batch_size: How many to draw.
            beta: Replaces the buffer's for this sample.
            tensors: "numpy" (the default), "torch" or "jax".
            device: Where all three go, such as "cuda". It implies torch in place of NumPy.
            timeout: The seconds after which it gives up with `DeadlineExceeded`.
        """
        return self._sample(batch_size, beta, self._converter(tensors, device), timeout)

    def take_new(
        self,
        max_items: Count | None = None,
        *,
        tensors: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> tuple[Any, Any]:
        """Removes what came since the last take, and returns it stacked, with its priorities.

        The oldest come first, and the pair suits `add_batch`. It does not wait for items: there
        may be 0 rows, or None before the first add. Past `max_items`, or from a connected buffer
        1 GiB or the client's `max_message_bytes`, the rest stay for the next take. The other
        arguments are those of `sample`. A take that fails or is interrupted leaves its items in the
        buffer, and so does a taker that dies before it has them.
        """
        return self._take_new(max_items, self._converter(tensors, device), timeout)

    def stats(self, timeout: float | None = None) -> dict[str, Any]:
        """Describes the buffer.

        It has "size", "capacity", "added" and "sampled" (ever), "item_bytes", "highest_priority"
        (so far) and the options but `seed`. "waiting" is "inserts", "samples" or None, and
        "insert_wait_seconds" and "sample_wait_seconds" are the time that each side has waited.
        """
        return self._stats(timeout)
