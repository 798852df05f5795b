"""The thread that runs done callbacks and passes the library's log to `logging`.

It starts when a process first calls or serves, and again in a forked child that does.
"""

import collections
import itertools
import os
import select
import threading
from collections.abc import Callable

from tensorferry import _native
from tensorferry._base.closing import Stage, at_exit
from tensorferry._base.log import logger

_FLUSH_TIMEOUT = 1.0  # A callback may be stuck, or wait for the thread that flushes.

# The states that handlers keep, by the library's keys. A negative ticket says to forget one.
states: dict[int, object] = {}


class _CallbackThread:
    def __init__(self) -> None:
        self.notices = _native.NoticeQueue()
        self._tickets = itertools.count()
        self._actions: dict[int, Callable[[], object]] = {}
        self._flushes: collections.deque[threading.Event] = collections.deque()
        self._thread = threading.Thread(target=self._run, name="tensorferry-callbacks", daemon=True)
        self._thread.start()
        self.notices.receive_log()

    def when_done(self, future: _native.Future, action: Callable[[], object]) -> None:
        ticket = next(self._tickets)
        self._actions[ticket] = action
        future._subscribe(self.notices, ticket)

    def deliver(self) -> None:
        for notice in self.notices.drain():
            try:
                if isinstance(notice, tuple):
                    logger.log(notice[0], "%s", notice[1])
                elif notice < 0:
                    states.pop(-notice, None)
                else:
                    self._actions.pop(notice)()
            except BaseException:
                logger.exception("a callback raised")

    def flush(self) -> None:
        if threading.current_thread() is not self._thread:
            flushed = threading.Event()
            self._flushes.append(flushed)
            os.eventfd_write(self.notices.fileno(), 1)
            flushed.wait(_FLUSH_TIMEOUT)

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self.notices, select.POLLIN)
        while self.notices.fileno() >= 0:
            if not self._flushes:
                poller.poll()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            self.deliver()
            for flushed in flushes:
                flushed.set()


_instance: _CallbackThread | None = None
# Reentrant, because a signal handler or a finalizer may make a call while the thread starts.
_lock = threading.RLock()


def start() -> _CallbackThread:
    """Returns this process's thread, which it starts if there is none."""
    global _instance
    with _lock:
        if _instance is None:
            _instance = _CallbackThread()
        return _instance


def flush() -> None:
    """Waits a moment for the lines that were logged, and the callbacks that are due, by now."""
    if _instance is not None:
        _instance.flush()


def _forget_in_child() -> None:
    global _instance, _lock
    if _instance is not None:
        _instance.notices.close()
    _instance = None
    _lock = threading.RLock()


@at_exit(Stage.CALLBACKS)
def _deliver_at_exit() -> None:
    if _instance is not None:
        _instance.flush()  # The thread may have taken notices that it has yet to deliver.
        _instance.deliver()


os.register_at_fork(after_in_child=_forget_in_child)
