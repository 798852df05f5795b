"""The calling half of `postman`, which also gives values and errors postman's form."""

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorferry as ferry
from tensorferry._base.deadline import Deadline
from tensorferry._base.errors import printable
from tensorferry.compat import nest

# The builtin exceptions that cannot be made from a message alone, and what goes before it.
_LEADING_ARGUMENTS: dict[type, tuple[object, ...]] = {
    UnicodeDecodeError: ("remote", b"", 0, 0),
    UnicodeEncodeError: ("remote", "", 0, 0),
    UnicodeTranslateError: ("", 0, 0),
}


class Client:
    """Makes blocking calls: `client.name(*args)`.

    `options` are those of `tensorferry.Client`, such as `tensors="torch"` and `token`.
    """

    def __init__(self, address: str, **options: Any) -> None:
        self._make = functools.partial(ferry.Client, address, **options)
        self._client = self._make()

    def connect(self, deadline_sec: float = 60) -> None:
        """Waits for the server. Raises `ConnectionError` after `deadline_sec` seconds.

        A later call that finds the server gone waits as long for it to come back.
        """
        self._client = self._make(connect_timeout=deadline_sec)
        self._client.connect()

    def call(self, name: str, args: Sequence[object] = (), *, timeout: float | None = None) -> Any:
        """Calls any name, even one that is an attribute of the client."""
        return _result_of(self._client.call, name, _arguments(args), timeout=timeout)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _method(self.call, name)


class Future:
    """A call in flight. Dropping it does not cancel the call."""

    def __init__(self, future: ferry.Future) -> None:
        self._future = future

    def get(self, timeout: float | None = None) -> Any:
        """Waits for the call, and returns its result or raises its exception."""
        return _result_of(self._future.result, timeout)

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the call has ended, whether or not it failed."""
        self._future.exception(timeout)


class Streams:
    """A connection from `AsyncClient.connect`. `streams.name(*args)` returns a `Future`."""

    def __init__(self, client: ferry.Client) -> None:
        self._client = client
        self._unfinished: set[ferry.Future] = set()
        self._is_closed = False

    def call(
        self, name: str, args: Sequence[object] = (), *, timeout: float | None = None
    ) -> Future:
        """Starts a call of any name, even one that is an attribute of the streams."""
        if self._is_closed:
            raise ferry.Unavailable(f"cannot call {name!r}: the streams are closed")
        future = self._client[name].submit(*_arguments(args), timeout=timeout)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return Future(future)

    def close(self, timeout: float | None = None) -> None:
        """Waits for the calls in flight, and disconnects. After `timeout` it cancels them."""
        self._is_closed = True
        try:
            deadline = Deadline(timeout)
            for future in self._unfinished.copy():
                future.exception(deadline.left())
        finally:
            self._client.close(grace=0)

    def __getattr__(self, name: str) -> Callable[..., Future]:
        return _method(self.call, name)


class AsyncClient:
    """Opens connections whose calls do not wait. `options` are those of `Client`."""

    def __init__(self, address: str, **options: Any) -> None:
        self._make = functools.partial(ferry.Client, address, **options)
        self._make().close()  # A mistake shows here, not in `connect`.

    def connect(self, deadline_sec: float = 60) -> Streams:
        """Waits for the server. Raises `ConnectionError` after `deadline_sec` seconds."""
        client = self._make(connect_timeout=deadline_sec)
        client.connect()
        return Streams(client)


def _method(call: Callable[..., Any], name: str) -> Callable[..., Any]:
    # Pickle, copy and notebooks probe for such names, and must not reach the server.
    if name.startswith("_"):
        raise AttributeError(f"no attribute {name!r}; a function of that name needs call({name!r})")

    def method(*args: object, timeout: float | None = None) -> Any:
        return call(name, args, timeout=timeout)

    method.__name__ = method.__qualname__ = name
    return method


def _plain(value: object) -> Any:
    """Has tuples for lists, () for None, and sorted keys."""
    return nest.map(lambda leaf: () if leaf is None else leaf, value)


def _arguments(args: Sequence[object]) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}")
    return tuple(_plain(argument) for argument in args)


def _result_of(wait: Callable[..., object], *args: object, **kwargs: object) -> Any:
    try:
        return _plain(wait(*args, **kwargs))
    except ferry.RemoteError as error:
        kind = getattr(builtins, error.type_name, None)
        # Not SystemExit or KeyboardInterrupt, with which a server could end its callers.
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise
        message = printable(error.message)
        if kind is ExceptionGroup:
            raise ExceptionGroup(message, [error]) from None
        raise kind(*_LEADING_ARGUMENTS.get(kind, ()), message) from error
    except ferry.NotFound as error:
        raise AttributeError(str(error)) from None
    except ferry.QueueClosed as error:
        closed = ferry.Unavailable(str(error))
        closed.may_have_run = error.may_have_run
        raise closed from None
