"""The engine that compiles graphs with IREE, and runs them in processes of its own.

IREE's code cannot be stopped, and trusts its indices and divisors. In a worker, a cancel is a kill
and a crash fails one run.
"""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

from tensorferry._base.closing import Stage, at_exit
from tensorferry._base.errors import (
    Cancelled,
    Code,
    DeadlineExceeded,
    FailedPrecondition,
    InvalidArgument,
    Unavailable,
    make_error,
)
from tensorferry._client.client import Client
from tensorferry.engines._engine import Arrays, CancelToken, Engine, Graph

_TARGETS = ("cpu", "vulkan")
_PACKAGES = ("iree", "iree.compiler", "iree.runtime", "onnx")

# How often a waiting run looks at its token.
_POLL = 0.02

# More workers than this exist only while as many runs do.
_MAX_IDLE = 4

_engines: weakref.WeakSet["Iree"] = weakref.WeakSet()


class _Worker:
    """A process that serves `_iree_worker.run` to one caller at a time."""

    def __init__(self, target: str, folder: str) -> None:
        module = "tensorferry.engines._iree_worker"
        self._log = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by `kill`)
        # In a process group of its own, `kill` reaches its compiler too, and Ctrl-C does not.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, target],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,
        )
        self._client: Client | None = None

    def _connect(self) -> Client:
        assert self._process.stdout
        address, _, token = self._process.stdout.readline().decode().partition(" ")
        if not token:
            raise FailedPrecondition(f"IREE cannot start: {self._last_log_line()}")
        return Client(address, token=token.strip(), connect_timeout=5, max_message_bytes=2**46)

    def run(self, program: str, inputs: Arrays, cancel: CancelToken) -> Any:
        """Returns the outputs or an error. What it raises leaves the worker unusable."""
        self._client = self._client or self._connect()
        future = self._client["run"].submit(program, inputs)
        while not cancel.requested:
            try:
                reply = future.result(_POLL)
            except DeadlineExceeded:
                continue
            except Unavailable:
                raise self._explain_exit() from None
            if "outputs" in reply:
                return reply["outputs"]
            code, message = reply["error"]
            return make_error(code, message, False, None)
        future.cancel()
        raise Cancelled("the graph's run was cancelled")

    def _last_log_line(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2]

    def _explain_exit(self) -> Exception:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode
        if status == -signal.SIGFPE:
            return InvalidArgument("integer division by zero, or of the lowest integer by -1")
        cause = signal.strsignal(-status) if status and status < 0 else self._last_log_line()
        return make_error(Code.INTERNAL, f"IREE's process ended: {cause}", True, None)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        if self.is_alive():
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.__exit__(None, None, None)
        self._log.close()
        if self._client:
            self._client.close(grace=0)


def _clean_up(owner_pid: int, folder: str, idle: list[_Worker]) -> None:
    if os.getpid() == owner_pid:
        while idle:
            idle.pop().kill()
        shutil.rmtree(folder, ignore_errors=True)


class Iree(Engine):
    """Compiles graphs to machine code with IREE. It needs the "iree" extra.

    A graph is compiled when it first meets each set of input shapes, which takes about a second
    for a small one.

    Args:
        target: "cpu", or "vulkan" for the first Vulkan device.
    """

    def __init__(self, target: str = "cpu") -> None:
        if not isinstance(target, str):
            raise TypeError(f"target must be a str, not {type(target).__name__}")
        self._target = target.strip().lower().removeprefix("llvm-").removesuffix("-spirv")
        if self._target not in _TARGETS:
            raise InvalidArgument(f'the target must be "cpu" or "vulkan", not {target!r}')
        if not all(map(importlib.util.find_spec, _PACKAGES)):
            raise FailedPrecondition(
                "Iree needs `pip install iree-base-compiler iree-base-runtime onnx` "
                '(tensorferry\'s "iree" extra)'
            )
        self._owner_pid = os.getpid()
        self._folder = tempfile.mkdtemp(prefix="tensorferry-iree-")
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._finalizer = weakref.finalize(
            self, _clean_up, self._owner_pid, self._folder, self._idle
        )
        self._finalizer.atexit = False
        _engines.add(self)

    def _check_usable(self) -> None:
        if os.getpid() != self._owner_pid:
            raise FailedPrecondition("this engine was made before the fork; make a new one")
        if not self._finalizer.alive:
            raise FailedPrecondition("this engine is closed")

    def compile(self, graph: Graph) -> str:
        from tensorferry.engines import _iree_graphs

        self._check_usable()
        data = _iree_graphs.prepare(graph)
        program = tempfile.mkdtemp(dir=self._folder)
        Path(program, "model.onnx").write_bytes(data)
        return program

    def run(self, program: str, inputs: Arrays, cancel: CancelToken) -> list[Any]:
        self._check_usable()
        worker = self._take_worker()
        try:
            outcome = worker.run(program, inputs, cancel)
        except BaseException:
            worker.kill()
            raise
        self._return_worker(worker)
        if isinstance(outcome, Exception):
            raise outcome
        return list(outcome)

    def _take_worker(self) -> _Worker:
        with self._lock:
            while self._idle:
                worker = self._idle.pop()
                if worker.is_alive():
                    return worker
                worker.kill()
        return _Worker(self._target, self._folder)

    def _return_worker(self, worker: _Worker) -> None:
        with self._lock:
            if self._finalizer.alive and len(self._idle) < _MAX_IDLE:
                self._idle.append(worker)
                return
        worker.kill()

    def release(self, program: str) -> None:
        shutil.rmtree(program, ignore_errors=True)

    def close(self) -> None:
        with self._lock:
            # Late in the exit, a call of the finalizer would do nothing.
            if self._finalizer.detach():
                _clean_up(self._owner_pid, self._folder, self._idle)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._target!r})"


@at_exit(Stage.IREE)
def _close_engines() -> None:
    for engine in list(_engines):
        engine.close()


os.register_at_fork(after_in_child=_engines.clear)
