"""What `Server.bind` has to know about a function, and the threads that run it."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

from tensorferry import _native
from tensorferry._base.errors import InvalidArgument, printable

_this_thread = threading.local()


class Parameters(NamedTuple):
    names: tuple[str, ...]  # Of the positional ones. "" for one that no keyword reaches.
    needs_keywords: bool  # Whether a valid call may have a keyword that has no position.


@dataclasses.dataclass(frozen=True)
class Handler:
    name: str
    function: Callable[..., object]
    is_torch: bool  # Whether it runs without autograd.
    queue: _native.Queue
    max_wait: float
    num_threads: int

    def make_threads(self) -> list[threading.Thread]:
        return [
            threading.Thread(target=self._serve, name=f"tensorferry-{self.name}", daemon=True)
            for _ in range(self.num_threads)
        ]

    def is_caller(self) -> bool:
        """Whether the calling thread is one of this handler's."""
        return getattr(_this_thread, "handler", None) is self

    def _serve(self) -> None:
        _this_thread.handler = self
        with sys.modules["torch"].no_grad() if self.is_torch else contextlib.nullcontext():
            _native.serve(self.queue, self.function, self.max_wait)


def is_torch_callable(function: object) -> bool:
    """Whether it is a Module, or TorchScript, which takes nothing but torch's tensors either."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(
        function, (torch.nn.Module, torch.ScriptFunction, torch.ScriptMethod)
    )


def check_function(function: object) -> None:
    if not callable(function):
        raise TypeError(f"a handler must be callable, not {type(function).__name__}")
    for candidate in (function, type(function).__call__, _body_of(function)):
        if inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate):
            raise TypeError(
                "a handler cannot be an async def, because it runs on a thread of its own; "
                "use a plain function, with num_threads= if it waits"
            )


def declared_signature(function: Callable[..., object]) -> inspect.Signature | None:
    try:
        return inspect.signature(_body_of(function))
    except (TypeError, ValueError):
        return None


def parameters_of(function: Callable[..., object]) -> Parameters:
    body = _body_of(function)
    if is_torch_callable(body) and hasattr(body, "schema"):
        arguments = body.schema.arguments[isinstance(body, sys.modules["torch"].ScriptMethod) :]
        return Parameters(
            tuple(argument.name for argument in arguments if not argument.kwarg_only),
            any(argument.kwarg_only or argument.has_default_value() for argument in arguments),
        )
    declared = declared_signature(function)
    if declared is None:
        return Parameters((), True)
    parameters = declared.parameters.values()
    return Parameters(
        tuple(
            "" if parameter.kind is Parameter.POSITIONAL_ONLY else parameter.name
            for parameter in parameters
            if parameter.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        ),
        any(
            parameter.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD)
            or parameter.default is not Parameter.empty
            for parameter in parameters
        ),
    )


def check_argument_count(function: Callable[..., object], count: int) -> None:
    try:
        # A wrapper may take other arguments than what it wraps.
        declared = inspect.signature(_body_of(function), follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        declared.bind(*range(count))
    except TypeError as error:
        raise InvalidArgument(
            f"the handler cannot take the signature's {count} arguments: {error}"
        ) from None


def doc_of(function: object) -> str:
    if isinstance(function, _native.Method):
        return ""  # Its docstring is a call to a server that may not be there yet.
    if isinstance(function, functools.partial):
        return doc_of(function.func)
    # Not `inspect.getdoc`, which would give a Module the text of torch's base class.
    doc = _body_of(function).__doc__ or function.__doc__
    return printable(inspect.cleandoc(doc)) if isinstance(doc, str) else ""


def _body_of(function: Any) -> Any:
    return getattr(function, "forward", function) if is_torch_callable(function) else function
