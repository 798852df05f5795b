"""Waiting in asyncio. Each event loop watches a notice queue itself, with no thread."""

import asyncio
import concurrent.futures
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tensorferry import _native
from tensorferry._base.deadline import Deadline
from tensorferry._value.nests import map_leaves
from tensorferry._value.pytrees import as_plain


class _Watcher:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notices = _native.NoticeQueue()
        self.waiters: dict[object, asyncio.Future[None]] = {}
        loop.add_reader(self.notices.fileno(), self._wake)

    def _wake(self) -> None:
        for ticket in self.notices.drain():
            waiter = self.waiters.get(ticket)
            if waiter is not None and not waiter.done():
                waiter.set_result(None)


# A loop owns its watcher through `add_reader`, so closing the loop frees the descriptor.
_watchers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Watcher]] = (
    weakref.WeakKeyDictionary()
)
_tickets = itertools.count()

os.register_at_fork(after_in_child=_watchers.clear)


def _watcher_of(loop: asyncio.AbstractEventLoop) -> _Watcher:
    reference = _watchers.get(loop)
    watcher = reference() if reference else None
    if watcher is None:
        watcher = _Watcher(loop)
        _watchers[loop] = weakref.ref(watcher)
    return watcher


async def wait(awaited: _native.Future | _native.Stream, cancel: Callable[[], object]) -> None:
    """Returns once a call has ended, or a stream can be read. Cancelling this calls `cancel`."""
    loop = asyncio.get_running_loop()
    watcher = _watcher_of(loop)
    ticket = next(_tickets)
    watcher.waiters[ticket] = waiter = loop.create_future()
    try:
        awaited._subscribe(watcher.notices, ticket)
        await waiter
    except asyncio.CancelledError:
        cancel()
        raise
    finally:
        del watcher.waiters[ticket]


async def fetch(nest: object, timeout: float) -> Any:
    """The same nest with the value of each Ref and Variable."""
    deadline = Deadline(timeout)
    outcome: concurrent.futures.Future[object] = concurrent.futures.Future()

    def fetch_leaf(leaf: Any) -> object:
        if not isinstance(leaf, _native.Handle):
            return leaf
        return leaf._session._fetch(leaf, deadline.left())

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(map_leaves(fetch_leaf, as_plain(nest)))
            except BaseException as error:
                outcome.set_exception(error)

    # Not the loop's executor, whose shutdown would wait for the fetch of a cancelled task.
    threading.Thread(target=run, name="tensorferry-fetch", daemon=True).start()
    return await asyncio.wrap_future(outcome)
