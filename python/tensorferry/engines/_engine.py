"""What an engine is in Python, and how the library calls one."""

import abc
import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tensorferry import _native
from tensorferry._base.closing import Stage, at_exit
from tensorferry._base.deadline import Deadline
from tensorferry._base.errors import Error
from tensorferry._base.log import log_failure
from tensorferry._value.spec import Spec

Specs = Mapping[str, Spec | None]
Arrays = tuple[npt.NDArray[Any], ...]

# A request may come from under the library's lock, where nothing can wake a Python thread.
_POLL = 0.002

# How long the interpreter's exit waits for runs that it has cancelled, and again once it has
# raised SystemExit in them.
_EXIT_WAIT = 1.0


@dataclasses.dataclass(frozen=True)
class Graph:
    """What an engine compiles.

    Attributes:
        data: A serialized ONNX model.
        path: The file that it was read from, beside which its external data lies. None for a graph
            that came as bytes, which names no files and may be a peer's.
        inputs: The spec of each input by name, in order. None where the graph gives no rank.
        outputs: The same for the outputs.
    """

    data: bytes = dataclasses.field(repr=False)
    path: str | None
    inputs: Specs
    outputs: Specs


class CancelToken(_native.Cancel):
    """Tells a run that nobody waits for its result any more."""

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for a request, for at most `timeout` seconds, and returns whether one came."""
        deadline = Deadline(timeout)
        while not self.requested and not deadline.is_over():
            time.sleep(deadline.cap(_POLL))
        return self.requested


class Engine(abc.ABC):
    """Compiles and runs pure graphs for one executor.

    Its methods may block, and may be called on several threads at once. An exception fails the one
    operation that it was raised for, and a `ferry.Error` keeps its class. Any other reaches the
    caller as one line, so its traceback is logged, unless the run was cancelled.
    """

    @abc.abstractmethod
    def compile(self, graph: Graph) -> Any:
        """Returns a program, which is whatever `run` needs."""

    @abc.abstractmethod
    def run(self, program: Any, inputs: Arrays, cancel: CancelToken) -> Sequence[Any]:
        """Returns a tensor for each output, from a read-only array for each input.

        The inputs fit the graph's specs. Once `cancel.requested`, it should raise soon.
        """

    def release(self, program: Any) -> None:  # noqa: B027
        """Frees a program that will not run again."""

    def close(self) -> None:  # noqa: B027
        """Frees the engine. Its executor calls this once, after the last `release`."""


def _as_array(given: Any) -> Any:
    """A scalar as an array of no axes."""
    if isinstance(given, str | bytes):
        return np.array(given, "T" if isinstance(given, str) else object)
    return np.asarray(given) if isinstance(given, np.generic) else given


# The token of each thread that is in a run.
_running: dict[int, CancelToken] = {}


class Adapter:
    """What python_engine.c calls."""

    make_token = CancelToken

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.release = engine.release
        self.close = engine.close

    def compile(self, data: bytes, path: bytes | None, specs: tuple[Specs, Specs]) -> Any:
        with self._logging_failure():
            return self._engine.compile(Graph(data, os.fsdecode(path) if path else None, *specs))

    def run(self, program: Any, inputs: Arrays, cancel: CancelToken) -> tuple[Any, ...]:
        inputs = tuple(map(_as_array, inputs))
        # They may be values that the executor keeps.
        for array in inputs:
            array.flags.writeable = False
        thread = threading.get_ident()
        _running[thread] = cancel
        try:
            with self._logging_failure(cancel):
                outputs = self._engine.run(program, inputs, cancel)
        finally:
            _running.pop(thread, None)
        if not isinstance(outputs, (tuple, list)):
            raise TypeError(
                f"{type(self._engine).__name__}.run must return a list or tuple with a tensor for "
                f"each output, not {type(outputs).__name__}"
            )
        return tuple(outputs)

    @contextlib.contextmanager
    def _logging_failure(self, cancel: CancelToken | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, Error) and not (cancel and cancel.requested):
                log_failure(f"the engine {type(self._engine).__name__}", error)
            raise


def _wait_for_engines() -> None:
    deadline = Deadline(_EXIT_WAIT)
    while _native.end_engines() > 0 and not deadline.is_over():
        for cancel in _running.copy().values():
            cancel.request()
        time.sleep(_POLL)


@at_exit(Stage.ENGINES)
def _end_engines() -> None:
    """CPython ends a thread where it next takes the GIL, which aborts inside C++ code."""
    _wait_for_engines()
    for thread in _running.copy():
        _native.exit_thread(thread)
    _wait_for_engines()


os.register_at_fork(after_in_child=_running.clear)
