"""The thread that runs done callbacks and passes the library's log to `logging`.

It starts when a process first calls or serves, and again in a forked child that does.
"""

import itertools
import os
import select
import threading
from collections.abc import Callable

from tensorferry import _native
from tensorferry._base.closing import Stage, at_exit
from tensorferry._base.log import logger


class _Courier:
    def __init__(self) -> None:
        self.mailbox = _native.Mailbox()
        self._tickets = itertools.count()
        self._actions: dict[int, Callable[[], object]] = {}
        threading.Thread(target=self._run, name="tensorferry-courier", daemon=True).start()
        self.mailbox.receive_log()

    def when_done(self, future: _native.Future, action: Callable[[], object]) -> None:
        ticket = next(self._tickets)
        self._actions[ticket] = action
        future._subscribe(self.mailbox, ticket)

    def deliver(self) -> None:
        for notice in self.mailbox.drain():
            try:
                if isinstance(notice, tuple):
                    logger.log(notice[0], "%s", notice[1])
                else:
                    self._actions.pop(notice)()
            except BaseException:
                logger.exception("a callback raised")

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self.mailbox, select.POLLIN)
        while self.mailbox.fileno() >= 0:
            poller.poll()
            self.deliver()


_courier: _Courier | None = None
# Reentrant, because a signal handler or a finalizer may make a call while the thread starts.
_lock = threading.RLock()


def start() -> _Courier:
    """Returns this process's courier, which it starts if there is none."""
    global _courier
    with _lock:
        if _courier is None:
            _courier = _Courier()
        return _courier


def _forget_in_child() -> None:
    global _courier, _lock
    if _courier is not None:
        _courier.mailbox.close()
    _courier = None
    _lock = threading.RLock()


@at_exit(Stage.COURIER)
def _deliver_at_exit() -> None:
    if _courier is not None:
        _courier.deliver()


os.register_at_fork(after_in_child=_forget_in_child)
