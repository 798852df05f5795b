"""Clients on executors in other processes. Each client's steps run there, in C."""

import concurrent.futures
import contextlib
import functools
import threading
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from tensorferry import _native
from tensorferry._base.deadline import Deadline
from tensorferry._base.errors import DeadlineExceeded, Error, InvalidArgument, Unavailable
from tensorferry._executor.session import Session
from tensorferry._graph.computation import Computation
from tensorferry.federated._cohorts import ClientId, Cohort, check_ids
from tensorferry.federated._folds import call_here
from tensorferry.federated._plans import Lost, Part, Plan, Source, Step, Task, cut
from tensorferry.federated._shares import (
    LOSS_ERRORS,
    FailedTask,
    WorkerTask,
    start_concurrently,
    worker_lost,
)

_THREADS = 4

# The least time for a dial, even when other workers have used up the rest.
_MIN_DIAL = 1.0

_NO_ANSWER = "it has not answered since an earlier reduction"


class Workers:
    """A client's worker follows from its id alone, so that all its values are there."""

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
        self._silent: set[int] = set()  # Those that missed a round, and have not answered since.
        self._locks = [threading.RLock() for _ in addresses]  # For dialling and sending.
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

    def hold_kept(self, parts: Sequence[Part], cohort: Cohort) -> Source:
        source = Source(None, Cohort(cohort.ids))
        for part in parts:
            worker, ref, source.library = part.state
            source.sent[worker] = ref
        return source

    def call(self, function: Any, args: Sequence[object], timeout: float | None) -> Any:
        """A method runs on the first worker that can be reached."""
        if not isinstance(function, str):
            return call_here(function, args, timeout)
        worker = min(filter(self._is_up, range(len(self._addresses))), default=0)
        with self._locks[worker]:
            session = self._session(worker, self._connect_timeout)
        return session.call(function, *args).get(timeout)

    def start(self, plan: Plan, cohort: Cohort, deadline: Deadline) -> list[Task]:
        dialing = Deadline(deadline.cap(self._connect_timeout))
        shares = self._split(cohort)
        needed = [worker for worker, share in enumerate(shares) if share]
        absent = {worker for worker in needed if not self._is_up(worker)}
        # Those that were lost before get one short dial, if the round can do without them.
        optional = absent & self._dialled if plan.tolerates else set()

        def start_on(worker: int) -> Task:
            seconds = _MIN_DIAL if worker in optional else max(dialing.cap(), _MIN_DIAL)
            lock = self._locks[worker]
            try:
                wait = seconds if worker in self._silent else -1
                if not lock.acquire(timeout=wait):
                    raise Unavailable(_NO_ANSWER)
                try:
                    session = self._session(worker, seconds)
                    return self._start_on(worker, session, plan, shares[worker], deadline)
                finally:
                    lock.release()
            except LOSS_ERRORS as error:
                return FailedTask(shares[worker].ids, worker_lost(self._addresses[worker], error))

        # A worker that has stopped reading must not use up the others' time.
        sends = start_concurrently(start_on, needed if deadline.is_finite() else sorted(optional))
        here = sorted(set(needed) - sends.keys(), key=absent.__contains__)
        tasks = {worker: start_on(worker) for worker in here}
        concurrent.futures.wait(sends.values(), deadline.extended(_MIN_DIAL).cap())
        for worker, send in sends.items():
            if send.done():
                tasks[worker] = send.result()
                continue
            if not send.cancel():
                self._silent.add(worker)
            cause = DeadlineExceeded(f"the worker at {self._addresses[worker]} took too long")
            tasks[worker] = FailedTask(shares[worker].ids, Lost(cause))
        return [tasks[worker] for worker in needed]

    def close(self, timeout: float | None) -> None:
        self._is_closed = True
        sessions, self._sessions = self._sessions, {}
        for session in list(sessions.values()):
            _close(session)

    def _is_up(self, worker: int) -> bool:
        return worker not in self._silent and not _is_lost(self._sessions.get(worker))

    def _session(self, worker: int, seconds: float) -> Session:
        session = self._sessions.get(worker)
        seconds = min(seconds, self._connect_timeout)
        if session is not None and worker in self._silent and not _is_lost(session):
            # It may be frozen, and then a round's values would fill its connection and wait.
            try:
                session.stats(seconds)
            except DeadlineExceeded:
                raise Unavailable(_NO_ANSWER) from None
            except LOSS_ERRORS:
                _close(session)
        if session is None or _is_lost(session):
            self._dialled.add(worker)
            session = Session(self._addresses[worker], connect_timeout=seconds, **self._options)
            self._sessions[worker] = session
        self._silent.discard(worker)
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
        held = None if source.cohort is None else self._split(source.cohort)[worker]
        rows = None if held is None else held.rows_of(share)
        ref = source.sent.get(worker)
        if ref is None or ref._session is not session:
            value = source.value
            if held is not None:
                if value is None:
                    raise Unavailable("what was kept there went with an earlier connection")
                value = source.values_at(held)
            ref = source.sent[worker] = session._core.put(session, value)
        return step.kind, ref, rows

    def _start_on(
        self, worker: int, session: Session, plan: Plan, share: Cohort, deadline: Deadline
    ) -> Task:
        core = session._core
        can_merge = plan.merge is None or isinstance(plan.merge, Computation | str)
        threads = len(cut(len(share), self._clients_per_thread, self._max_threads))
        threads = threads if can_merge else 1
        message = {
            "steps": [self._place(step, worker, session, share) for step in plan.steps],
            "reduction": plan.reduction,
            "inputs": plan.inputs,
            "tolerates": plan.tolerates,
            "threads": threads,
        }
        if plan.noted:
            message["notes"] = plan.noted
        sent = core.put(session, message)
        fold = _native.fold(core, session, sent, len(share), deadline.left())
        state = fold._select(0)
        if plan.reduction == "last":
            state, *others = [state._select(index) for index in range(threads)]
            for other in others:
                state = session.call(plan.merge, state, other)
        report = core.put(session, (fold._select(1), fold._select(2)))
        notes = fold._select(3) if plan.noted else None
        on_timeout = functools.partial(self._silent.add, worker)
        return WorkerTask(worker, plan, share.ids, report, state, notes, on_timeout)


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


def _is_lost(session: Session | None) -> bool:
    return session is None or session._is_closed or session._core.is_lost()


def _close(session: Session) -> None:
    """It has no updates to wait for."""
    with contextlib.suppress(Error):
        session.close(0.0)
