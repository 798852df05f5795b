"""What a client has to do for a reduction, and what comes back. ferry/federated.h has the steps."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from tensorferry._base.errors import Error, make_error
from tensorferry._value.nests import leaves, map_leaves
from tensorferry.federated._cohorts import ClientId, Cohort


@dataclasses.dataclass(eq=False)
class Source:
    """A value for all clients, or with a cohort a list that has one for each."""

    value: Any
    cohort: Cohort | None = None
    library: int | None = None  # Of its first tensor, where it has been turned into NumPy.
    # The Ref on each worker that has it. What was kept there has no `value` here.
    sent: dict[int, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False, frozen=True)
class Node:
    """A step whose inputs are a nest of nodes. The kind "ids" stands for an "each" of the ids."""

    kind: str
    operand: Any = None
    inputs: Any = None


class Step(NamedTuple):
    kind: str
    operand: Any
    inputs: Any  # A nest of registers.


@dataclasses.dataclass(frozen=True)
class Plan:
    steps: list[Step]
    reduction: str
    inputs: tuple[int, ...]
    tolerates: bool
    merge: Any = None  # What joins two states of a "last".
    keeps: bool = False  # Whether what is collected stays where it was made.


class Part(NamedTuple):
    """What some of the clients gave."""

    state: Any
    failures: dict[ClientId, Error]
    library: int = 0


class Task(Protocol):
    """Some clients' part of a reduction, while it runs."""

    clients: Sequence[ClientId]

    def wait(self, timeout: float) -> bool:
        """Whether it has ended within `timeout`, which may be infinite."""

    def take(self, timeout: float | None) -> Part:
        """Follows `wait`. Raises a failure that the plan does not tolerate, or `Lost`."""

    def give_up(self, is_late: bool) -> None:
        """Stops it, if that can be done."""


class Lost(Exception):
    """A whole task went with its process."""

    def __init__(self, cause: Error) -> None:
        self.cause = cause


def number_steps(outputs: Sequence[Node]) -> tuple[list[Step], tuple[int, ...]]:
    """The steps that `outputs` need, each once, and the outputs' registers."""
    registers: dict[Node, int] = {}
    steps: list[Step] = []
    stack = list(reversed(outputs))
    while stack:
        node = stack[-1]
        if waiting := [each for each in leaves(node.inputs) if each not in registers]:
            stack += reversed(waiting)
            continue
        if stack.pop() not in registers:
            registers[node] = len(steps)
            inputs = map_leaves(registers.__getitem__, node.inputs)
            steps.append(Step(node.kind, node.operand, inputs))
    return steps, tuple(registers[node] for node in outputs)


def cut(count: int, clients_per_thread: int, max_threads: int) -> list[tuple[int, int]]:
    """The first and the end of each thread's clients."""
    threads = min(-(-count // clients_per_thread), max_threads)
    return [(count * index // threads, count * (index + 1) // threads) for index in range(threads)]


def blame(client: ClientId, code: int, message: str, details: object) -> Error:
    """The error of a failure that a fold lists, with the client's name in it."""
    fields = dict(details) if isinstance(details, dict) else {}
    fields["message"] = f"client {client!r}: {fields.get('message', message)}"
    return make_error(code, message, True, fields)
