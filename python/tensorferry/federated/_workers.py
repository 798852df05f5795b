"""Clients on executors in other processes. Each client's steps run there, in C."""

import contextlib
import math
import threading
import zlib
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from tensorferry import _native
from tensorferry._base.errors import (
    Cancelled,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    Unavailable,
)
from tensorferry._base.patience import Patience
from tensorferry._executor.ref import Ref
from tensorferry._executor.session import Session
from tensorferry._graph.computation import Computation
from tensorferry.federated._cohorts import ClientId, Cohort, check_ids
from tensorferry.federated._lanes import call_here
from tensorferry.federated._plans import Lost, Part, Plan, Source, Step, Task, blame, cut

_THREADS = 4
_MAX_DIALS = 32

# The least time for a dial, even when other workers have used up the rest.
_MOMENT = 1.0

_GONE = (Unavailable, Cancelled, FailedPrecondition)


class Workers:
    """A client's worker follows from its id alone, so that all its values meet there."""

    def __init__(
        self,
        addresses: Sequence[str],
        owners: Mapping[ClientId, int] | None,
        clients_per_thread: int,
        max_threads: int | None,
        connect_timeout: float,
        options: dict[str, Any],
    ) -> None:
        self._addresses = addresses
        self._owners = owners
        self._clients_per_thread = clients_per_thread
        self._max_threads = max_threads or _THREADS
        self._connect_timeout = connect_timeout
        self._options = options
        self._sessions: dict[int, Session] = {}
        self._dialled: set[int] = set()
        self._lock = threading.RLock()
        self._is_closed = False

    def check_function(self, function: object, is_for_clients: bool) -> None:
        if is_for_clients and not isinstance(function, Computation | str):
            name = getattr(function, "__name__", type(function).__name__)
            raise TypeError(
                f"cannot send {name} to workers, since nothing is pickled; pass a "
                "ferry.computation, or bind it on their servers and pass its name"
            )

    def hold_one(self, value: object) -> Source:
        copy, library = _native.snapshot(value)
        return Source(copy, None, library)

    def hold_each(self, values: Sequence[object], cohort: Cohort) -> Source:
        source = Source([], cohort)
        for client, value in zip(cohort.ids, values, strict=True):
            try:
                copy, library = _native.snapshot(value)
            except (InvalidArgument, TypeError) as error:
                raise type(error)(f"client {client!r}: {error}") from None
            source.value.append(copy)
            source.library = library if source.library is None else source.library
        return source

    def hold_kept(self, parts: list[tuple[list[ClientId], Any]], cohort: Cohort) -> Source:
        source = Source(None, Cohort(cohort.ids))
        for _, (worker, ref, source.library) in parts:
            source.sent[worker] = ref
        return source

    def call(self, function: Any, args: Sequence[object], timeout: float | None) -> Any:
        """A method runs on the first worker that can be reached."""
        if not isinstance(function, str):
            return call_here(function, args, timeout)
        with self._lock:
            alive = [worker for worker, each in self._sessions.items() if not _is_lost(each)]
            session = self._session(min(alive, default=0), self._connect_timeout)
        return session.call(function, *args).get(timeout)

    def start(self, plan: Plan, cohort: Cohort, patience: Patience) -> list[Task]:
        dialing = Patience(min(self._connect_timeout, patience.left(math.inf)))
        shares = self._split(cohort)

        def start_on(worker: int, seconds: float = 0.0) -> Task:
            try:
                session = self._session(worker, max(seconds, _MOMENT))
                return self._start_on(worker, session, plan, shares[worker], patience)
            except _GONE as error:
                return _FailedTask(shares[worker].ids, _lose(self._addresses[worker], error))

        with self._lock:
            needed = [worker for worker, share in enumerate(shares) if share]
            absent = [worker for worker in needed if _is_lost(self._sessions.get(worker))]
            tasks = {worker: start_on(worker) for worker in needed if worker not in absent}
            # Those that were lost before get a moment together, if the round can do without them.
            if optional := [each for each in absent if plan.tolerates and each in self._dialled]:
                with ThreadPoolExecutor(min(len(optional), _MAX_DIALS)) as dials:
                    tasks.update(zip(optional, dials.map(start_on, optional), strict=True))
            for worker in absent:
                if worker not in tasks:
                    tasks[worker] = start_on(worker, dialing.left(math.inf))
        return [tasks[worker] for worker in needed]

    def close(self, timeout: float | None) -> None:
        self._is_closed = True
        sessions, self._sessions = self._sessions, {}
        for session in sessions.values():
            _close(session)

    def _session(self, worker: int, seconds: float) -> Session:
        session = self._sessions.get(worker)
        if session is None or _is_lost(session):
            self._dialled.add(worker)
            seconds = min(seconds, self._connect_timeout)
            session = Session(self._addresses[worker], connect_timeout=seconds, **self._options)
            self._sessions[worker] = session
        if self._is_closed:
            _close(session)
        return session

    def _split(self, cohort: Cohort) -> list[Cohort]:
        count = len(self._addresses)
        if cohort.shares is None and isinstance(cohort.ids, range):
            cohort.shares = [Cohort(cohort.ids[worker::count]) for worker in range(count)]
        elif cohort.shares is None:
            lists: list[list[ClientId]] = [[] for _ in range(count)]
            for client in cohort.ids:
                lists[self._owner(client)].append(client)
            cohort.shares = list(map(Cohort, lists))
        return cohort.shares

    def _owner(self, client: ClientId) -> int:
        if self._owners is not None:
            return self._owners[client]
        number = client if isinstance(client, int) else zlib.crc32(ascii(client).encode())
        return number % len(self._addresses)

    def _place(self, step: Step, worker: int, session: Session, share: Cohort) -> tuple[Any, ...]:
        """The step as that worker gets it. A source is sent the first time that it is needed."""
        if step.kind == "ids":
            return "each", list(share.ids), None
        if isinstance(step.operand, Computation):
            return step.kind, session._send_once(step.operand), step.inputs
        if not isinstance(source := step.operand, Source):
            return step
        if source.cohort is None:
            held, rows = None, None
        else:
            held = self._split(source.cohort)[worker]
            rows = held.rows_of(share)
        ref = source.sent.get(worker)
        if ref is None or ref._session is not session:
            value = source.value
            if source.cohort is not None and held is not None:
                if value is None:
                    raise Unavailable("what was kept there went with an earlier connection")
                order = source.cohort.rows_of(held)
                value = value if order is None else [value[row] for row in order]
            ref = source.sent[worker] = session._core.put(session, value)
        return step.kind, ref, rows

    def _start_on(
        self, worker: int, session: Session, plan: Plan, share: Cohort, patience: Patience
    ) -> Task:
        core = session._core
        common = {"reduction": plan.reduction, "tolerates": plan.tolerates}
        steps = [self._place(step, worker, session, share) for step in plan.steps]
        sent = core.put(session, {**common, "steps": steps, "inputs": plan.inputs})
        can_merge = plan.merge is None or isinstance(plan.merge, Computation | str)
        ranges = cut(len(share), self._clients_per_thread, self._max_threads if can_merge else 1)
        timeout = patience.left()
        folds = [_native.fold(core, session, sent, first, end, timeout) for first, end in ranges]
        state, *others = states = [fold._select(0) for fold in folds]
        names = [share.ids] * len(folds)
        if others and plan.merge is None:
            merging = {**common, "steps": [("each", states, None)], "inputs": (0,), "merges": True}
            folds.append(_native.fold(core, session, merging, 0, len(states), None))
            names.append([share.ids[first] for first, _ in ranges])
            state = folds[-1]._select(0)
        elif others:
            for other in others:
                state = session.call(plan.merge, state, other)
        report = core.put(session, [(fold._select(1), fold._select(2)) for fold in folds])
        return _WorkerTask(worker, plan, share.ids, names, report, state)


