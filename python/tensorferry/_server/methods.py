"""Giving a server its methods."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, cast

from tensorferry import _native
from tensorferry._base.errors import FailedPrecondition, InvalidArgument, NotFound
from tensorferry._base.options import (
    MAX_PENDING,
    Count,
    check_choice,
)
from tensorferry._client.client import Client
from tensorferry._server.collating import Buckets, check_parameters, pack_collating
from tensorferry._server.handlers import (
    Handler,
    Parameters,
    check_argument_count,
    check_concurrency,
    check_function,
    check_late_answers,
    doc_of,
    is_async,
    is_torch_callable,
    parameters_of,
    yields,
)
from tensorferry._server.lifecycle import Lifecycle
from tensorferry._server.queue import BatchQueue
from tensorferry._server.state import (
    MAX_SEQUENCES,
    make_stateful,
    state_of_values,
    state_parameter,
    without_state,
)
from tensorferry._server.tf_functions import TfFunction, is_tf_function
from tensorferry._server.training import refusing_training
from tensorferry._value.converters import choose_converter
from tensorferry._value.spec import check_signature, check_specs

_COLLATES = {
    "stack": _native.COLLATE_STACK,
    "concat": _native.COLLATE_CONCAT,
    "list": _native.COLLATE_LIST,
}


class _Service(Protocol):
    def _mount(self, listener: _native.Listener, name: str, /) -> None: ...


class _Compiled(Protocol):
    """A function that runs in C, as a `Computation` does."""

    parameters: tuple[str, ...]

    def _bind_to(
        self, listener: _native.Listener, name: str, session: object, /, **options: Any
    ) -> object:
        """Returns what runs it, which the server keeps alive."""


class Methods:
    """The part of a `Server` that binds."""

    def __init__(self, listener: _native.Listener, tensors: str | None, device: object) -> None:
        self._listener = listener
        self._lifecycle = Lifecycle(listener)
        self._tensors = tensors
        self._device = device
        self._options: dict[str, dict[str, Any]] = {}  # For `rebind`, by name.

    def bind(
        self,
        name: str,
        fn: Callable[..., object],
        batch_size: Count | None = None,
        *,
        collate: str = "stack",
        max_wait: float = 0.0,
        num_threads: Count = 1,
        max_concurrency: Count | None = None,
        max_pending: Count = MAX_PENDING,
        handler_timeout: float | None = None,
        signature: Sequence[object] | None = None,
        returns: object = None,
        pad: object = None,
        buckets: Buckets | None = None,
        max_batch_elements: Count | None = None,
        in_axes: object = None,
        out_axes: object = None,
        allowed_batch_sizes: Iterable[int] | None = None,
        state: object = None,
        max_sequences: Count = MAX_SEQUENCES,
        tensors: str | None = None,
        device: object = None,
        session: object = None,
        retry_alone: bool | None = None,
        check_rows: bool = True,
        idempotent: bool = False,
        warm_up: bool = True,
        training: bool = False,
        replace: bool = False,
    ) -> None:
        """Serves `fn` as `name`, on threads of its own. Must come before `start`.

        Args:
            name: What clients call.
            fn: The handler. What it raises reaches its callers as a `RemoteError`, and an
                `Error` keeps its class too. `context()` gives it the calls that it runs for. A
                `Computation` runs in C and describes a batch. By default it gives the `signature`
                and `returns`, and it ignores `tensors` and `device`. A `tf.function` with an
                `input_signature` gives them too. A generator answers with a stream of its items.
                An `async def` runs on the server's event loop.
            batch_size: The most calls in a batch, or the most rows under "concat". With None, `fn`
                sees each call as it was sent, and `collate` and `max_wait` have no effect.
            collate: "stack" puts the calls on a new first axis, "concat" joins their first axes,
                and "list" gives a list for each argument. `fn` returns its results the same way.
            max_wait: How long a batch may fill after its first call. math.inf waits until full.
            num_threads: How many batches may run at once.
            max_concurrency: How many calls or batches of an `async def` may run at once, by default
                1,024. An async generator counts while it makes an item.
            max_pending: How many calls may wait, or streams be open, before more are
                `ResourceExhausted`.
            handler_timeout: The seconds that one run of `fn` may take. After them its callers get
                `DeadlineExceeded`, and the server is not ready until it returns.
            signature: A nest of `Spec` for each argument of one call. `str`, `bytes` and None may
                be leaves too. Any other call is `InvalidArgument`, and does not reach `fn`.
            returns: Such a nest for the result of one call, which is checked likewise.
            pad: A fill value, or a mapping from parameters to them, nested as the arguments are.
                Those tensors may differ in length on their named axes, or else on a row's first.
                It needs `returns`, whose axes of those names are cut back for each caller.
            buckets: Lengths that padded axes are rounded up to, or a mapping from axis names to
                such lengths. A longer call keeps its own.
            max_batch_elements: A budget for the largest padded tensor of a batch. A call above it
                runs alone.
            in_axes: The batch axis of each parameter, nested likewise. An entry covers all below
                it. One that is None is not batched: calls agree in it, and `fn` gets it once. A 0
                makes a list of a `str`, and under "concat" repeats a number for each row.
            out_axes: The same for the result. An entry that is None goes to every caller.
            allowed_batch_sizes: The last row is repeated up to the next of these sizes, for a
                compiled handler that has no effects. The extra results are dropped.
            state: One row's state at the start of a sequence, which `client.name.open()` makes.
                `fn` gets it batched, in its parameter "state" or else its last, and returns
                (result, new_state). Under "list" or with no `batch_size` it may be a function that
                makes any object. For a model it maps inputs to the outputs that are fed back.
            max_sequences: How many sequences may be open before more are `ResourceExhausted`.
            tensors: "numpy", "torch" or "jax", for the arguments. By default a torch Module gets
                torch's tensors and anything else NumPy's. A Module runs without autograd.
            device: Where the arguments go, such as "cuda". It implies torch in place of NumPy.
            session: The `Session` whose executor and engine run a `Computation`. By default that
                of what it captured, or else the default session.
            retry_alone: Whether the calls of a batch that fails run again in smaller batches, so
                that only the bad ones fail. By default only those of a pure `Computation` do, since
                other handlers may have effects.
            check_rows: Whether a pure `Computation` whose rows are not independent runs one call at
                a time. Other handlers are not checked.
            idempotent: Whether a call may run twice. A client of several replicas then sends it
                once more if it loses the first. Sequences and streams are never sent again.
            warm_up: Whether a model that was loaded from a file runs once on zeros before it gets
                calls, so that no caller waits for the engine's first run.
            training: Accepts a torch Module whose dropout or batch normalization is in training
                mode, although a caller's result then depends on chance or on its batch.
            replace: Does what `rebind` does, but takes over none of the old method's options.
        """
        options = _options_among(locals())
        self._check_replacing(name, replace)
        check_function(fn)
        check_late_answers(fn, is_batched=batch_size is not None, has_state=state is not None)
        concurrency = check_concurrency(max_concurrency, num_threads)
        collation = _check_collate(collate)
        if batch_size is None and (collation != _native.COLLATE_STACK or max_wait):
            warnings.warn("collate and max_wait do nothing without batch_size", stacklevel=2)
        collating = pack_collating(
            pad=pad,
            buckets=buckets,
            max_batch_elements=max_batch_elements,
            in_axes=in_axes,
            out_axes=out_axes,
            allowed_batch_sizes=allowed_batch_sizes,
        )
        if hasattr(type(fn), "_bind_to"):
            compiled = cast(_Compiled, fn)
            runner = compiled._bind_to(
                self._listener,
                name,
                session,
                batch_size=batch_size,
                collate=collation,
                max_wait=max_wait,
                num_threads=min(num_threads, concurrency),
                max_pending=max_pending,
                handler_timeout=handler_timeout,
                doc=doc_of(fn),
                signature=check_signature(signature),
                returns=check_specs(returns, "returns"),
                retry_alone=None if retry_alone is None else bool(retry_alone),
                check_rows=check_rows,
                idempotent=idempotent,
                warm_up=bool(warm_up),
                replaces=replace,
                state=state_of_values(state, max_sequences, state_parameter(compiled.parameters)),
                **collating,
            )
            self._lifecycle.keep(name, (fn, runner))
            self._options[name] = options | collating
            _warn_if_timeout_is_taken(name, compiled.parameters)
            _warn_if_shadowed(name)
            return
        if session is not None:
            raise InvalidArgument("session is only for a Computation; a function runs in Python")
        converter = self._choose_converter(tensors, device, is_torch_callable(fn))
        function = fn if training else refusing_training(fn, is_batched=batch_size is not None)
        if is_tf_function(fn) and (batch_size is None or collation != _native.COLLATE_LIST):
            is_stacked = batch_size is not None and collation == _native.COLLATE_STACK
            function = adapted = TfFunction(fn, is_stacked=is_stacked)
            # Its specs are one call's only if they lose their first axes.
            if signature is None and not (is_stacked and in_axes is not None):
                signature = adapted.signature
            if returns is None and not (is_stacked and out_axes is not None):
                returns = adapted.returns if state is None else without_state(adapted.returns)
        parameters = parameters_of(fn)
        if batch_size is None:
            collation = _native.COLLATE_NONE
        state_options = None
        if state is None:
            check_parameters(fn, collating)
            if isinstance(signature, tuple | list):
                check_argument_count(fn, len(signature))
        else:
            function, parameters, state_options = make_stateful(
                fn, function, parameters, state, max_sequences, collation, collating
            )
        handler = Handler(
            name,
            function,
            is_torch_callable(fn),
            _native.Queue(1 if batch_size is None else batch_size, converter),
            _native.check_seconds(max_wait, "max_wait"),
            _native.check_count(num_threads, "num_threads"),
            concurrency,
        )
        _warn_if_timeout_is_taken(name, parameters.names)
        if batch_size is None and signature is None and state is None:
            parameters = Parameters((), needs_keywords=True)
        with self._lifecycle.adding(handler):
            self._listener.bind_queue(
                name,
                handler.queue,
                replaces=replace,
                collate=collation,
                max_pending=max_pending,
                handler_timeout=handler_timeout,
                parameters=parameters.names,
                keeps_keywords=parameters.needs_keywords,
                doc=doc_of(fn),
                signature=check_signature(signature),
                returns=check_specs(returns, "returns"),
                retry_alone=bool(retry_alone),
                idempotent=idempotent,
                state=state_options,
                streams=yields(fn),
                **collating,
            )
        self._options[name] = options | collating
        _warn_if_shadowed(name)

    def bind_stream(
        self,
        name: str,
        start: Callable[..., object],
        step: Callable[[list[Any]], Sequence[object]],
        batch_size: Count = 16,
        *,
        max_pending: Count = MAX_PENDING,
        handler_timeout: float | None = None,
        signature: Sequence[object] | None = None,
        returns: object = None,
        tensors: str | None = None,
        device: object = None,
        training: bool = False,
        replace: bool = False,
    ) -> None:
        """Serves `name` with streams whose items are made in batches. Must come before `start`.

        Callers join and leave between steps. Both functions run on one thread of their own.

        Args:
            name: What clients call.
            start: Gets a call's arguments, and returns any object. That is dropped when its stream
                ends, or within one step after its caller has gone.
            step: Gets a list of those objects, and returns a list with an entry for each: an item,
                `END`, or an exception, which fails that stream alone. If it raises, all fail.
            batch_size: The most objects in a step. More open streams take turns.
            max_pending: How many streams may be open before more are `ResourceExhausted`.
            handler_timeout: As for `bind`, for each run of `start` and of `step`.
            signature: As for `bind`.
            returns: A nest of `Spec` that each item is checked against.
            tensors: As for `bind`. If either function is a torch Module, the arguments are torch's
                by default and both run without autograd.
            device: As for `bind`.
            training: As for `bind`.
            replace: As for `bind`.
        """
        options = _options_among(locals())
        self._check_replacing(name, replace)
        for role, function in (("start", start), ("step", step)):
            check_function(function)
            if is_async(function):
                raise InvalidArgument(f"bind_stream's {role} cannot be an async def")
        is_torch = is_torch_callable(start) or is_torch_callable(step)
        converter = self._choose_converter(tensors, device, is_torch)
        handler = Handler(
            name,
            start if training else refusing_training(start, is_batched=False),
            is_torch,
            _native.Queue(batch_size, converter),
            max_wait=0.0,
            num_threads=1,
            max_concurrency=1,
            step=step if training else refusing_training(step, is_batched=True),
        )
        parameters = parameters_of(start)
        _warn_if_timeout_is_taken(name, parameters.names)
        if isinstance(signature, tuple | list):
            check_argument_count(start, len(signature))
        with self._lifecycle.adding(handler):
            self._listener.bind_queue(
                name,
                handler.queue,
                replaces=replace,
                collate=_native.COLLATE_NONE,
                max_pending=max_pending,
                handler_timeout=handler_timeout,
                parameters=() if signature is None else parameters.names,
                keeps_keywords=True,
                doc=doc_of(start),
                signature=check_signature(signature),
                returns=check_specs(returns, "returns"),
                streams=True,
            )
        self._options[name] = options
        _warn_if_shadowed(name)

    def rebind(self, name: str, fn: Callable[..., object], **changes: Any) -> None:
        """Replaces the handler of `name` between two batches, so that no call fails.

        It returns at once. The old handler answers the calls that have arrived, and then `fn` gets
        all others. Open streams go on with the old one, and the method's sequences end: their next
        steps are `FailedPrecondition`. If this raises, the old handler stays.

        Args:
            name: A method of `bind` or `bind_stream`.
            fn: The new handler. For `bind_stream` it is the new `start`, and comes with `step=`.
            changes: Options of `bind` or `bind_stream`. All others stay as they were given.
        """
        self._check_replacing(name, True)
        options = dict(self._options[name])
        if not hasattr(type(fn), "_bind_to"):
            options.pop("session", None)
        if "step" in options and "step" not in changes:
            raise InvalidArgument(f"{name!r} is served by bind_stream, so rebind needs step= too")
        bind: Callable[..., None] = self.bind_stream if "step" in options else self.bind
        bind(name, fn, **options | changes | {"replace": True})

    def _check_replacing(self, name: str, replace: bool) -> None:
        if replace and name not in self._options:
            raise NotFound(
                f"cannot replace {name!r}: bind and bind_stream have bound "
                f"{', '.join(map(repr, self._options)) or 'nothing'}"
            )

    def _choose_converter(self, tensors: str | None, device: object, is_torch: bool) -> Any:
        return choose_converter(
            self._tensors if tensors is None else tensors,
            self._device if device is None else device,
            "torch" if is_torch else "numpy",
        )

    def bind_queue(
        self,
        name: str,
        queue: BatchQueue,
        *,
        collate: str = "stack",
        max_pending: Count = MAX_PENDING,
        handler_timeout: float | None = None,
        signature: Sequence[object] | None = None,
        returns: object = None,
        pad: object = None,
        buckets: Buckets | None = None,
        max_batch_elements: Count | None = None,
        in_axes: object = None,
        out_axes: object = None,
        allowed_batch_sizes: Iterable[int] | None = None,
        state: object = None,
        max_sequences: Count = MAX_SEQUENCES,
        retry_alone: bool = False,
        idempotent: bool = False,
    ) -> None:
        """Sends the calls of `name` to `queue`, which the server never closes.

        The calls take no keywords, so `pad` and `in_axes` go by position, in a tuple or with int
        keys. A `state` is the last of a batch's inputs, and "state" in `in_axes`. The other
        arguments are those of `bind`.
        """
        if not isinstance(queue, BatchQueue):
            raise TypeError(f"queue must be a BatchQueue, not {type(queue).__name__}")
        collating = pack_collating(
            pad=pad,
            buckets=buckets,
            max_batch_elements=max_batch_elements,
            in_axes=in_axes,
            out_axes=out_axes,
            allowed_batch_sizes=allowed_batch_sizes,
        )
        self._listener.bind_queue(
            name,
            queue,
            collate=_check_collate(collate),
            max_pending=max_pending,
            handler_timeout=handler_timeout,
            signature=check_signature(signature),
            returns=check_specs(returns, "returns"),
            retry_alone=retry_alone,
            idempotent=idempotent,
            state=state_of_values(state, max_sequences),
            **collating,
        )
        _warn_if_shadowed(name)

    def mount(self, name: str, service: _Service) -> None:
        """Serves a service's methods as "name.method", in C. Must come before `start`."""
        if not hasattr(type(service), "_mount"):
            raise TypeError(f"cannot mount a {type(service).__name__}; `bind` serves functions")
        service._mount(self._listener, name)
        self._lifecycle.services.append(service)

    @contextlib.contextmanager
    def paused(self, name: str, timeout: float | None = None) -> Iterator[None]:
        """Waits for the running batches of `name` and holds new ones, so weights can be swapped.

            with server.paused("act"):
                model.load_state_dict(weights)

        Streams stop between two items. The rest of a split call that has begun runs first. Other
        calls wait, until their deadlines. A `BatchQueue` pauses for all its names. Raises
        `DeadlineExceeded` if batches still run after `timeout`.
        """
        if any(
            handler.name == name and handler.is_caller() for handler in self._lifecycle.handlers
        ):
            raise FailedPrecondition(f"the handler of {name!r} cannot wait for itself to end")
        has_paused = [False]
        try:
            self._listener.pause(name, timeout, has_paused)
            yield
        finally:
            if has_paused[0]:
                self._listener.resume(name)


def _options_among(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: arguments[key] for key in arguments.keys() - {"self", "name", "fn", "start"}}


def _check_collate(collate: object) -> int:
    return _COLLATES[check_choice(collate, "collate", _COLLATES)]


def _warn_if_timeout_is_taken(name: str, parameters: Sequence[str]) -> None:
    if "timeout" in parameters:
        warnings.warn(
            f"timeout= sets a call's deadline, so pass the 'timeout' of {name!r} by position "
            "or through client.call()",
            stacklevel=3,
        )


def _warn_if_shadowed(name: str) -> None:
    if name.startswith("_") or name in vars(Client):
        warnings.warn(
            f"Client shadows the name {name!r}, so call this method as client[{name!r}](...)",
            stacklevel=3,
        )
