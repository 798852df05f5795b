"""What runs in a worker: a private server, and a main thread that reports to the parent."""

import contextlib
import ctypes
import enum
import faulthandler
import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tensorferry import _native
from tensorferry._base.errors import FailedPrecondition
from tensorferry._base.reloading import on_sighup, remove_doubtful_bytecode
from tensorferry._base.sigterm import Terminated, raising_on_sigterm
from tensorferry._server.queue import BatchQueue
from tensorferry._server.server import Server

# A terminal or a service manager sends these to a whole group, and they are for the parent to act
# on. A worker starts with them blocked.
PARENTS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

TRACE_SIGNAL = signal.SIGRTMAX - 3  # Makes a worker write its threads' stacks, GIL or not.

_HEARTBEAT = 0.25
_PR_SET_PDEATHSIG = 1


class Report(enum.Enum):
    """What a worker sends, each with one value. The parent sends nothing, and closes to stop it."""

    LISTENING = enum.auto()  # With its address.
    FAILED = enum.auto()  # With the reason.
    ALIVE = enum.auto()  # With the `handler_timeout` of each method that has one.
    TERMINATED = enum.auto()  # It got SIGTERM, and serves until it is replaced.


class Assignment(NamedTuple):
    setup: bytes  # Pickled, so that a failure of its import is reported like any other.
    options: dict[str, Any]  # Of its server.
    parent_pid: int


class _WorkerServer(Server):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__("127.0.0.1:0", grpc=False, **options)
        self._queue_options: dict[str, dict[str, Any]] = {}

    def bind_queue(self, name: str, queue: BatchQueue, **options: Any) -> None:
        super().bind_queue(name, queue, **options)
        self._queue_options[name] = options

    def handler_timeouts(self) -> dict[str, float]:
        return {
            name: float(seconds)
            for name, options in (self._queue_options | self._options).items()
            if (seconds := options.get("handler_timeout")) is not None
        }

    def mount(self, name: str, service: object) -> None:
        raise FailedPrecondition(
            f"a worker cannot mount {name!r}: each would have a state of its own, and calls reach "
            "any of them. Mount it on a Server in one process"
        )

    def wait(self, timeout: float | None = None) -> None:
        if timeout is None and threading.current_thread() is threading.main_thread():
            raise FailedPrecondition(
                "setup must return once it has bound its methods, and call neither serve() nor "
                "wait(): the worker gets no calls until then"
            )
        super().wait(timeout)


def main(assignment: Assignment, began: float, pipe: Connection, traces: Connection) -> None:
    """`began` is the time before this interpreter imported the program's main module."""
    _die_with(assignment.parent_pid)
    for each in (pipe, traces):
        os.set_inheritable(each.fileno(), False)
    faulthandler.enable(traces.fileno())
    faulthandler.register(TRACE_SIGNAL, traces.fileno())
    signal.signal(signal.SIGINT, lambda *_: None)  # Not SIG_IGN, which programs would inherit.
    with contextlib.suppress(Terminated), raising_on_sigterm(), on_sighup(lambda: None):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PARENTS_SIGNALS)
        with _WorkerServer(assignment.options) as server:
            _set_up(server, assignment.setup, began, pipe)
            try:
                _report_until_closed(server, pipe)
            finally:
                server.stop(0)  # The grace has passed in the parent.


def _die_with(parent_pid: int) -> None:
    """Through the kernel, since a worker whose GIL is stuck cannot end itself."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "cannot tie a worker to its parent")
    if os.getppid() != parent_pid:
        os._exit(1)


def _set_up(server: _WorkerServer, setup: bytes, began: float, pipe: Connection) -> None:
    try:
        try:
            _native.accept_forwarder(server._listener)
            pickle.loads(setup)(server)
        finally:
            remove_doubtful_bytecode(began)
        if not server._lifecycle.has_started:
            server.start()
    except (Exception, SystemExit) as error:
        lines = traceback.format_exception(error)
        is_message = isinstance(error, SystemExit) and isinstance(error.code, str)
        pipe.send((Report.FAILED, str(error) if is_message else "".join(lines).rstrip()))
        sys.exit(1)
    pipe.send((Report.ALIVE, server.handler_timeouts()))
    pipe.send((Report.LISTENING, server.address))


def _report_until_closed(server: _WorkerServer, pipe: Connection) -> None:
    """A heartbeat needs the GIL, so its absence shows a handler that keeps that."""
    got_sigterm = False
    while True:
        try:
            if got_sigterm:
                pipe.send((Report.TERMINATED, None))
                got_sigterm = False
            while server._lifecycle.is_running():
                pipe.send((Report.ALIVE, server.handler_timeouts()))
                if pipe.poll(_HEARTBEAT):
                    break
            return
        except Terminated:
            got_sigterm = True
        except OSError:
            return
