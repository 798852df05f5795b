"""Ending on SIGTERM as on Ctrl-C."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any

from tensorferry import _native

_replaced: list[Any] = []  # The handlers that the open blocks will put back, outermost first.
_replaced_fds: list[int] = []  # The same for Python's wake-up descriptor.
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


@contextlib.contextmanager
def stopping_on_sigterm(listener: _native.Listener, grace: float) -> Iterator[None]:
    """As `raising_on_sigterm`, and the server stops even while a handler keeps the GIL for ever."""
    with raising_on_sigterm(), contextlib.ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) is _terminate:
            reader, writer = socket.socketpair()
            stack.enter_context(writer).setblocking(True)
            threading.Thread(
                target=_watch,
                args=(listener, reader, grace),
                name="tensorferry-sigterm",
                daemon=True,
            ).start()
            stack.callback(_end_watch, writer, os.getpid())
            writer.recv(1)
            writer.setblocking(False)
            _replaced_fds.append(signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False))
        yield


def _watch(listener: _native.Listener, reader: socket.socket, grace: float) -> None:
    with reader:
        reader.setblocking(True)
        listener.stop_on_sigterm(reader.fileno(), grace)


def _end_watch(writer: socket.socket, owner_pid: int) -> None:
    if _replaced_fds:
        signal.set_wakeup_fd(_replaced_fds.pop())
    # Closing would not end the stream while a forked child has a copy.
    if os.getpid() == owner_pid:
        writer.shutdown(socket.SHUT_WR)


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
    if _replaced_fds:
        signal.set_wakeup_fd(_replaced_fds[0])
        _replaced_fds.clear()
    _release()


os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_restore_in_child)