class _WorkerTask:
    def __init__(
        self,
        worker: int,
        plan: Plan,
        clients: Sequence[ClientId],
        names: list[Sequence[ClientId]],
        report: Ref,
        state: Ref,
    ) -> None:
        self.clients = clients
        self._worker = worker
        self._keeps = plan.keeps
        libraries = (step.operand.library for step in plan.steps if type(step.operand) is Source)
        self._library = next((each for each in libraries if each is not None), None)
        self._names = names  # Of the clients, as each fold counts them.
        self._report = report
        self._state = state
        self._outcome: Any = None

    def wait(self, timeout: float) -> bool:
        try:
            self._outcome = self._outcome or self._report.get(timeout)
        except DeadlineExceeded:
            return False
        except Error as error:
            self._outcome = error
        return True

    def take(self, timeout: float | None) -> Part:
        try:
            if isinstance(self._outcome, Error):
                raise self._outcome
            state: Any = (self._worker, self._state, self._library)
            has_stopped = any(has_stopped for _, has_stopped in self._outcome)
            if not self._keeps and not has_stopped:
                state = self._state._get(timeout, None)
        except _GONE as error:
            raise _lose(self._state.session.address, error) from None
        failures = {}
        for names, (entries, has_stopped) in zip(self._names, self._outcome, strict=True):
            for row, *rest in entries:
                failures[names[row]] = blame(names[row], *rest)
            if has_stopped:
                raise failures[names[entries[-1][0]]]
        return Part(state, failures, self._library or 0)

    def give_up(self, is_late: bool) -> None:
        self._report.dispose()
        self._state.dispose()
        if is_late:  # It may be frozen, and then later rounds would fill its connection and wait.
            _close(self._state.session)


class _FailedTask:
    def __init__(self, clients: Sequence[ClientId], loss: Lost) -> None:
        self.clients = clients
        self._loss = loss

    def wait(self, timeout: float) -> bool:
        return True

    def take(self, timeout: float | None) -> Part:
        raise self._loss

    def give_up(self, is_late: bool) -> None:
        pass


def check_addresses(workers: Any) -> list[str]:
    addresses = list(workers) if isinstance(workers, Iterable) else [None]
    addresses = [workers] if isinstance(workers, str) else addresses
    if not all(isinstance(address, str) for address in addresses):
        raise TypeError(
            "workers must be a list of addresses, {address: [client ids]}, a "
            f"concurrent.futures.Executor or None, not {workers!r}"
        )
    if not addresses:
        raise InvalidArgument("workers is empty; None runs the clients on threads here")
    return cast(list[str], addresses)


def find_owners(workers: Mapping[str, Iterable[ClientId]]) -> dict[ClientId, int]:
    owners: dict[ClientId, int] = {}
    for worker, (address, ids) in enumerate(workers.items()):
        for client in check_ids(ids, f"workers[{address!r}]"):
            if owners.setdefault(client, worker) != worker:
                first = list(workers)[owners[client]]
                raise InvalidArgument(f"client {client!r} is on both {first} and {address}")
    return owners


def _lose(address: str | None, cause: Error) -> Lost:
    return Lost(Unavailable(f"the worker at {address} is lost: {cause}"))


def _is_lost(session: Session | None) -> bool:
    return session is None or session._is_closed or session._core.is_lost()


def _close(session: Session) -> None:
    """It has no updates to wait for."""
    with contextlib.suppress(Error):
        session.close(0.0)
