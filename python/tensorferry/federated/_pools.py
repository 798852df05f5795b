"""Clients on threads of this process, or on a `concurrent.futures.Executor`."""

import concurrent.futures
import math
import os
import threading
from collections.abc import Sequence
from typing import Any

from tensorferry import _native
from tensorferry._base.deadline import Deadline
from tensorferry._base.errors import DeadlineExceeded, InvalidArgument, Unavailable
from tensorferry.federated._cohorts import ClientId, Cohort
from tensorferry.federated._copies import copy_for_all, copy_for_one
from tensorferry.federated._crews import Crew, make_report
from tensorferry.federated._lanes import Ending, Lane, call_here, run_lane
from tensorferry.federated._notes import count_note_bytes
from tensorferry.federated._plans import Lost, Part, Plan, Report, Source, Step, Task, cut

_Future = concurrent.futures.Future[Any]


class Pool:
    """With no executor, clients run on its own threads.

    An executor gets a task for each thread's clients. But a task that is stuck keeps its total, so
    where late clients are tolerated each client is a task, and the own threads hand those in.
    """

    def __init__(
        self,
        executor: concurrent.futures.Executor | None,
        clients_per_thread: int,
        max_threads: int | None,
    ) -> None:
        self._clients_per_thread = clients_per_thread
        self._max_threads = max_threads or _count_workers(executor)
        self._executor = executor
        self._forget_threads()

    def _forget_threads(self) -> None:
        self._pid = os.getpid()
        self._threads = self._make_threads()
        self._crews: dict[_Future, Crew] = {}  # For each of the own threads' tasks.
        self._submitted: dict[_Future, None] = {}
        self._relayed: dict[_Future, tuple[ClientId, Deadline]] = {}

    def _make_threads(self) -> concurrent.futures.Executor:
        return concurrent.futures.ThreadPoolExecutor(self._max_threads, "tensorferry-federated")

    def _leave_threads(self, crew: Crew) -> None:
        """Some may never be free again. The others end when they have no more work."""
        self._threads = self._make_threads()
        for future in crew.futures:
            self._crews.pop(future, None)

    def _notice_fork(self) -> None:
        if self._pid != os.getpid():
            self._forget_threads()

    def check_function(self, function: object, is_for_clients: bool) -> None:
        if isinstance(function, str):
            raise InvalidArgument(
                f"{function!r} names a method, but this runtime has no workers with addresses; "
                "pass the function itself"
            )

    def hold_one(self, value: object) -> Source:
        return Source(copy_for_all(value))

    def hold_each(self, values: Sequence[object], cohort: Cohort) -> Source:
        source = Source([], cohort)
        handed: set[int] = set()
        for client, value in zip(cohort.ids, values, strict=True):
            try:
                source.value.append(copy_for_one(value, handed))
            except TypeError as error:
                raise TypeError(f"client {client!r}: {error}") from None
        return source

    def hold_kept(self, parts: Sequence[Part], cohort: Cohort) -> Source:
        values: dict[ClientId, Any] = {}
        for part in parts:
            values.update(zip(part.clients, part.state, strict=True))
        return Source([values[client] for client in cohort.ids], cohort)

    def call(self, function: Any, args: Sequence[object], timeout: float | None) -> Any:
        return call_here(function, args, timeout)

    def start(self, plan: Plan, cohort: Cohort, deadline: Deadline) -> list[Task]:
        self._notice_fork()
        if not cohort:
            return []
        steps = [_unwrap(step, cohort) for step in plan.steps]
        note_bytes = count_note_bytes(len(cohort), len(plan.noted))
        lane = Lane(
            cohort.ids,
            steps,
            plan.reduction,
            plan.inputs,
            plan.tolerates,
            plan.noted,
            note_bytes,
            plan.keeps,
        )
        ranges = cut(len(cohort), self._clients_per_thread, self._max_threads)
        if plan.tolerates and deadline.left(math.inf) < math.inf:
            # One that is late again must not take the last free worker before the others have run.
            late = {client for client, own in self._relayed.copy().values() if own.is_over()}
            rows = sorted(range(len(cohort)), key=lambda row: cohort.ids[row] in late)
            shares = [iter(rows)] * len(ranges)
        elif self._executor is None:
            shares = [iter(range(first, end)) for first, end in ranges]
        else:
            lanes = [lane.narrow(first, end) for first, end in ranges]
            return [_LaneTask(each.clients, self._submit(each, deadline.left())) for each in lanes]
        for earlier in set(self._crews.copy().values()):
            earlier.notice_deadline()
        relay = None if self._executor is None else self._relay
        crew = Crew(lane, shares, deadline, relay, self._leave_threads)
        crew.start(self._threads)
        for future in crew.futures:
            _hold_until_done(self._crews, future, crew)
        return [crew]

    def _submit(self, lane: Lane, timeout: float | None) -> _Future:
        assert self._executor is not None
        try:
            future = self._executor.submit(run_lane, lane, timeout)
        except concurrent.futures.BrokenExecutor as error:
            future = concurrent.futures.Future()
            future.set_exception(error)
        _hold_until_done(self._submitted, future, None)
        return future

    def _relay(self, lane: Lane, deadline: Deadline) -> Ending | Exception:
        future = self._submit(lane, None)
        _hold_until_done(self._relayed, future, (lane.clients[0], deadline))
        if not _has_ended(future, deadline.left(math.inf)):
            future.cancel()
            return DeadlineExceeded("there was no answer in time")
        try:
            return _ending_of(future)
        except Lost as loss:
            return loss.cause

    def close(self, timeout: float | None) -> None:
        self._notice_fork()
        for crew in set(self._crews.copy().values()):
            if not crew.notice_deadline():
                crew.give_up(is_late=False)
        for future in self._submitted.copy():
            future.cancel()
        is_own = self._executor is None
        stuck = concurrent.futures.wait(self._crews.copy(), timeout if is_own else 0).not_done
        self._threads.shutdown(wait=not stuck)


