"""One timeout for several waits."""

import time
from typing import overload

from tensorferry import _native


class Deadline:
    """Counts down from `timeout`, or from `default` in its place. None is no limit."""

    def __init__(self, timeout: float | None, default: float | None = None) -> None:
        timeout = default if timeout is None else timeout
        self._end = None
        if timeout is not None:
            self._end = time.monotonic() + _native.check_seconds(timeout, "timeout")

    @overload
    def left(self) -> float | None: ...
    @overload
    def left(self, unlimited: float) -> float: ...
    def left(self, unlimited: float | None = None) -> float | None:
        """The seconds that remain, or `unlimited` if there is no limit."""
        return unlimited if self._end is None else max(self._end - time.monotonic(), 0.0)

    def extended(self, seconds: float) -> "Deadline":
        """One that runs out so much later, even if this one has already."""
        later = Deadline(None)
        later._end = None if self._end is None else self._end + seconds
        return later

    def is_over(self) -> bool:
        return self._end is not None and time.monotonic() >= self._end


UNLIMITED = Deadline(None)
