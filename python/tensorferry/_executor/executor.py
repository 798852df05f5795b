"""The executor, and its end when it is dropped or the interpreter exits."""

import os
import weakref
from collections.abc import Callable
from typing import Self

from tensorferry import _native
from tensorferry._base.closing import GRACE, Stage, at_exit
from tensorferry._base.deadline import Deadline
from tensorferry._base.errors import DeadlineExceeded
from tensorferry._base.log import logger
from tensorferry._base.options import Size, check_size, pack_dialing
from tensorferry._base.tls import Tls
from tensorferry._executor.events import TraceDispatcher, TraceEvent
from tensorferry.engines import Engine
from tensorferry.engines._onnxruntime import native_engine

_executors: weakref.WeakSet["Executor"] = weakref.WeakSet()

# Closed, but a graph had yet to reach its next op. The process must not end under such a graph.
_stopping: set[_native.Executor] = set()


class Executor:
    """Keeps the values of its sessions, and computes new ones from them, in C.

        server.mount("executor", ferry.Executor())   # For ferry.Session(server.address).
        ferry.Session(ferry.Executor())              # In this process.

    It runs any graph that it is sent, so mount it only for trusted peers. Its sessions and servers
    keep it open. Leaving `with`, dropping the last reference or ending the interpreter closes it.

    Args:
        engine: What runs the graphs, which the executor closes. By default ONNX Runtime on the CPU.
        max_bytes: What values, variables, queued items and waiting operations may take together,
            and what the default engine's runs may. By default half of RAM.
        cache_bytes: Room for the results of pure calls, so that equal ones are computed once.
        trace: Called with a `TraceEvent` for each operation that ends, one at a time and in order.
            It should be short. What it raises is logged.
        token: The secret for the servers that computations call, and for a cluster's other tasks.
            None reads FERRY_TOKEN.
        tls: For those servers too.
    """

    def __init__(
        self,
        engine: Engine | None = None,
        max_bytes: Size | None = None,
        cache_bytes: Size = 0,
        trace: Callable[[TraceEvent], object] | None = None,
        *,
        token: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        if trace is not None and not callable(trace):
            raise TypeError(f"trace must be callable or None, not {type(trace).__name__}")
        max_bytes = 0 if max_bytes is None else check_size(max_bytes, "max_bytes")
        cache_bytes = check_size(cache_bytes, "cache_bytes", may_be_zero=True)
        self._dispatcher = None if trace is None else TraceDispatcher(trace)
        self._core = _native.Executor(
            native_engine(engine, max_bytes),
            max_bytes,
            cache_bytes,
            -1 if self._dispatcher is None else self._dispatcher.wake_fd,
            pack_dialing(token=token, tls=tls),
        )
        weakref.finalize(self, _close, self._core, self._dispatcher, 0.0).atexit = False
        _executors.add(self)
        if self._dispatcher is not None:
            self._dispatcher.start(self._core)

    def stats(self) -> dict[str, int]:
        """Counts what it has now: "sessions", "values", "bytes", "pending" operations, compiled
        "graphs" and "cache_bytes". And since its start: "compiles", "runs" and "cache_hits".
        """
        if self._dispatcher is not None:
            self._dispatcher.deliver()
        return self._core.stats()

    def close(self, timeout: float | None = GRACE) -> None:
        """Ends its sessions with `Unavailable`, stops graphs at their next op, closes the engine.

        If a graph still runs after `timeout`, this returns, and the engine closes once that has
        stopped. It may be repeated.
        """
        _close(self._core, self._dispatcher, timeout)
        if self._dispatcher is not None:
            self._dispatcher.deliver()

    def _hang_up(self, address: str, /) -> None:
        self._core.hang_up(address)

    def _mount(self, listener: _native.Listener, name: str, /) -> None:
        self._core.mount(listener, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "<tensorferry.Executor>"


def _close(
    core: _native.Executor, dispatcher: TraceDispatcher | None, timeout: float | None
) -> None:
    _stopping.difference_update([other for other in _stopping.copy() if other.close(0.0)])
    if not core.close(timeout):
        _stopping.add(core)
    if dispatcher is not None:
        dispatcher.stop()


@at_exit(Stage.EXECUTORS)
def _close_all() -> None:
    try:
        _native.Session.await_dropped(GRACE)
    except DeadlineExceeded:
        logger.warning("at exit, a dropped session's updates or calls had not ended in %g s", GRACE)
    for executor in list(_executors):
        executor.close(0.0)
    deadline = Deadline(GRACE)
    for core in _stopping.copy():
        core.close(deadline.left())


os.register_at_fork(after_in_child=_stopping.clear)
