"""Loading a user's code again: the signal that asks for it, and what would serve the old code."""

import contextlib
import os
import signal
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from types import ModuleType

_STAMP_RESOLUTION = 2.0  # Seconds. Bytecode records its source's time in whole ones.


@contextlib.contextmanager
def on_sighup(callback: Callable[[], object]) -> Iterator[None]:
    """Has SIGHUP call `callback` during a block of the main thread."""
    previous = signal.getsignal(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield
        return
    signal.signal(signal.SIGHUP, lambda *_: callback())
    try:
        yield
    finally:
        signal.signal(signal.SIGHUP, previous)


def users_modules() -> dict[str, ModuleType]:
    """The loaded modules whose source is neither Python's own nor in an installed package."""
    library = os.path.join(sysconfig.get_path("stdlib"), "")
    return {
        name: module
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        # Not `getattr`, which would make a lazy module load.
        and (file := str(object.__getattribute__(module, "__dict__").get("__file__"))).endswith(
            ".py"
        )
        and not file.startswith(library)
        and not {"site-packages", "dist-packages"} & set(file.split(os.sep))
        and name.partition(".")[0] != "tensorferry"
    }


def remove_doubtful_bytecode(since: float) -> None:
    """For sources that changed in the second before they were imported, after `since`.

    Python would take their bytecode for that of a further edit in that second, of the same size.
    """
    for module in users_modules().values():
        with contextlib.suppress(OSError, KeyError, TypeError):
            if (
                since - _STAMP_RESOLUTION
                < os.stat(vars(module)["__file__"]).st_mtime
                <= time.time()
            ):
                os.unlink(vars(module)["__cached__"])
