"""Threads that repeat a call, and what they measure."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import tensorferry as ferry
from tensorferry._base.deadline import Deadline
from tensorferry._cli.quantiles import summarize
from tensorferry._cli.text import Failure

# Of a latency. They keep it within 1%, and the histogram small however long the run.
_KEPT_BITS = 8


class _Tally:
    """One thread's counts, so that calling takes no lock."""

    def __init__(self) -> None:
        self.latencies_ns: Counter[int] = Counter()
        self.total_ns = 0
        self.errors: Counter[str] = Counter()


class Load:
    """Calls `call` `count` times, or until it is stopped.

    Attributes:
        first_error: Of the calls that failed.
        fatal_error: One that ended the run, because every further call would meet it too.
    """

    def __init__(self, call: Callable[[], object], count: int | None) -> None:
        self.first_error: Exception | None = None
        self.fatal_error: Exception | None = None
        self._call = call
        self._tickets = itertools.repeat(None) if count is None else itertools.repeat(None, count)
        self._tallies: dict[threading.Thread, _Tally] = {}
        self._go = threading.Event()
        self._start = time.perf_counter()
        self._end: float | None = None
        self._has_succeeded = False

    def start(self, concurrency: int) -> None:
        for _ in range(concurrency):
            tally = _Tally()
            thread = threading.Thread(target=self._work, args=(tally,), daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                raise Failure(f"cannot run {concurrency} callers: {error}") from None
            self._tallies[thread] = tally
        self._start = time.perf_counter()
        self._go.set()

    def wait(self, timeout: float) -> bool:
        """Whether the run has ended by itself."""
        deadline = Deadline(timeout)
        for thread in self._tallies:
            thread.join(deadline.left())
        return bool(self.fatal_error) or not any(thread.is_alive() for thread in self._tallies)

    def stop(self, cancel: Callable[[], None]) -> None:
        """`cancel` must end the calls in flight, which do not count."""
        self._end = self._end or time.perf_counter()
        self._go.set()
        cancel()
        for thread in self._tallies:
            thread.join()

    def has_run(self) -> bool:
        """Whether there is anything to report."""
        return self._has_succeeded or bool(self.first_error and not self.fatal_error)

    def report(self) -> dict[str, Any]:
        """The "calls" and their "latency" are the ones that succeeded."""
        latencies: Counter[float] = Counter()
        errors: Counter[str] = Counter()
        for tally in self._tallies.values():
            # Copies, because the thread may add a key meanwhile.
            latencies.update({ns / 1e9: count for ns, count in dict(tally.latencies_ns).items()})
            errors.update(dict(tally.errors))
        seconds = (self._end or time.perf_counter()) - self._start
        total_ns = sum(tally.total_ns for tally in self._tallies.values())
        return {
            "seconds": seconds,
            "calls": latencies.total(),
            "calls_per_second": latencies.total() / seconds,
            "latency": summarize(latencies, total_ns / 1e9),
            "errors": errors.total(),
            "errors_by_kind": dict(errors.most_common()),
        }

    def _work(self, tally: _Tally) -> None:
        self._go.wait()
        for _ in self._tickets:
            if self._end:
                return
            start_ns = time.perf_counter_ns()
            try:
                self._call()
            except Exception as error:
                if not self._end:
                    self._count_error(tally, error)
                continue
            elapsed_ns = time.perf_counter_ns() - start_ns
            if not self._end:
                dropped = max(elapsed_ns.bit_length() - _KEPT_BITS, 0)
                tally.latencies_ns[elapsed_ns >> dropped << dropped] += 1
                tally.total_ns += elapsed_ns
                self._has_succeeded = True

    def _count_error(self, tally: _Tally, error: Exception) -> None:
        tally.errors[type(error).__name__] += 1
        self.first_error = self.first_error or error
        is_wrong_call = isinstance(error, ferry.NotFound | ferry.InvalidArgument)
        is_cut_off = isinstance(error, ferry.Unavailable | ferry.Unauthenticated)
        if (
            not isinstance(error, ferry.Error)
            or (is_cut_off and not isinstance(error, ferry.RemoteError))
            or (is_wrong_call and not self._has_succeeded)
        ):
            self.fatal_error = error
            self._end = time.perf_counter()
