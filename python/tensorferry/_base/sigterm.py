"""Ending on SIGTERM as on Ctrl-C."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_replaced: list[Any] = []  # The handlers that the open blocks will put back, outermost first.
_forking = threading.local()


class Terminated(BaseException):
    """To SIGTERM what `KeyboardInterrupt` is to SIGINT."""


@contextlib.contextmanager
def raising_on_sigterm() -> Iterator[None]:
    """Has SIGTERM raise `Terminated` in a block of the main thread, but not in a forked child."""
    # Only the main thread may set a handler, and one from outside Python could not be put back.
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return
    _replaced.append(previous)
    signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        _replaced.pop()


def _terminate(*_: object) -> None:
    raise Terminated


def _hold() -> None:
    """Python forgets a signal that its handler got during the fork, so it has to wait."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if _replaced else [])


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_in_child() -> None:
    if signal.getsignal(signal.SIGTERM) is _terminate:
        signal.signal(signal.SIGTERM, _replaced[0])
    _release()


os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_restore_in_child)
