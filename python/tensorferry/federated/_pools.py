"""Clients on threads of this process, or on a `concurrent.futures.Executor`."""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from tensorferry._base.errors import InvalidArgument, Unavailable
from tensorferry._base.patience import Patience
from tensorferry.federated._cohorts import ClientId, Cohort
from tensorferry.federated._copies import duplicate, duplicate_all, has_objects
from tensorferry.federated._lanes import Ending, Lane, call_here, run_lane
from tensorferry.federated._plans import Lost, Part, Plan, Source, Step, Task, blame, cut


class Pool:
    """With no executor it has threads of its own."""

    def __init__(
        self,
        executor: concurrent.futures.Executor | None,
        clients_per_thread: int,
        max_threads: int | None,
    ) -> None:
        self._clients_per_thread = clients_per_thread
        self._max_threads = max_threads or _count_workers(executor)
        self._is_own = executor is None
        self._executor = executor or self._make_threads()
        self._closed = threading.Event()
        self._running: set[concurrent.futures.Future[Ending]] = set()
        self._pid = os.getpid()

    def _make_threads(self) -> concurrent.futures.Executor:
        return concurrent.futures.ThreadPoolExecutor(self._max_threads, "tensorferry-federated")

    def _replace_threads(self) -> None:
        """For when some may never be free again. The old ones end when they have no more work."""
        if self._is_own:
            self._executor = self._make_threads()

    def _notice_fork(self) -> None:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._running = set()
            self._replace_threads()

    def check_function(self, function: object, is_for_clients: bool) -> None:
        if isinstance(function, str):
            raise InvalidArgument(
                f"{function!r} names a method, but this runtime has no workers with addresses; "
                "pass the function itself"
            )

    def hold_one(self, value: object) -> Source:
        return Source(duplicate_all(value))

    def hold_each(self, values: Sequence[object], cohort: Cohort) -> Source:
        return Source(list(map(duplicate, values)), cohort)

    def hold_kept(self, parts: list[tuple[list[ClientId], Any]], cohort: Cohort) -> Source:
        values = {key: item for ids, state in parts for key, item in zip(ids, state, strict=True)}
        return Source([values[client] for client in cohort.ids], cohort)

    def call(self, function: Any, args: Sequence[object], timeout: float | None) -> Any:
        return call_here(function, args, timeout)

    def start(self, plan: Plan, cohort: Cohort, patience: Patience) -> list[Task]:
        self._notice_fork()
        steps = [_unwrap(step, cohort) for step in plan.steps]
        tasks: list[Task] = []
        for first, end in cut(len(cohort), self._clients_per_thread, self._max_threads):
            own = [
                Step("each", step.operand[first:end], None) if step.kind == "each" else step
                for step in steps
            ]
            clients = cohort.ids[first:end]
            lane = Lane(clients, own, plan.reduction, plan.inputs, plan.tolerates, patience.left())
            tasks.append(self._submit(lane))
        return tasks

    def _submit(self, lane: Lane) -> Task:
        stop = threading.Event()
        stops = (stop, self._closed) if self._is_own else ()  # Events do not pickle.
        try:
            future = self._executor.submit(run_lane, lane, stops)
        except concurrent.futures.BrokenExecutor as error:
            future = concurrent.futures.Future()
            future.set_exception(error)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return _LaneTask(lane.clients, future, stop, self._replace_threads)

    def close(self, timeout: float | None) -> None:
        self._notice_fork()
        self._closed.set()
        started = [future for future in self._running.copy() if not future.cancel()]
        if self._is_own:
            stuck = concurrent.futures.wait(started, timeout).not_done
            self._executor.shutdown(wait=not stuck)


class _LaneTask:
    def __init__(
        self,
        clients: Sequence[ClientId],
        future: concurrent.futures.Future[Ending],
        stop: threading.Event,
        on_stuck: Callable[[], None],
    ) -> None:
        self.clients = clients
        self._future = future
        self._stop = stop
        self._on_stuck = on_stuck

    def wait(self, timeout: float) -> bool:
        try:
            self._future.exception(min(timeout, threading.TIMEOUT_MAX))
        except TimeoutError:
            return False
        except concurrent.futures.CancelledError:
            pass
        return True

    def take(self, timeout: float | None) -> Part:
        try:
            state, failures, library = self._future.result()
        except concurrent.futures.BrokenExecutor as error:
            raise Lost(Unavailable(f"the pool is broken: {error}")) from None
        except concurrent.futures.CancelledError:
            raise Lost(Unavailable("the pool has been shut down")) from None
        blamed = {}
        for row, code, message, details in failures:
            blamed[self.clients[row]] = blame(self.clients[row], code, message, details)
        return Part(state, blamed, library)

    def give_up(self, is_late: bool) -> None:
        self._stop.set()
        self._future.cancel()
        if is_late:
            self._on_stuck()


def _unwrap(step: Step, cohort: Cohort) -> Step:
    """The step with plain values, and an "each" in the order of the cohort."""
    if step.kind == "ids":
        return Step("each", cohort.ids, None)
    if not isinstance(source := step.operand, Source):
        return step
    if source.cohort is not None:
        rows = source.cohort.rows_of(cohort)
        return Step("each", source.value if rows is None else [source.value[r] for r in rows], None)
    is_deep = step.kind == "all" and has_objects(source.value)
    return Step("deep" if is_deep else step.kind, source.value, None)


def _count_workers(executor: concurrent.futures.Executor | None) -> int:
    """One task for each worker sends each a broadcast once. The interface has no such count."""
    cores = len(os.sched_getaffinity(0))
    if executor is None:
        return min(32, cores + 4)  # As ThreadPoolExecutor, since clients may wait for files.
    for name in ("num_workers", "_max_workers"):  # mpi4py's, and the standard library's.
        if count := getattr(executor, name, None):
            return int(count)
    return cores
