"""Keeps a rank that exits from leaving the others waiting.

mpi4py ends a process with MPI_Finalize, which waits for all ranks. So mpirun never learns that one
has failed, and the others wait for it in their next collective.
"""

import functools
import os
import sys
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry._base.closing import GRACE
from tensorferry._base.deadline import Deadline
from tensorferry._group.waiting import keep_for_good, poll


@dataclass(eq=False)
class Watch:
    """A communicator that has had a group, until it is freed."""

    comm: Any
    owner: int  # The process.
    is_in_step: bool = True  # If not, the other ranks may be in any collective, and get no notice.


_watches: list[Watch] = []


def watch(comm: Any) -> Watch:
    """Has an uncaught exception end the job, and any other exit tell the ranks of `comm`."""
    key = _install()
    found: Watch | None = comm.Get_attr(key)
    if found is None:
        found = Watch(comm, os.getpid())
        comm.Set_attr(key, found)
        _watches.append(found)
    return found


def tell_other_ranks() -> None:
    """Answers their collectives with an empty envelope, until they exit too or the grace ends."""
    if not _watches or sys.modules["mpi4py.MPI"].Is_finalized():
        return
    pending = [
        _Notice(each.comm) for each in _watches if each.owner == os.getpid() and each.is_in_step
    ]

    def have_all_exited() -> bool:
        pending[:] = [notice for notice in pending if not notice.advance()]
        return not pending

    deadline = Deadline(GRACE)
    poll(lambda: have_all_exited() or deadline.is_over(), float("inf"), "MPI")


class _Notice:
    """A gather that MPI goes on with in MPI_Finalize, if it has not ended by then."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self._empty = np.zeros(_native.GROUP_ENVELOPE_BYTES, np.uint8)
        self._gathered = np.tile(self._empty, comm.Get_size())
        keep_for_good(self)
        self._request = comm.Iallgather(self._empty, self._gathered)

    def advance(self) -> bool:
        """Whether all ranks are exiting."""
        if not self._request.Test():
            return False
        if not self._gathered.any():
            return True
        self._request = self._comm.Iallgather(self._empty, self._gathered)
        return False


@functools.cache
def _install() -> int:
    """Sets the exception hook, and returns the key under which a communicator holds its watch."""
    from mpi4py import MPI
    from mpi4py.run import set_abort_status

    previous, owner = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() == owner and not hasattr(sys, "ps1"):  # A prompt goes on after it.
            set_abort_status(error)
            for each in _watches:
                each.is_in_step = False
        previous(kind, error, trace)

    if MPI.COMM_WORLD.Get_size() > 1:
        sys.excepthook = hook
    key: int = MPI.Comm.Create_keyval(delete_fn=lambda comm, key, each: _watches.remove(each))
    return key
