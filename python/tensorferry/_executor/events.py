"""How the events of an executor, which arise under the library's lock, reach its `trace=`."""

import collections
import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from tensorferry import _native
from tensorferry._base.errors import Code
from tensorferry._base.log import logger


class TraceEvent(NamedTuple):
    """An operation that has ended, as an `Executor` tells its `trace`.

    Attributes:
        operation: Such as "put", "call", "apply", "select", "get", "dispose" or "compile".
        detail: The op of an "apply", the method of a "call", or "".
        ref: The number of the value that it made or named, as in a Ref's repr, or 0.
        code: How it ended.
        duration: The seconds since it arrived, with its wait for inputs.
    """

    operation: str
    detail: str
    ref: int
    code: Code
    duration: float


class TraceDispatcher:
    """Delivers one executor's events: on a thread of its own, and whenever it is asked to."""

    def __init__(self, trace: Callable[[TraceEvent], object]) -> None:
        self.wake_fd = os.eventfd(0, os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self.wake_fd).atexit = False
        self._trace = trace
        self._events: collections.deque[tuple[str, str, int, int, float]] = collections.deque()
        self._is_stopped = False
        self._owner_pid = os.getpid()
        # Reentrant, because `trace` may use a session.
        self._lock = threading.RLock()

    def start(self, core: _native.Executor) -> None:
        self._core = core
        threading.Thread(target=self._run, name="tensorferry-trace", daemon=True).start()

    def stop(self) -> None:
        """Ends the thread, once the executor is closed. Never waits."""
        self._is_stopped = True
        os.eventfd_write(self.wake_fd, 1)

    def deliver(self) -> None:
        """Returns once `trace` has been told of all that has ended so far."""
        if self._owner_pid != os.getpid():
            return
        with self._lock:
            events, dropped = self._core.drain()
            self._events.extend(events)
            if dropped:
                logger.warning("trace fell behind the executor, and missed %d operations", dropped)
            while self._events:
                operation, detail, ref, code, duration = self._events.popleft()
                try:
                    self._trace(TraceEvent(operation, detail, ref, Code(code), duration))
                except Exception:
                    logger.exception("trace raised")

    def _run(self) -> None:
        is_last = False
        while not is_last:
            os.eventfd_read(self.wake_fd)
            is_last = self._is_stopped
            self.deliver()
