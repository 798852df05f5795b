"""Prioritized replay of windows of steps, and its writers."""

import os
import weakref
from types import TracebackType
from typing import Any, NoReturn, Self

from tensorferry import _native
from tensorferry._base.closing import GRACE, Stage, at_exit, grace_after
from tensorferry._base.deadline import Deadline
from tensorferry._base.errors import Error
from tensorferry._base.log import logger
from tensorferry._base.options import Count
from tensorferry._replay.service import Buffer

_BRIEF = 0.25  # The seconds that Ctrl-C leaves a writer to close in.

_open_writers: "weakref.WeakSet[TrajectoryWriter]" = weakref.WeakSet()  # Of this process.
os.register_at_fork(after_in_child=_open_writers.clear)


class TrajectoryWriter(_native.TrajectoryWriter):
    """Appends steps to a `TrajectoryReplay`, whose `writer` makes it. It is for one thread.

    It sends a few steps at a time. One that is dropped or left open at exit is closed.
    """

    _pid: int | None = None  # The process that has yet to close it.

    def __init__(self, replay: "TrajectoryReplay", num_envs: Count | None = None) -> None:
        self._open(replay, num_envs)
        self._pid = os.getpid()
        _open_writers.add(self)

    def flush(self, timeout: float | None = None) -> None:
        """Returns once the buffer has every step. The episodes go on."""
        self._flush(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Ends the open episodes and flushes, without waiting for the rate limiter.

        After a failure it may be called again, and tries again.
        """
        self._pid = None  # Whatever happens, the caller is told.
        _open_writers.discard(self)
        self._close(timeout)

    def _close_or_log(self, timeout: float, when: str) -> None:
        try:
            self.close(timeout)
        except Error as error:
            logger.warning("%s, a trajectory writer's last steps may be lost: %s", when, error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:  # The block's own exception matters more.
            self._close_or_log(max(grace_after(kind), _BRIEF), f"after {kind.__name__}")

    def __del__(self) -> None:
        if self._pid is not None and self._pid == os.getpid():
            self._close_or_log(GRACE, "when it was dropped")

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle a writer; pickle its connected buffer, and make one there")


@at_exit(Stage.WRITERS)
def _close_writers() -> None:
    deadline = Deadline(GRACE)
    for writer in list(_open_writers):
        writer._close_or_log(deadline.left() or 0.0, "at exit")


class TrajectoryReplay(Buffer, _native.TrajectoryReplay):
    """Windows of consecutive steps, drawn with probability proportional to priority ** alpha.

        with replay.writer() as writer:
            writer.append({"obs": obs, "action": action, "reward": reward}, last=done)
        steps, mask, ids, weights = replay.sample(32)
        replay.update_priorities(ids, errors)

    A step is a nest of tensors and numbers, all like the first, and is stored once. A window never
    crosses an episode. The buffer is thread-safe. `Server.mount` serves it, and
    `TrajectoryReplay.connect` reaches it.

    Args:
        capacity: The most steps. Memory is taken as they come.
        length: The steps of a window.
        stride: A window starts at every `stride`-th step of an episode. At most `length`.
        frame_stack: Leaves that a sample gives with the frames before them, such as `{"obs": 4}`.
        compress: Whether writers compress the tensors that shrink.
        alpha: How much priorities count. With 0, all above 0 are equally likely.
        beta: How much the weights correct for that, where 1 is fully.
        min_size: The number of windows that `sample` waits for.
        seed: Makes the samples repeatable. Without it, each forked child draws its own.
        samples_per_insert: Holds sampled rows over inserted windows near this, as in `Replay`.
        slack: The rows that a side may be ahead.
    """

    def __init__(
        self,
        capacity: Count,
        length: Count,
        stride: Count = 1,
        *,
        frame_stack: object = None,
        compress: bool = True,
        alpha: float = _native.DEFAULT_REPLAY_ALPHA,
        beta: float = _native.DEFAULT_REPLAY_BETA,
        min_size: Count = 1,
        seed: int | None = None,
        samples_per_insert: float | None = None,
        slack: float | None = None,
    ) -> None:
        shared = (capacity, alpha, beta, min_size or 1, seed, samples_per_insert, slack)
        self._create(shared, length, stride, frame_stack, compress)

    def writer(self, num_envs: Count | None = None) -> TrajectoryWriter:
        """Makes a writer. With `num_envs`, all that it is given has a row for each environment."""
        return TrajectoryWriter(self, num_envs)

    def sample(
        self,
        batch_size: Count,
        *,
        beta: float | None = None,
        tensors: str | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> tuple[Any, Any, Any, Any]:
        """Draws windows, with replacement, and returns their steps, mask, ids and weights.

        The leaves of the steps are (batch_size, length, ...). The mask is (batch_size, length), and
        false where an episode has ended; the steps are zeros there. The rest is as in
        `Replay.sample`.
        """
        return self._sample(batch_size, beta, self._converter(tensors, device), timeout)

    def stats(self, timeout: float | None = None) -> dict[str, Any]:
        """Describes the buffer. "steps" and "capacity" count steps, and "size" windows."""
        return self._stats(timeout)
