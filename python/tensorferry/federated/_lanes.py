"""A fold in Python: one thread's clients, one after another, here or in a pool's process."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorferry import _native
from tensorferry._base.errors import Cancelled, Code, InvalidArgument, NotFound, describe_failure
from tensorferry._base.patience import Patience
from tensorferry._graph.computation import Computation
from tensorferry._value.nests import map_leaves
from tensorferry.federated._cohorts import ClientId
from tensorferry.federated._copies import duplicate, duplicate_all, same
from tensorferry.federated._plans import Step

_LATE = (int(Code.DEADLINE_EXCEEDED), "the time ran out before its turn", None)

# Takes a client's row and its registers so far.
_Runner = Callable[[int, list[Any]], Any]


class Lane(NamedTuple):
    """All that is pickled. An "each" has its clients' values, and a "deep" is an "all" to copy."""

    clients: Sequence[ClientId]
    steps: list[Step]
    reduction: str
    inputs: tuple[int, ...]
    tolerates: bool
    timeout: float | None


class Ending(NamedTuple):
    state: Any
    failures: list[tuple[int, int, str, object]]  # As a fold's.
    library: int


def call_here(function: Any, args: Sequence[object], timeout: float | None = None) -> Any:
    if isinstance(function, Computation):
        return function(*args).get(timeout)
    return function(*args)


def find_item(container: Any, key: str | int) -> Any:
    if isinstance(container, Mapping):
        if key in container:
            return container[key]
    elif isinstance(container, list | tuple) and key in range(-len(container), len(container)):
        return container[int(key)]
    keys = f" with the keys {list(container)}" if isinstance(container, Mapping) else ""
    raise NotFound(f"there is no item {key!r} in a {type(container).__name__}{keys}")


class _Fold:
    def __init__(self, lane: Lane) -> None:
        self.state: Any = [] if lane.reduction == "collect" else None
        adds = lane.reduction in ("sum", "mean")
        self.accumulator = _native.Accumulator(lane.reduction == "mean") if adds else None
        self.tolerates = lane.tolerates
        self.runners = [self._prepare(step, lane.steps) for step in lane.steps]
        if self.accumulator is not None:
            self.reduce: Callable[..., None] = self.accumulator.add
        else:
            self.reduce = self._collect if lane.reduction == "collect" else self._replace

    def _collect(self, value: object) -> None:
        self.state.append(duplicate(value))

    def _replace(self, value: object) -> None:
        self.state = value

    def _prepare(self, step: Step, steps: list[Step]) -> _Runner:
        kind, operand, inputs = step
        if kind == "all":
            return lambda row, registers: operand
        if kind == "deep":
            return lambda row, registers: duplicate_all(operand)
        if kind == "each":
            return lambda row, registers: operand[row]
        if kind == "state":
            self.state = duplicate_all(operand)
            # A client that fails halfway must leave no trace in it.
            copy = duplicate_all if self.tolerates else same
            return lambda row, registers: copy(self.state)
        if kind == "pack":
            return lambda row, registers: map_leaves(registers.__getitem__, inputs)
        if kind == "item":
            return lambda row, registers: find_item(registers[inputs], operand)
        if isinstance(operand, Computation):
            return lambda row, registers: call_here(operand, [registers[at] for at in inputs])
        # The state is the function's to change.
        places = [(at, steps[at].kind == "state") for at in inputs]
        return lambda row, registers: operand(
            *[registers[at] if is_own else duplicate(registers[at]) for at, is_own in places]
        )


def run_lane(lane: Lane, stops: Sequence[threading.Event] = ()) -> Ending:
    """Raises what a client raises, unless the lane tolerates that."""
    fold = _Fold(lane)
    patience = None if lane.timeout is None else Patience(lane.timeout)
    failures: list[tuple[int, int, str, object]] = []
    for row, client in enumerate(lane.clients):
        if stops and any(stop.is_set() for stop in stops):
            raise Cancelled("the reduction was stopped")
        if patience and patience.is_over():
            failures.append((row, *_LATE))
            continue
        registers: list[Any] = []
        try:
            for runner in fold.runners:
                registers.append(runner(row, registers))
        except Exception as error:
            if not lane.tolerates:
                error.add_note(f"It was raised for client {client!r}.")
                raise
            code, message, details = describe_failure(error, keeps_class=True)
            failures.append((row, int(code), message, details))
            if len(failures) > 1:
                details.pop("traceback", None)
            continue
        try:
            fold.reduce(*[registers[at] for at in lane.inputs])
        except (InvalidArgument, TypeError) as error:
            raise type(error)(f"client {client!r}: {error}") from None
    if fold.accumulator is None:
        return Ending(fold.state, failures, 0)
    return Ending(fold.accumulator.take_state(), failures, fold.accumulator.library)
