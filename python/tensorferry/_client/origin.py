"""What a traced function keeps of a client that it calls."""

import weakref
from typing import Any, NamedTuple, Protocol


class _Caller(Protocol):
    def _hang_up(self, address: str, /) -> None:
        """Ends its connection to `address` once that is idle."""


class Origin(NamedTuple):
    """How a client dials, and the executors of this process that dial likewise in its place."""

    address: str
    options: dict[str, Any]
    executors: weakref.WeakSet[_Caller]

    def hang_up(self) -> None:
        """For the client's close. A computation that is called later dials again."""
        for executor in self.executors.copy():
            executor._hang_up(self.address)
