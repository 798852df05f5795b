"""One timeout for several waits."""

import time
from typing import overload

from tensorferry import _native


class Patience:
    """Counts down from `timeout`, or from `default` in its place. None is no limit."""

    def __init__(self, timeout: float | None, default: float | None = None) -> None:
        timeout = default if timeout is None else timeout
        self._deadline = None
        if timeout is not None:
            self._deadline = time.monotonic() + _native.check_seconds(timeout, "timeout")

    @overload
    def left(self) -> float | None: ...
    @overload
    def left(self, unlimited: float) -> float: ...
    def left(self, unlimited: float | None = None) -> float | None:
        """The seconds that remain, or `unlimited` if there is no limit."""
        return unlimited if self._deadline is None else max(self._deadline - time.monotonic(), 0.0)

    def extended(self, seconds: float) -> "Patience":
        """One that runs out so much later, even if this one has already."""
        later = Patience(None)
        later._deadline = None if self._deadline is None else self._deadline + seconds
        return later

    def is_over(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline


UNLIMITED = Patience(None)
