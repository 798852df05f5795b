"""A call in flight: its callbacks, and awaiting it."""

import functools
import time
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from tensorferry import _native
from tensorferry._base import callbacks
from tensorferry._base.errors import Code, DeadlineExceeded, Error, make_error
from tensorferry._base.log import logger

# How long a coroutine pauses while the client's queue is full, doubling from the first to the last.
_FIRST_PAUSE = 0.001
_LAST_PAUSE = 0.1


class Future(_native.Future):
    """The outcome of `client.name.submit(...)`.

    Dropping it does not cancel the call. It can be awaited, and cancelling the task that awaits it
    does cancel the call.
    """

    __slots__ = ("__weakref__",)

    def add_done_callback(self, fn: Callable[["Future"], object]) -> None:
        """Calls `fn(future)` when the call ends, or now if it has.

        The callbacks of a process run in order on one thread, so they should be short. What they
        raise is logged.
        """
        if not callable(fn):
            raise TypeError(f"a done callback must be callable, not {type(fn).__name__}")
        if getattr(fn, "__module__", None) == "asyncio.tasks":
            # It would run on another thread, and the event loop would sleep through it.
            raise TypeError("asyncio needs a task here: pass asyncio.ensure_future(future)")
        if not self.done():
            callbacks.start().when_done(self, functools.partial(fn, self))
            return
        try:
            fn(self)
        except Exception:
            logger.exception("a callback raised")

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done():
            # Not at the top, because loading asyncio would slow every program's start.
            from tensorferry._client import aio

            yield from aio.wait(self, self.cancel).__await__()
        return self.result()

    def __repr__(self) -> str:
        return f"<tensorferry.Future, {'done' if self.done() else 'pending'}>"


async def call_async(
    channel: _native.Channel,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    step: "_Step | None" = None,
) -> Any:
    """`client.name.aio(...)`. Where `submit` would block for room, this pauses and tries again."""
    import asyncio

    timeout = kwargs.pop("timeout", None)
    timeout = channel.timeout() if timeout is None else _native.check_seconds(timeout, "timeout")
    deadline = time.monotonic() + timeout
    pause = _FIRST_PAUSE
    while True:
        try:
            if step is None:
                values = (*args, *kwargs.values())
                future = channel.submit_no_wait(name, values, (*kwargs,), timeout)
            else:
                future = step.submit(args, kwargs, timeout)
        except BlockingIOError:  # A Ref or a Variable has to be fetched first.
            from tensorferry._client import aio

            args, kwargs = await aio.fetch((args, kwargs), timeout)
        except Error as error:
            if error.code != Code.ABORTED:
                raise
            await asyncio.sleep(min(pause, timeout))
            pause = min(2 * pause, _LAST_PAUSE)
        else:
            return await future
        timeout = deadline - time.monotonic()
        if timeout <= 0:
            raise DeadlineExceeded(f"time ran out while waiting for room to send {name!r}")


class _Step:
    """A coroutine's place among the steps of a sequence, which is that of its `aio(...)`.

    A coroutine submits only once it runs. If anything has passed it by then, it would continue from
    another state than the program's order says, so it fails, and so do those made behind it.
    """

    def __init__(self, sequence: _native.Sequence, place: int) -> None:
        self._sequence = sequence
        self._place = place
        self._future: Future | None = None

    async def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sequence = self._sequence
        try:
            self._check(self._place == sequence._started_count)
            sequence._started_count += 1
            return await call_async(sequence._channel, sequence._name, args, kwargs, self)
        except BaseException:
            sequence._drop_unsubmitted()
            # A task can be cancelled between its reply and its next turn.
            if self._future and self._future.done() and self._future.exception() is None:
                sequence._invalidate()
            raise

    def submit(self, args: tuple[Any, ...], kwargs: dict[str, Any], timeout: float) -> Future:
        self._check(self._place >= self._sequence._submitted_count)
        if self._place > self._sequence._submitted_count:
            raise make_error(Code.ABORTED, "an earlier step has yet to be submitted", False, None)
        self._future = self._sequence._submit_no_wait(*args, timeout=timeout, **kwargs)
        self._sequence._submitted_count += 1
        return self._future

    @staticmethod
    def _check(is_in_turn: bool) -> None:
        if not is_in_turn:
            message = (
                "this step is out of turn: an earlier aio() failed or has not started, or a "
                "reset() or another step came between this aio() and its start. submit() starts a "
                "step at once, and its future can be awaited"
            )
            raise make_error(Code.FAILED_PRECONDITION, message, False, None)


def step_async(
    sequence: _native.Sequence, place: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Coroutine[Any, Any, Any]:
    """`sequence.aio(...)`, after `place` others."""
    return _Step(sequence, place).run(args, kwargs)
