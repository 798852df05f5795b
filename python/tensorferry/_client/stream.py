"""Reading a call's items as they come."""

from typing import Any, Self

from tensorferry import _native

# `async for` lets other tasks run at least this often, even if it never has to wait.
_ITEMS_IN_A_TURN = 64

_NOTHING_YET = object()


class Stream(_native.Stream):
    """The items of `client.name.stream(...)`, for `for` or `async for`.

    The loop ends only after the last item. A stream that fails or is cut gives the items that had
    come, and then raises. Closing it, leaving its `with`, dropping it, or cancelling a task that
    awaits it has the server stop.
    """

    __slots__ = ("__weakref__", "_turn")
    _turn: int

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        self._turn = getattr(self, "_turn", 0) + 1
        if self._turn < _ITEMS_IN_A_TURN and (item := self._poll(_NOTHING_YET)) is not _NOTHING_YET:
            return item
        # Not at the top, because loading asyncio would slow every program's start.
        from tensorferry._client import aio

        self._turn = 0
        while True:
            await aio.wait(self, self.close)
            if (item := self._poll(_NOTHING_YET)) is not _NOTHING_YET:
                return item

    async def aclose(self) -> None:
        """`close`, for `contextlib.aclosing`."""
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "<tensorferry.Stream>"
