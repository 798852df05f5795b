"""Waiting for a request of another library, and giving it up."""

import ctypes
import time
from collections.abc import Callable

from tensorferry._base.errors import DeadlineExceeded, Unavailable

_MAX_NAP = 0.001  # Between looks at a request that has long been waiting.


def too_late(engine: str) -> DeadlineExceeded:
    error = DeadlineExceeded(f"time ran out while waiting for the other ranks through {engine}")
    error.may_have_run = True
    return error


def lost(engine: str, cause: Exception) -> Unavailable:
    error = Unavailable(f"a collective through {engine} failed: {cause}")
    error.may_have_run = True
    return error


def poll(is_done: Callable[[], bool], deadline: float, engine: str) -> None:
    """Spins at first, and then naps for a small part of the time that it has waited."""
    start = time.monotonic()
    while not is_done():
        now = time.monotonic()
        if now >= deadline:
            raise too_late(engine)
        if now - start > 5 * _MAX_NAP:
            time.sleep(min((now - start) / 100, _MAX_NAP))


def keep_for_good(held: object) -> None:
    """Keeps what belongs to an unfinished request alive, past the interpreter's own end.

    MPI may write its memory until MPI_Finalize. A thread of Gloo's would take the GIL to free it,
    which aborts a process that is on its way out.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))
