"""Ending on SIGTERM as on Ctrl-C."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


class Terminated(BaseException):
    """To SIGTERM what `KeyboardInterrupt` is to SIGINT."""


@contextlib.contextmanager
def raising_on_sigterm() -> Iterator[None]:
    """Has SIGTERM raise `Terminated` in a block of the main thread."""
    pid = os.getpid()

    def terminate(*_: object) -> None:
        if os.getpid() == pid:
            raise Terminated
        signal.signal(signal.SIGTERM, previous)  # A forked child is not serving.
        signal.raise_signal(signal.SIGTERM)

    # Only the main thread may set a handler, and one from outside Python could not be put back.
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return
    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
