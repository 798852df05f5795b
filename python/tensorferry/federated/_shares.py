"""One worker's share of a reduction, while it is sent and while it runs."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from tensorferry._base.errors import (
    Cancelled,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    Unavailable,
)
from tensorferry._executor.ref import Ref
from tensorferry.federated._cohorts import ClientId
from tensorferry.federated._plans import Lost, Part, Plan, Report, Source, Task, client_error

LOSS_ERRORS = (Unavailable, Cancelled, FailedPrecondition)

_MAX_SENDERS = 32


def start_concurrently(
    start: Callable[[int], Task], workers: Sequence[int]
) -> dict[int, Future[Task]]:
    """On daemon threads, since a send to a frozen worker lasts until its session is closed."""
    futures = {worker: Future[Task]() for worker in workers}
    waiting = iter(list(futures.items()))

    def send() -> None:
        for worker, future in waiting:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(start(worker))
                except BaseException as error:
                    future.set_exception(error)

    for _ in range(min(len(workers), _MAX_SENDERS)):
        threading.Thread(target=send, name="tensorferry-federated-send", daemon=True).start()
    return futures


class WorkerTask:
    def __init__(
        self,
        worker: int,
        plan: Plan,
        clients: Sequence[ClientId],
        report: Ref,
        state: Ref,
        notes: Ref | None,
        on_timeout: Callable[[], None],
    ) -> None:
        self.clients = clients
        self._worker = worker
        self._keeps = plan.keeps
        libraries = (step.operand.library for step in plan.steps if type(step.operand) is Source)
        self._library = next((each for each in libraries if each is not None), None)
        self._report = report
        self._state = state
        self._notes = notes  # They stay on the worker unless a later reduction needs them.
        self._on_timeout = on_timeout
        self._outcome: Any = None

    def wait(self, timeout: float) -> bool:
        try:
            self._outcome = self._outcome or self._report.get(timeout)
        except DeadlineExceeded:
            return False
        except Error as error:
            self._outcome = error
        return True

    def take(self, timeout: float | None) -> Report:
        try:
            if isinstance(self._outcome, Error):
                raise self._outcome
            entries, has_stopped = self._outcome
            state: Any = (self._worker, self._state, self._library)
            if not self._keeps and not has_stopped:
                state = self._state._get(timeout, None)
        except LOSS_ERRORS as error:
            raise worker_lost(self._state.session.address, error) from None
        clients = self.clients
        failures = {clients[row]: client_error(clients[row], *cause) for row, *cause in entries}
        if has_stopped:
            raise failures[clients[entries[-1][0]]]
        if failures:
            clients = [client for client in clients if client not in failures]
        return Report([Part(clients, state, self._library or 0, self._notes)], failures)

    def give_up(self, is_late: bool) -> None:
        for ref in (self._report, self._state, self._notes):
            if ref is not None:
                ref.dispose()
        if is_late:
            self._on_timeout()


class FailedTask:
    def __init__(self, clients: Sequence[ClientId], loss: Lost) -> None:
        self.clients = clients
        self._loss = loss

    def wait(self, timeout: float) -> bool:
        return True

    def take(self, timeout: float | None) -> Report:
        raise self._loss

    def give_up(self, is_late: bool) -> None:
        pass


def worker_lost(address: str | None, cause: Error) -> Lost:
    return Lost(Unavailable(f"the worker at {address} is lost: {cause}"))
