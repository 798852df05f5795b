"""How things are closed at the end of a `with` block, and when the interpreter exits."""

import atexit
import contextlib
import enum
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar

from tensorferry._base.errors import Error
from tensorferry._base.log import logger
from tensorferry._base.patience import Patience

GRACE = 5.0  # The seconds that work under way gets to end, where the caller has not said.

_Step = TypeVar("_Step", bound=Callable[[], None])


class Stage(enum.Enum):
    """What the interpreter's exit ends, in this order. Each may still need the later ones."""

    SERVERS = enum.auto()
    CLUSTERS = enum.auto()  # Sessions that close one by one would cut their transfers short.
    GROUPS = enum.auto()
    SESSIONS = enum.auto()
    EXECUTORS = enum.auto()
    HANDLERS = enum.auto()
    ENGINES = enum.auto()
    IREE = enum.auto()
    COURIER = enum.auto()


class _Updater(Protocol):
    def close(self, timeout: float | None, /) -> None:
        """Waits for its updates of variables, and raises the error of one that failed."""


_steps: dict[Stage, Callable[[], None]] = {}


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
        patience = Patience(GRACE)
        for updater in list(updaters):
            try:
                updater.close(patience.left())
            except Error as error:
                log_failed_update(updater, error)


def log_failed_update(updater: _Updater, error: Error) -> None:
    logger.warning("at exit, %r failed to update a variable: %s", updater, error)


def grace_after(kind: type[BaseException] | None) -> float:
    """How long to wait after a block that raised `kind`. Ctrl-C and `sys.exit` wait for nothing."""
    return GRACE if kind is None or issubclass(kind, Exception) else 0.0


def close_after_block(updater: _Updater, kind: type[BaseException] | None) -> None:
    if kind is None:
        updater.close(None)
        return
    with contextlib.suppress(Error):  # The block's own exception matters more.
        updater.close(grace_after(kind))


def _run(stage: Stage) -> None:
    if stage in _steps:
        _steps[stage]()


# One by one, so that an exception or a Ctrl-C ends only the stage that it is raised in.
for _stage in reversed(Stage):
    atexit.register(_run, _stage)
