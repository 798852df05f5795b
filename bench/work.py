"""What is sent, what the server does with it, and what must come back."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Call = Callable[[Any], Any]
AsyncCall = Callable[[Any], Awaitable[Any]]


class WrongResult(Exception):
    pass


def same(left: Any, right: Any) -> bool:
    """Whether two nests of dicts and arrays agree in keys, dtypes, shapes and elements."""
    if isinstance(left, dict):
        return list(left) == list(right) and all(same(left[key], right[key]) for key in left)
    left, right = np.asarray(left), np.asarray(right)
    return bool(left.dtype == right.dtype and np.array_equal(left, right))


def echo(value: Any) -> Any:
    return value


class Work(ABC):
    """An echo, unless a subclass says otherwise."""

    # With a batch size, the handler takes up to that many requests on a new first axis.
    batch_size: ClassVar[int | None] = None

    @abstractmethod
    def request(self, random: np.random.Generator) -> Any: ...

    def requests(self, count: int, seed: int = 0) -> list[Any]:
        """Requests that all differ, so that a stale reply or another client's is caught."""
        random = np.random.default_rng(seed)
        return [self.request(random) for _ in range(count)]

    def handler(self) -> Call:
        return echo

    def is_right(self, request: Any, reply: Any) -> bool:
        return same(request, reply)

    def check(self, request: Any, reply: Any) -> None:
        if not self.is_right(request, reply):
            raise WrongResult(f"{self} got a wrong reply: {reply!r:.300}")


@dataclass(frozen=True)
class Vector(Work):
    """A float32 vector. Links without a codec need its size and its reply's in advance."""

    length: int

    @property
    def size_bytes(self) -> int:
        return 4 * self.length

    @property
    def reply_length(self) -> int:
        return self.length

    def request(self, random: np.random.Generator) -> Floats:
        return random.random(self.length, dtype=np.float32)


@dataclass(frozen=True)
class AddOne(Vector):
    """The reply is the request plus 1."""

    def is_right(self, request: Any, reply: Any) -> bool:
        return same(np.asarray(request) + np.float32(1), reply)


@dataclass(frozen=True)
class Nest(Work):
    """A dict of `groups` dicts, each of `leaves` float32[16] arrays."""

    groups: int
    leaves: int

    def request(self, random: np.random.Generator) -> dict[str, dict[str, Floats]]:
        leaf = Vector(16)
        return {
            f"group{group}": {f"leaf{index}": leaf.request(random) for index in range(self.leaves)}
            for group in range(self.groups)
        }


class BatchedVector(Vector):
    batch_size = 64


@dataclass(frozen=True)
class Leaves(Work):
    """A flat list or dict of `count` float32[16] arrays."""

    count: int
    kind: type

    def request(self, random: np.random.Generator) -> Any:
        rows = list(random.random((self.count, 16), dtype=np.float32))
        return rows if self.kind is list else {f"leaf{n}": row for n, row in enumerate(rows)}

    def is_right(self, request: Any, reply: Any) -> bool:
        if type(reply) is not self.kind:
            return False
        if self.kind is list:
            return same(request, reply)
        return list(request) == list(reply) and same([*request.values()], [*reply.values()])


class BatchedLeaves(Leaves):
    batch_size = 64


@dataclass(frozen=True)
class Mlp(Vector):
    """A 128-256-256-8 network with ReLUs, in NumPy."""

    length: int = 128
    batch_size = 64

    @property
    def reply_length(self) -> int:
        return 8

    def weights(self) -> list[Floats]:
        random = np.random.default_rng(0)
        return [
            random.standard_normal((rows, columns), dtype=np.float32) / rows**0.5
            for rows, columns in ((self.length, 256), (256, 256), (256, self.reply_length))
        ]

    def handler(self) -> Call:
        first, second, last = self.weights()

        def forward(inputs: Floats) -> Any:
            return np.maximum(np.maximum(inputs @ first, 0) @ second, 0) @ last

        return forward

    def is_right(self, request: Any, reply: Any) -> bool:
        # The order of BLAS's sums depends on the batch's size.
        expected = self.handler()(request)
        return reply.shape == expected.shape and np.allclose(reply, expected, atol=1e-4)
