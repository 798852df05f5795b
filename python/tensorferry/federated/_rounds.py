"""A reduction in progress: waiting for its tasks, and deciding whether enough clients came."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tensorferry._base.errors import DeadlineExceeded, Error, Unavailable
from tensorferry._base.patience import Patience
from tensorferry.federated._cohorts import ClientId, Cohort, count_clients, name_clients
from tensorferry.federated._plans import Lost, Part, Task

# After the deadline, the time that tasks get to say how far they came,
_GRACE = 1.0
# and what each still gets when others have used that up.
_LAST_LOOK = 0.2


class Outcome(NamedTuple):
    value: Any
    errors: dict[ClientId, Error]  # Of the missing clients, in order.


class NotYet(Exception):
    """The wait ran out, and the work goes on."""


class Round:
    """`finish` gets each task's clients that reported with its part, and all that reported."""

    def __init__(
        self,
        tasks: Iterable[Task],
        cohort: Cohort,
        min_clients: int | None,
        patience: Patience,
        finish: Callable[[list[tuple[list[ClientId], Part]], Cohort], Any],
    ) -> None:
        self._tasks = deque(tasks)
        self._cohort = cohort
        self._min_clients = min_clients
        self._patience = patience.extended(_GRACE)
        self._finish = finish
        # By task, so that one counts once even if Ctrl-C has it taken twice.
        self._parts: dict[int, tuple[Any, Part]] = {}
        self._errors: dict[ClientId, Error] = {}

    def wait(self, until: Patience) -> Outcome:
        """After `NotYet` or Ctrl-C it may be called again."""
        try:
            while self._tasks:
                self._take(self._tasks[0], until)
                self._tasks.popleft()
                self._check_enough()
        except NotYet:
            raise
        except Exception:
            while self._tasks:
                self._tasks.pop().give_up(is_late=False)
            raise
        errors, reported = self._errors, self._cohort
        if errors:
            errors = {client: errors[client] for client in reported.ids if client in errors}
            reported = Cohort([each for each in reported.ids if each not in errors], True)
        return Outcome(self._finish(list(self._parts.values()), reported), errors)

    def _take(self, task: Task, until: Patience) -> None:
        cutoff = max(self._patience.left(math.inf), _LAST_LOOK)
        left = until.left(math.inf)
        if task.wait(min(cutoff, left)):
            try:
                part = task.take(until.left())
            except Lost as loss:
                self._lose(task, loss.cause)
                return
            except DeadlineExceeded:
                if until.is_over():
                    raise NotYet from None
                raise
            self._errors |= part.failures
            reported: Any = task.clients
            if part.failures:
                reported = [client for client in reported if client not in part.failures]
            self._parts[len(self._tasks)] = reported, part
        elif cutoff <= left:
            task.give_up(is_late=True)
            self._lose(task, DeadlineExceeded("there was no answer in time"))
        else:
            raise NotYet

    def _lose(self, task: Task, cause: Error) -> None:
        cause.may_have_run = True
        self._errors |= dict.fromkeys(task.clients, cause)

    def _check_enough(self) -> None:
        count = len(self._cohort)
        if count - len(self._errors) >= (self._min_clients or count):
            return
        cause = next(iter(self._errors.values()))
        rule = "pass min_clients= to go on without some"
        rule = f"min_clients={self._min_clients} needs more" if self._min_clients else rule
        kind = DeadlineExceeded if isinstance(cause, DeadlineExceeded) else Unavailable
        error = kind(
            f"of {count_clients(count)}, {name_clients(list(self._errors))} did not report; "
            f"{rule}. The first cause: {cause}"
        )
        error.may_have_run = True
        raise error from cause
