"""Replacing a runtime's operators."""

import difflib
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tensorferry._base.errors import InvalidArgument
from tensorferry.federated._placed import AtServer
from tensorferry.federated._rounds import Outcome

if TYPE_CHECKING:
    from tensorferry.federated._runtime import Runtime

_Method = TypeVar("_Method", bound=Callable[..., Any])

_OPERATORS: list[str] = []
_REDUCTIONS = ("aggregate", "collect", "mean", "sum")


def replaceable(method: _Method) -> _Method:
    """Lets `strategy` replace it. Inside the replacement it is itself again."""
    name = method.__name__
    _OPERATORS.append(name)

    @functools.wraps(method)
    def dispatch(self: "Runtime", /, *args: Any, **kwargs: Any) -> Any:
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
        # A plain value lacks whoever is missing from the reductions that it was made of.
        outcomes = [each._state for each in started if isinstance(each._state, Outcome)]
        errors = {client: error for each in outcomes for client, error in each.errors.items()}
        return self._ready(result, errors)

    return cast(_Method, dispatch)


def check_strategy(strategy: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    for name, replacement in strategy.items():
        if name not in _OPERATORS:
            near = difflib.get_close_matches(str(name).lower(), _OPERATORS) or sorted(_OPERATORS)
            raise InvalidArgument(
                f"strategy has {name!r}, which is no operator: {', '.join(near)}?"
            )
        if not callable(replacement):
            raise TypeError(f"strategy[{name!r}] is a {type(replacement).__name__}, not callable")
    return dict(strategy)
