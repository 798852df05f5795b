"""What becomes of a generator, a coroutine or an async generator that a handler returns.

The handler's threads hand each to `Producers.adopt`. A generator of either kind is a stream whose
step is its next item. Each has context variables of its own, among them `tensorferry.context()`.
"""

import contextvars
import inspect
from collections.abc import AsyncGenerator, Awaitable, Generator
from typing import Any

from tensorferry import _native
from tensorferry._base.log import logger
from tensorferry._server import event_loop
from tensorferry._server.event_loop import EventLoop
from tensorferry._server.torch_modes import TorchModes

# The state of a generator's stream. The binding takes its steps itself.
_Generator = tuple[contextvars.Context, Generator[object, None, object]]


class Producers:
    """Those of one method. `_native.serve` calls it, and gives it each `Run` to close."""

    def __init__(self, name: str, handler: object, loop: EventLoop) -> None:
        self._name = name
        self._handler = handler
        self._loop = loop

    def adopt(self, result: Any, run: _native.Run) -> None:
        variables = contextvars.copy_context()
        variables.run(_native.context_variable.set, run.context())
        modes = TorchModes()
        if inspect.isasyncgen(result):
            run.open_stream(_AsyncStream(self._name, self._handler, result, variables, modes))
        elif inspect.isawaitable(result):
            task = _answer_later(run, result, modes)
            self._loop.call_soon(event_loop.start_task, self._handler, task, variables)
        else:
            run.open_stream((variables, modes.around(result)))

    def step(self, stream: "_AsyncStream", run: _native.Run) -> None:
        self._loop.call_soon(stream.take_turn, run, False)

    def drop(self, stream: "_Generator | _AsyncStream", run: _native.Run) -> None:
        if isinstance(stream, _AsyncStream):
            self._loop.call_soon(stream.take_turn, run, True)
            return
        variables, generator = stream
        try:
            variables.run(generator.close)
        except BaseException:
            _log_failed_close(self._name)
        finally:
            run.close()


async def _answer_later(run: _native.Run, coroutine: Awaitable[object], modes: TorchModes) -> None:
    try:
        await event_loop.answer(run, modes.around(coroutine))
    finally:
        run.close()


class _AsyncStream:
    """One task takes all of an async generator's steps, as timeouts and task groups in it need."""

    def __init__(
        self,
        name: str,
        handler: object,
        generator: AsyncGenerator[object, Any],
        variables: contextvars.Context,
        modes: TorchModes,
    ) -> None:
        import asyncio  # Not at the top, because loading it would slow every program's start.

        self._name = name
        self._handler = handler
        self._generator = generator
        self._variables: contextvars.Context | None = variables  # Until its task has started.
        self._modes = modes
        self._turns: asyncio.Queue[tuple[_native.Run, bool]] = asyncio.Queue(1)

    def take_turn(self, run: _native.Run, is_drop: bool) -> None:
        self._turns.put_nowait((run, is_drop))
        if self._variables is not None:
            event_loop.start_task(self._handler, self._produce(), self._variables)
            self._variables = None

    async def _produce(self) -> None:
        import asyncio

        generator = self._generator
        run: _native.Run | None = None
        # A timeout around a `yield` may run out between steps, and is the generator's to see.
        cancellation: asyncio.CancelledError | None = None
        while True:
            try:
                if run is not None:
                    await asyncio.sleep(0)  # A generator that never waits would keep the loop.
                    if not run.repeat():
                        run.close()
                        run = None
                if run is None:
                    run, is_drop = await self._turns.get()
                    if is_drop:
                        break
            except asyncio.CancelledError as error:
                cancellation = error
                continue
            step = anext(generator) if cancellation is None else generator.athrow(cancellation)
            cancellation = None
            await event_loop.answer(run, self._modes.around(step), _native.END)
        try:
            await self._modes.around(generator.aclose())
        except (Exception, asyncio.CancelledError):
            _log_failed_close(self._name)
        finally:
            run.close()


def _log_failed_close(name: str) -> None:
    logger.exception("a generator of %r raised while it was closed", name)
