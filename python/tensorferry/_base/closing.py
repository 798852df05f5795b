"""How things are closed at the end of a `with` block, and when the process exits.

The exit is the interpreter's, or the end of a `multiprocessing` child. A child that was forked,
also by a fork server, leaves through `os._exit`, which skips `atexit`.
"""

import atexit
import enum
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from tensorferry import _native
from tensorferry._base.deadline import Deadline
from tensorferry._base.errors import DeadlineExceeded, Error
from tensorferry._base.log import logger

GRACE: float = _native.DEFAULT_GRACE  # The seconds that work under way gets to end.

_LAST_FINALIZER = -1000  # A priority below those of `multiprocessing`'s own finalizers.

_Step = TypeVar("_Step", bound=Callable[[], None])


class Stage(enum.Enum):
    """What the interpreter's exit ends, in this order. Each may still need the later ones."""

    WRITERS = enum.auto()  # Their buffers may be served by this very process.
    SERVERS = enum.auto()
    CLUSTERS = enum.auto()  # Sessions that close one by one would cut their transfers short.
    GROUPS = enum.auto()
    SESSIONS = enum.auto()
    EXECUTORS = enum.auto()
    HANDLERS = enum.auto()
    ENGINES = enum.auto()
    IREE = enum.auto()
    CLIENTS = enum.auto()
    CALLBACKS = enum.auto()


class _Updater(Protocol):
    def close(self, timeout: float | None, /) -> None:
        """Waits for its updates of variables, and raises the error of one that failed."""


_steps: dict[Stage, Callable[[], None]] = {}
_is_watching_children = False


def at_exit(stage: Stage) -> Callable[[_Step], _Step]:
    """As `atexit.register`, but the order does not depend on that of the imports."""

    def register(step: _Step) -> _Step:
        _steps[stage] = step
        return step

    return register


def close_at_exit(stage: Stage, updaters: Iterable[_Updater]) -> None:
    """Has the exit close all that `updaters` holds by then, within one `GRACE`."""

    @at_exit(stage)
    def close_all() -> None:
        deadline = Deadline(GRACE)
        for updater in list(updaters):
            try:
                updater.close(deadline.left())
            except Error as error:
                log_failed_update(updater, error)


def log_failed_update(updater: _Updater, error: Error, when: str = "at exit") -> None:
    logger.warning("%s, %r failed to update a variable: %s", when, updater, error)


def grace_after(kind: type[BaseException] | None) -> float:
    """How long to wait after a block that raised `kind`. Ctrl-C and `sys.exit` wait for nothing."""
    return GRACE if kind is None or issubclass(kind, Exception) else 0.0


def close_after_block(updater: _Updater, kind: type[BaseException] | None) -> None:
    """After an exception it waits as the exit would, but after Ctrl-C for nothing."""
    if kind is None:
        updater.close(None)
        return
    is_interrupted = issubclass(kind, KeyboardInterrupt)
    try:
        updater.close(0.0 if is_interrupted else GRACE)
    except Error as error:  # The block's own exception matters more.
        if not (is_interrupted and isinstance(error, DeadlineExceeded)):
            log_failed_update(updater, error, f"after {kind.__name__}")


def _run(stage: Stage) -> None:
    step = _steps.pop(stage, None)  # From Python 3.13 a child may come here by both ways.
    if step is not None:
        step()


def _run_after_threads() -> None:
    """As the interpreter does, waits for all threads but daemons, since they may still work."""
    me = threading.current_thread()
    while others := [t for t in threading.enumerate() if t.is_alive() and not t.daemon and t != me]:
        others[0].join()
    for stage in Stage:
        try:
            _run(stage)
        except Exception:
            logger.exception("the exit failed to end the %s", stage.name.lower())


def _end_child() -> None:
    # Up to Python 3.12 the main thread goes on to wait for the other threads, this new one too.
    if threading.main_thread().is_alive():
        threading.Thread(target=_run_after_threads, name="tensorferry-exit", daemon=False).start()
    else:
        _run_after_threads()


def _arm_child(_: object = None) -> None:
    """Has this `multiprocessing` child run the stages when it ends."""
    from multiprocessing import get_start_method, util

    if get_start_method(allow_none=True) != "spawn":  # That kind of child runs `atexit`.
        util.Finalize(None, _end_child, exitpriority=_LAST_FINALIZER)


def _watch_children() -> None:
    """A child forgets all finalizers as it starts, and then runs `register_after_fork`'s hooks."""
    global _is_watching_children
    # Not imported here: that would slow each start, and put its exit hook after the stages.
    util = sys.modules.get("multiprocessing.util")
    if util is not None and not _is_watching_children:
        _is_watching_children = True
        util.register_after_fork(Stage, _arm_child)


# One by one, so that an exception or a Ctrl-C ends only the stage that it is raised in.
for _stage in reversed(Stage):
    atexit.register(_run, _stage)

_watch_children()
os.register_at_fork(after_in_child=_watch_children)
if _is_watching_children and sys.modules["multiprocessing"].parent_process() is not None:
    _arm_child()  # The child had started before this import.
