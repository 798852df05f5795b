"""Giving each generator and coroutine torch's modes of its own.

torch keeps them for each thread. So a `with torch.no_grad()`, `torch.inference_mode()` or
`torch.autocast` around a `yield` or an `await` would otherwise hold for the other callers' code
too, and end when theirs does.
"""

import sys
import types
from collections.abc import Generator
from typing import Any

# Whether autograd is on, and the dtypes of autocast on the CPU and in CUDA, or None for off.
_Modes = tuple[bool, Any, Any]


class TorchModes:
    """Those of one generator or coroutine. It starts with the modes of the thread that makes it."""

    def __init__(self) -> None:
        self._torch: Any = sys.modules.get("torch")
        # It may be halfway through its import.
        self._own = self._read() if hasattr(self._torch, "get_autocast_dtype") else None
        # Inference mode has no setter. So while the generator waits in that mode, a block that
        # undoes it stays open. Leaving the block, on any thread, brings back what it found.
        self._suspension: Any = None

    def around(self, steps: Any) -> Any:
        """The same generator or awaitable, with the modes in force only while it runs."""
        return steps if self._own is None else self._swapping(steps)

    @types.coroutine
    def _swapping(self, steps: Any) -> Generator[Any, Any, Any]:
        assert self._own is not None
        resume, value = steps.send, None
        while True:
            outer, was_inference = self._read(), self._torch.is_inference_mode_enabled()
            if self._suspension is not None:
                self._suspension.__exit__(None, None, None)
                self._suspension = None
            elif self._own != outer:
                self._write(self._own)
            try:
                yielded = [resume(value)]
            except StopIteration as stop:
                return stop.value
            finally:
                self._own, value = self._read(), None
                if self._torch.is_inference_mode_enabled() != was_inference:
                    self._suspension = self._torch.inference_mode(was_inference)
                    self._suspension.__enter__()
                if self._own != outer or self._suspension is not None:
                    self._write(outer)
            try:
                resume, value = steps.send, (yield yielded.pop())  # Which keeps no item alive.
            except BaseException as error:
                resume, value = steps.throw, error

    def _read(self) -> _Modes:
        torch = self._torch
        return (
            torch.is_grad_enabled(),
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
            torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None,
        )

    def _write(self, modes: _Modes) -> None:
        self._torch.set_grad_enabled(modes[0])
        for device, dtype in zip(("cpu", "cuda"), modes[1:], strict=True):
            self._torch.set_autocast_enabled(device, dtype is not None)
            if dtype is not None:
                self._torch.set_autocast_dtype(device, dtype)
