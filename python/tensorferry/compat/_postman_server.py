"""The serving half of `postman`."""

import contextlib
import functools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Self

import tensorferry as ferry
from tensorferry._base.log import log_failure
from tensorferry._server.handlers import is_torch_callable

# What gRPC gives as the port of a Unix socket. Programs take 0 for a failure.
_UNIX_PORT = 1


class Computation:
    """A batch from a `ComputationQueue`.

    An `Exception` in `with batch:` goes to the callers and to the log, and no further.
    """

    def __init__(self, batch: ferry.Batch) -> None:
        self._batch = batch

    def get_inputs(self) -> tuple[Any, ...]:
        """The calls' arguments, with a row for each call, or with all their rows."""
        return self._batch.inputs

    def set_outputs(self, outputs: object) -> None:
        """Gives each caller its rows of `outputs`."""
        self._batch.reply(_as_structure(outputs))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        self._batch.__exit__(kind, error, trace)
        if not isinstance(error, Exception):
            return False
        log_failure(f"a batch of {self._batch.size}", error)
        return True


class ComputationQueue:
    """Gathers calls into batches of torch tensors. Iterating over it ends when it is closed."""

    def __init__(self, batch_size: int) -> None:
        self._queue = ferry.BatchQueue(batch_size, tensors="torch")

    def get(self, wait_till_full: bool = False, *, timeout: float | None = None) -> Computation:
        """Waits for a batch. Raises `StopIteration` once the queue is closed."""
        try:
            batch = self._queue.get(max_wait=math.inf if wait_till_full else 0.0, timeout=timeout)
        except ferry.QueueClosed as error:
            raise StopIteration(str(error)) from None
        return Computation(batch)

    def set_batch_size(self, batch_size: int) -> None:
        """Changes the batch size at once, for all rows that were not handed out yet."""
        self._queue.set_batch_size(batch_size)

    def close(self) -> None:
        """Ends every `get`. Waiting and later calls fail with `ConnectionError`."""
        self._queue.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Computation:
        return self.get()


class Server:
    """Serves functions and queues. `options` are those of `tensorferry.Server`, such as `token`."""

    def __init__(self, address: str, **options: Any) -> None:
        self._should_warn = "insecure" not in options
        self._server = ferry.Server(address, **{"tensors": "torch", "insecure": True, **options})
        self._port = 0
        self._is_running = False

    def bind(
        self,
        name: str,
        function: Callable[..., object],
        batch_size: int | None = None,
        num_threads: int = 1,
        wait_till_full: bool = False,
    ) -> None:
        """Serves `function`, with up to `batch_size` calls on a new first axis, even for 1.

        With no `batch_size` it sees each call as it was sent. Must come before `run`.
        """
        max_wait = math.inf if wait_till_full else 0.0
        with _ignoring_name_warnings():
            self._server.bind(
                name,
                function if batch_size is None else _returning_structure(function),
                batch_size,
                max_wait=max_wait,
                num_threads=num_threads,
                training=True,
            )

    def bind_queue(self, name: str, queue: ComputationQueue) -> None:
        """Sends the calls of `name` to `queue`, which stacks them on a new first axis."""
        self._add_queue(name, queue, "stack")

    def bind_queue_batched(self, name: str, queue: ComputationQueue) -> None:
        """Sends the calls of `name` to `queue`, which joins the rows on their first axes."""
        self._add_queue(name, queue, "concat")

    def run(self) -> None:
        """Starts to listen, and returns at once. A port in use is a `RuntimeError`.

        Warns if other machines can call it without a token.
        """
        self._server.start()
        self._port = self._server.port or _UNIX_PORT
        self._is_running = True
        if self._should_warn and self._server._listener.is_exposed():
            warnings.warn(
                f"anyone who can reach {self._server.address} may call this server; "
                "set FERRY_TOKEN here and in the clients",
                stacklevel=2,
            )

    def port(self) -> int:
        """The port in use: 0 before `run`, and 1 for a Unix socket."""
        return self._port

    def running(self) -> bool:
        """True from `run` until `stop`."""
        return self._is_running

    def stop(self) -> None:
        """Frees the address, and gives accepted calls 5 seconds. Closes no `ComputationQueue`."""
        self._is_running = False
        self._server.stop()

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the server has stopped."""
        self._server.wait(timeout)

    def _add_queue(self, name: str, queue: ComputationQueue, collate: str) -> None:
        if not isinstance(queue, ComputationQueue):
            raise TypeError(f"queue must be a ComputationQueue, not {type(queue).__name__}")
        with _ignoring_name_warnings():
            self._server.bind_queue(name, queue._queue, collate=collate)


def _as_structure(result: object) -> object:
    """Makes tuples of the lists that postman has: empty ones, and those with a batch's tensors.

    A server could take them for rows. Other lists, such as one of labels, stay rows.
    """
    if isinstance(result, dict):
        return {key: _as_structure(item) for key, item in result.items()}
    if isinstance(result, tuple) or (
        isinstance(result, list) and (not result or _has_rows(result))
    ):
        return tuple(map(_as_structure, result))
    return result


def _has_rows(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_rows, value.values() if isinstance(value, dict) else value))
    return getattr(value, "ndim", 0) > 0


def _returning_structure(function: Callable[..., object]) -> Callable[..., object]:
    if not callable(function) or isinstance(function, ferry.Computation):
        return function

    @functools.wraps(function, updated=())
    def handler(*args: object, **kwargs: object) -> object:
        return _as_structure(function(*args, **kwargs))

    return sys.modules["torch"].no_grad()(handler) if is_torch_callable(function) else handler


@contextlib.contextmanager
def _ignoring_name_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        # These concern `tensorferry.Client`'s own attributes and keywords.
        warnings.filterwarnings("ignore", "Client shadows|timeout= sets")
        yield
