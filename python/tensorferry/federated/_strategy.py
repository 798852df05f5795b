"""Replacing a runtime's operators."""

import difflib
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from tensorferry._base.errors import FailedPrecondition, InvalidArgument
from tensorferry.federated._placed import AtServer, make_ready
from tensorferry.federated._rounds import Outcome

_Method = TypeVar("_Method", bound=Callable[..., Any])

_OPERATORS: list[str] = []
_REDUCTIONS = ("aggregate", "collect", "mean", "sum")


class Operators:
    """The state that each operator of a `Runtime` looks at before it runs."""

    def __init__(self, strategy: Mapping[str, Any]) -> None:
        self._strategy = _check_strategy(strategy)
        # Which operators this thread is replacing, and the reductions that it "started" there.
        self._replacing = threading.local()
        self._is_closed = False

    def _check_open(self) -> None:
        if self._is_closed:
            raise FailedPrecondition("the runtime is closed")


def replaceable(method: _Method) -> _Method:
    """Lets `strategy` replace it. Inside the replacement, a call reaches the original."""
    name = method.__name__
    _OPERATORS.append(name)

    @functools.wraps(method)
    def dispatch(self: Operators, /, *args: Any, **kwargs: Any) -> Any:
        self._check_open()
        if name not in self._strategy or getattr(self._replacing, name, False):
            return method(self, *args, **kwargs)
        outer = getattr(self._replacing, "started", None)
        started: list[AtServer] = []
        self._replacing.started = started
        setattr(self._replacing, name, True)
        try:
            result = self._strategy[name](*args, **kwargs)
        finally:
            setattr(self._replacing, name, False)
            self._replacing.started = outer
            if outer is not None:
                outer += started
        if name not in _REDUCTIONS or isinstance(result, AtServer):
            return result
        # A plain value inherits the missing clients of the reductions that it was made of.
        outcomes = [each._state for each in started if isinstance(each._state, Outcome)]
        errors = {client: error for each in outcomes for client, error in each.errors.items()}
        return make_ready(result, errors)

    return cast(_Method, dispatch)


def _check_strategy(strategy: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    for name, replacement in strategy.items():
        if name not in _OPERATORS:
            near = difflib.get_close_matches(str(name).lower(), _OPERATORS) or sorted(_OPERATORS)
            raise InvalidArgument(
                f"strategy has {name!r}, which is no operator: {', '.join(near)}?"
            )
        if not callable(replacement):
            raise TypeError(f"strategy[{name!r}] is a {type(replacement).__name__}, not callable")
    return dict(strategy)
