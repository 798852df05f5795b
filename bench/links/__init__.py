"""Ways to call another process from Python: ours, and each peer at its best settings."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Generic, TypeVar

from bench.work import AsyncCall, Call, Work

W = TypeVar("W", bound=Work)

LOOPBACK = "127.0.0.1"


class Link(ABC, Generic[W]):
    """Is pickled to the processes that use it. They end by being killed, so nothing is closed."""

    @abstractmethod
    def serve(self, work: W, directory: Path) -> None:
        """Answers the parent with an address, and serves for ever. May put files in `directory`."""

    @abstractmethod
    def connect(self, work: W, address: str) -> Call:
        """Returns a function that makes one call. An echo may reuse its reply's memory."""

    def convert(self, request: Any) -> Any:
        """Turns NumPy arrays into what the link sends best, off the clock."""
        return request


class AsyncLink(ABC, Generic[W]):
    """A `Link` for asyncio clients."""

    @abstractmethod
    def serve(self, work: W, directory: Path) -> None:
        """As `Link.serve`."""

    @abstractmethod
    def callers(self, work: W, address: str, count: int) -> list[AsyncCall]:
        """Returns a function for each of `count` tasks. Runs in their event loop."""
