"""One timeout for several waits."""

import copy
import math
import threading
import time

from tensorferry import _native


class Deadline:
    """Counts down from `timeout`, or from `default` in its place. None is no limit."""

    def __init__(self, timeout: float | None, default: float | None = None) -> None:
        timeout = default if timeout is None else timeout
        seconds = math.inf if timeout is None else _native.check_seconds(timeout, "timeout")
        self._end = time.monotonic() + seconds
        self._is_given = timeout is not None

    def left(self) -> float | None:
        """What to pass on as `timeout=`: the seconds that remain, or None if none were given."""
        return max(self._end - time.monotonic(), 0.0) if self._is_given else None

    def cap(self, seconds: float = math.inf) -> float:
        """`seconds`, or what remains if that is less. Never more than `threading` can wait."""
        return min(seconds, max(self._end - time.monotonic(), 0.0), threading.TIMEOUT_MAX)

    def extended(self, seconds: float) -> "Deadline":
        """One that runs out so much later, even if this one has already."""
        later = copy.copy(self)
        later._end += seconds
        return later

    def is_finite(self) -> bool:
        return self._end < math.inf

    def is_over(self) -> bool:
        return time.monotonic() >= self._end


UNLIMITED = Deadline(None)
