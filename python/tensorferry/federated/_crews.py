"""A fold on threads of this process, which gives its result although a thread is stuck.

A thread runs a client without the lock of its seat, and adds the result under it. So whoever ends
the fold takes each seat's lock, and then has its state without the client that is still running.
"""

import concurrent.futures
import math
import threading
from collections.abc import Callable, Iterator, Sequence

from tensorferry._base.deadline import Deadline
from tensorferry._base.errors import Cancelled
from tensorferry.federated._cohorts import ClientId
from tensorferry.federated._lanes import UNFINISHED, UNSTARTED, Ending, Fold, Lane
from tensorferry.federated._plans import Part, Report, blame

# Runs a client somewhere else, and waits for it.
Relay = Callable[[Lane, Deadline], Ending | Exception]


class _Seat:
    def __init__(self, rows: Iterator[int]) -> None:
        self.rows = rows  # Which other seats may share.
        self.lock = threading.Lock()
        self.fold: Fold | None = None
        self.row: int | None = None  # That is running.


class Crew:
    """A task with a thread for each of `shares`. `on_stuck` is told of those that it leaves."""

    def __init__(
        self,
        lane: Lane,
        shares: Sequence[Iterator[int]],
        deadline: Deadline,
        relay: Relay | None,
        on_stuck: Callable[["Crew"], None],
    ) -> None:
        self.clients = lane.clients
        self._lane = lane
        self._deadline = deadline
        self._relay = relay
        self._on_stuck = on_stuck
        self._seats = [_Seat(rows) for rows in shares]
        self._lock = threading.Lock()
        self._left = len(lane.clients)
        self._is_over = False
        self._has_ended = threading.Event()
        self._error: BaseException | None = None
        self._report: Report | None = None
        self.futures: list[concurrent.futures.Future[None]] = []

    def start(self, threads: concurrent.futures.Executor) -> None:
        self.futures = [threads.submit(self._work, seat) for seat in self._seats]

    def wait(self, timeout: float) -> bool:
        seconds = min(timeout, self._deadline.left(math.inf), threading.TIMEOUT_MAX)
        return self._has_ended.wait(seconds) or self.notice_deadline()

    def notice_deadline(self) -> bool:
        """Stops if that has passed, and says whether it has ended."""
        if self._deadline.is_over():
            self._stop()
            if any(seat.row is not None for seat in self._seats):
                self._on_stuck(self)
        return self._has_ended.is_set()

    def take(self, timeout: float | None) -> Report:
        if self._error is not None:
            raise self._error
        self._stop()
        self._report = self._report or self._make_report()
        return self._report

    def give_up(self, is_late: bool) -> None:
        if self._left and not self._deadline.is_over():
            self._error = self._error or Cancelled("the reduction was stopped")
        self._stop()

    def _stop(self) -> None:
        self._is_over = True
        for future in self.futures:
            future.cancel()
        self._has_ended.set()

    def _make_report(self) -> Report:
        endings = []
        failures = dict.fromkeys(range(len(self.clients) if self._left else 0), UNSTARTED)
        for seat in self._seats:
            with seat.lock:
                if seat.fold is not None:
                    if seat.row is not None:
                        seat.fold.fail(seat.row, UNFINISHED)
                    endings.append(seat.fold.end())
                    seat.fold = None
        if self._error is not None:  # From a client that was being added at the deadline.
            raise self._error
        for ending in endings if failures else ():
            for row in (*ending.rows, *ending.failures):
                del failures[row]
        return make_report(self.clients, [*endings, Ending([], None, [], dict(failures), 0)])

    def _work(self, seat: _Seat) -> None:
        try:
            fold = Fold(self._lane)
            with seat.lock:
                seat.fold = fold
            while self._run_next(seat, fold):
                pass
        except BaseException as error:
            if not self._is_late():
                self._error = self._error or error
                self._stop()

    def _run_next(self, seat: _Seat, fold: Fold) -> bool:
        with seat.lock:
            row = seat.row = None if self._is_late() else next(seat.rows, None)
        if row is None:
            return False
        relay = self._relay
        outcome = fold.run(row) if relay is None else relay(fold.narrow(row), self._deadline)
        with seat.lock:
            if self._is_late():
                return False
            try:
                fold.add(row, outcome)
            except Exception as error:
                self._error = self._error or error
                raise
            seat.row = None
            with self._lock:
                self._left -= 1
                if self._left == 0:
                    self._has_ended.set()
        return True

    def _is_late(self) -> bool:
        return self._is_over or self._deadline.is_over()


def make_report(clients: Sequence[ClientId], endings: Sequence[Ending]) -> Report:
    parts = [
        Part([clients[row] for row in each.rows], each.state, each.library, each.notes)
        for each in endings
        if each.rows
    ]
    failures = (pair for each in endings for pair in each.failures.items())
    return Report(parts, {clients[row]: blame(clients[row], *cause) for row, cause in failures})
