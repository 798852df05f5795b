"""One worker, as its parent sees it."""

import contextlib
import enum
import math
import multiprocessing
import os
import signal
import time
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection

from tensorferry._base.errors import Error, printable
from tensorferry._client.client import Client
from tensorferry._workers import child
from tensorferry._workers.child import Report

_MAX_TRACE_BYTES = 1 << 16
_ANSWER_WAIT = 1.0
_ASKING_INTERVAL = 0.1

# A fork would inherit the parent's threads, and run its old code after a reload.
_context = multiprocessing.get_context("spawn")


class Phase(enum.IntEnum):
    """In their order, of which any may be skipped."""

    STARTING = enum.auto()
    JOINING = enum.auto()  # It listens, and has not been ready yet.
    SERVING = enum.auto()
    DRAINING = enum.auto()  # It gets no new calls.
    STOPPING = enum.auto()


class Worker:
    """It lives no longer than the thread that made it."""

    def __init__(self, assignment: child.Assignment, generation: int) -> None:
        self.generation = generation
        self.replaces: Worker | None = None  # Until it serves.
        self.phase = Phase.STARTING
        self.phase_began = time.monotonic()
        self.address: str | None = None
        self.failure: str | None = None
        self.got_sigterm = False
        self.is_stuck = False
        self.silence = 0.0  # Seconds without a report.
        self._handler_timeouts: dict[str, float] = {}
        self._next_ask = 0.0
        self._kill_time = math.inf
        self._token = assignment.options["token"]
        self._trace = b""
        self._pipe, far_pipe = _context.Pipe()
        self._traces, far_traces = _context.Pipe(duplex=False)
        self._process = _context.Process(
            target=child.main,
            args=(assignment, time.time(), far_pipe, far_traces),
            name="tensorferry-worker",
        )
        resource_tracker.ensure_running()  # Or else `start` does this, which unblocks signals.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, child.PARENTS_SIGNALS)
        try:
            with far_pipe, far_traces:
                self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.name = str(self._process.pid)

    def enter(self, phase: Phase) -> None:
        self.phase, self.phase_began = phase, time.monotonic()
        if phase is Phase.STOPPING:
            self._pipe.close()

    def time_in_phase(self) -> float:
        return time.monotonic() - self.phase_began

    def sources(self) -> list[Connection]:
        """What to wait on, besides the time."""
        return [each for each in (self._pipe, self._traces) if not each.closed]

    def read(self) -> None:
        """Takes in what it has sent, and does not wait."""
        try:
            while not self._pipe.closed and self._pipe.poll():
                report, value = self._pipe.recv()
                self.silence = 0.0
                self.address = value if report is Report.LISTENING else self.address
                self.failure = value if report is Report.FAILED else self.failure
                self._handler_timeouts = value if report is Report.ALIVE else self._handler_timeouts
                self.got_sigterm |= report is Report.TERMINATED
        except (EOFError, OSError):
            self._pipe.close()
        while not self._traces.closed and self._traces.poll():
            text = os.read(self._traces.fileno(), _MAX_TRACE_BYTES)
            self._trace = (self._trace + text)[-_MAX_TRACE_BYTES:]
            if not text:
                self._traces.close()

    def find_overdue(self) -> str | None:
        """A method with a batch that is past its `handler_timeout`. Asking needs no GIL there."""
        if not self._handler_timeouts or self.address is None or time.monotonic() < self._next_ask:
            return None
        self._next_ask = time.monotonic() + _ASKING_INTERVAL
        try:
            with Client(self.address, token=self._token, shared_memory=False) as client:
                methods = client.stats(timeout=_ANSWER_WAIT)["methods"]
        except Error:
            return None  # If that lasts, its silence or its end shows.
        for name, seconds in self._handler_timeouts.items():
            if (methods[name]["oldest_running_seconds"] or 0) >= seconds:
                return name
        return None

    def has_ended(self) -> bool:
        return not self._process.is_alive()

    def ask_for_trace(self) -> None:
        if not self.has_ended():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(self.name), child.TRACE_SIGNAL)

    def kill(self) -> None:
        self._process.kill()

    def kill_after(self, seconds: float) -> None:
        """Kills it if that many have passed since the first such call."""
        self._kill_time = min(self._kill_time, time.monotonic() + seconds)
        if time.monotonic() >= self._kill_time:
            self.kill()

    def trace(self) -> str:
        text = self.failure or self._trace.decode(errors="replace").rstrip()
        return printable(f":\n{text}" if "\n" in text else f": {text}" if text else "")

    def ending(self) -> str:
        """How one that has ended did so, to follow its name."""
        status = self._process.exitcode or 0
        if self.failure is not None:
            return f"failed to start{self.trace()}"
        if status >= 0:
            return f"exited with status {status}{self.trace()}"
        names = {each.value: each.name for each in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}{self.trace()}"

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        for each in (self._process, self._pipe, self._traces):
            each.close()
