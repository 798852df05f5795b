"""The event loop that a server's `async def` handlers share.

Functions import asyncio themselves, because loading it would slow every program's start.
"""

import contextvars
import itertools
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

from tensorferry import _native
from tensorferry._base.log import logger

_this_thread = threading.local()


class EventLoop:
    """Starts when it is first used. It ends after its users have left, and their tasks have ended.

    Args:
        start_thread: Starts a thread as one of the server's.
    """

    def __init__(self, start_thread: Callable[[threading.Thread], None]) -> None:
        self._start_thread = start_thread
        self._lock = threading.Lock()
        self._user_count = 0
        self._session: _Session | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._user_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0 and self._session is not None:
                self._session.loop.call_soon_threadsafe(self._session.is_unused.set)
                self._session = None

    def call_soon(self, function: Callable[..., object], *args: object) -> None:
        """From a user's thread."""
        with self._lock:
            if self._session is None:
                session = _Session()
                self._start_thread(
                    threading.Thread(target=session.run, name="tensorferry-asyncio", daemon=True)
                )
                self._session = session
            self._session.loop.call_soon_threadsafe(function, *args)


class _Session:
    def __init__(self) -> None:
        import asyncio

        self.loop = asyncio.new_event_loop()
        self.is_unused = asyncio.Event()
        self.tasks: set[asyncio.Task[None]] = set()
        self.handlers: weakref.WeakSet[object] = weakref.WeakSet()
        self.notices = _native.NoticeQueue()
        self.tickets = itertools.count()
        self.watched: dict[object, asyncio.Task[Any]] = {}

    def run(self) -> None:
        import asyncio

        _this_thread.session = self
        # Closing the runner cancels the tasks that handlers have left behind.
        with asyncio.Runner(loop_factory=lambda: self.loop):
            self.loop.add_reader(self.notices.fileno(), self._cancel_abandoned)
            end = self.loop.create_task(self._wait_for_end())
            while not end.done():
                try:
                    self.loop.run_until_complete(end)
                except (SystemExit, KeyboardInterrupt):
                    if self.is_unused.is_set():
                        raise
                    logger.exception("a task of a handler tried to end the server's event loop")

    async def _wait_for_end(self) -> None:
        import asyncio

        while self.tasks or not self.is_unused.is_set():
            try:
                await self.is_unused.wait()
                if self.tasks:
                    await asyncio.wait(self.tasks)
            except asyncio.CancelledError:
                pass  # A handler has cancelled all tasks.

    def _cancel_abandoned(self) -> None:
        for ticket in self.notices.drain():
            if task := self.watched.get(ticket):
                task.cancel()


# The rest is for the loop's own thread.


def start_task(
    handler: object, coroutine: Coroutine[Any, Any, None], variables: contextvars.Context
) -> None:
    session: _Session = _this_thread.session
    session.handlers.add(handler)
    task = session.loop.create_task(coroutine, context=variables)
    session.tasks.add(task)
    task.add_done_callback(session.tasks.discard)


def runs_here(handler: object) -> bool:
    """Whether the calling thread is a loop that has run tasks of `handler`."""
    session: _Session | None = getattr(_this_thread, "session", None)
    return session is not None and handler in session.handlers


async def answer(run: _native.Run, awaitable: Any, on_stop: object = None) -> None:
    """Answers `run` with the outcome of `awaitable`, which is cancelled if every caller goes.

    With `on_stop`, that is the outcome of a StopAsyncIteration.
    """
    import asyncio

    session: _Session = _this_thread.session
    task = asyncio.current_task()
    assert task is not None
    ticket = next(session.tickets)
    session.watched[ticket] = task
    try:
        run.watch(session.notices, ticket)
        result = await awaitable
    except BaseException as error:
        if on_stop is not None and isinstance(error, StopAsyncIteration):
            run.reply(on_stop)
        else:
            run.fail(error)
    else:
        run.reply(result)
    finally:
        del session.watched[ticket]
