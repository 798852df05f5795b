"""The `with` blocks that a thread or an asyncio task is in."""

import contextvars
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Blocks(Generic[_Item]):
    """What each open block has entered. Each thread and each asyncio task sees its own."""

    def __init__(self, name: str) -> None:
        self._items = contextvars.ContextVar[tuple[_Item, ...]](name, default=())
        self.get = self._items.get  # The innermost comes last.

    def enter(self, item: _Item) -> None:
        self._items.set((*self.get(), item))

    def leave(self, item: _Item) -> None:
        """Not by `reset`, since generators end their blocks out of order and in other tasks."""
        items = self.get()
        if item in items:
            index = len(items) - 1 - items[::-1].index(item)
            self._items.set(items[:index] + items[index + 1 :])