class _LaneTask:
    def __init__(self, clients: Sequence[ClientId], future: _Future) -> None:
        self.clients = clients
        self._future = future

    def wait(self, timeout: float) -> bool:
        return _has_ended(self._future, timeout)

    def take(self, timeout: float | None) -> Report:
        return make_report(self.clients, [_ending_of(self._future)])

    def give_up(self, is_late: bool) -> None:
        self._future.cancel()


def _hold_until_done(table: dict[_Future, Any], future: _Future, value: object) -> None:
    table[future] = value
    future.add_done_callback(lambda done: table.pop(done, None))


def _has_ended(future: _Future, timeout: float) -> bool:
    try:
        future.exception(min(timeout, threading.TIMEOUT_MAX))
    except TimeoutError:
        return False
    except concurrent.futures.CancelledError:
        pass
    return True


def _ending_of(future: concurrent.futures.Future[Ending]) -> Ending:
    try:
        return future.result()
    except concurrent.futures.BrokenExecutor as error:
        raise Lost(Unavailable(f"the pool is broken: {error}")) from None
    except concurrent.futures.CancelledError:
        raise Lost(Unavailable("the pool has been shut down")) from None


def _unwrap(step: Step, cohort: Cohort) -> Step:
    """The step with plain values, and an "each" in the order of the cohort."""
    if step.kind == "ids":
        return Step("each", cohort.ids, None)
    if not isinstance(source := step.operand, Source):
        return step
    if source.cohort is not None:
        rows = source.cohort.rows_of(cohort)
        return Step("each", source.value if rows is None else [source.value[r] for r in rows], None)
    return Step(step.kind, source.value, None)


def _count_workers(executor: concurrent.futures.Executor | None) -> int:
    """One task for each worker sends each a broadcast once. The interface has no such count."""
    cores = _native.core_count()
    if executor is None:
        return min(32, cores + 4)  # As ThreadPoolExecutor, since clients may wait for files.
    for name in ("num_workers", "_max_workers"):  # mpi4py's, and the standard library's.
        if count := getattr(executor, name, None):
            return int(count)
    return cores
