"""What `state=` means for a Python handler: where it gets its state, and who keeps that."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

from tensorferry import _native
from tensorferry._base import callbacks
from tensorferry._base.errors import InvalidArgument
from tensorferry._base.options import Count
from tensorferry._server.collating import check_parameters
from tensorferry._server.handlers import Parameters, declared_signature

MAX_SEQUENCES = _native.DEFAULT_MAX_SEQUENCES

_NAME = "state"


class State(NamedTuple):
    """The binding's form of `ferry_state_options`."""

    max_sequences: Count
    parameter: str = _NAME
    initial: object = None
    feedback: object = None  # With neither, the handler keeps its states and gets their keys.


def state_of_values(state: object, max_sequences: Count, parameter: str = _NAME) -> State | None:
    """For a queue or a computation, which get their states from the library."""
    if state is None:
        return None
    _check_is_value(state)
    if _is_feedback(state):
        return State(max_sequences, feedback=state)
    return State(max_sequences, parameter, initial=state)


def _check_is_value(state: object) -> None:
    if callable(state):
        raise InvalidArgument(
            'state= takes a function only in bind() with collate="list" or no batch_size; '
            "here it is one row's state, such as an array of zeros"
        )


def _is_feedback(state: object) -> bool:
    return (
        isinstance(state, Mapping)
        and len(state) > 0
        and all(isinstance(name, str) for name in (*state, *state.values()))
    )


def state_parameter(names: tuple[str, ...]) -> str:
    """The one that is called "state", or else the last."""
    return names[-1] if names and _NAME not in names else _NAME


def without_state(returns: object) -> object:
    """The specs of the result, from those of (result, new_state)."""
    return returns[0] if isinstance(returns, tuple | list) and len(returns) == 2 else None


class Stateful(NamedTuple):
    """A handler as the server has to bind it."""

    function: Callable[..., object]
    parameters: Parameters
    state: State


def make_stateful(
    fn: Callable[..., object],
    function: Callable[..., object],
    parameters: Parameters,
    state: object,
    max_sequences: Count,
    collation: int,
    collating: Mapping[str, object],
) -> Stateful:
    """`fn` is what the user gave, and `function` what runs it."""
    in_axes = collating["in_axes"]
    if isinstance(in_axes, dict):  # "state" means its parameter, whatever that is called.
        in_axes = {key: axes for key, axes in in_axes.items() if key != _NAME}
    check_parameters(fn, {**collating, "in_axes": in_axes})
    names = parameters.names
    name = _find_parameter(fn, names)
    if name is None:
        function = functools.partial(_pass_state_last, function)
    elif name == "":
        names = (*names[:-1], _NAME)
    name = name or _NAME
    parameters = parameters._replace(names=names)
    is_listed = collation == _native.COLLATE_LIST
    if is_listed or (callable(state) and collation == _native.COLLATE_NONE):
        make = state if callable(state) else functools.partial(copy.deepcopy, state)
        keeper = _Keeper(function, make, name, names.index(name) if name in names else None)
        options = State(max_sequences, name)
        return Stateful(keeper.run_batch if is_listed else keeper.run_one, parameters, options)
    if _is_feedback(state) and collation != _native.COLLATE_NONE:
        raise InvalidArgument("state= names inputs and outputs only for a model")
    _check_is_value(state)
    return Stateful(function, parameters, State(max_sequences, name, initial=state))


def _find_parameter(fn: Callable[..., object], names: tuple[str, ...]) -> str | None:
    """The name of the parameter for the state. None if it goes behind any number of arguments."""
    signature = declared_signature(fn)
    if signature is None:
        return state_parameter(names) if names else None
    declared = signature.parameters
    if _NAME in declared and declared[_NAME].kind is Parameter.POSITIONAL_ONLY:
        if list(declared).index(_NAME) != len(names) - 1:
            raise InvalidArgument("a state that is positional-only must be the last parameter")
    elif _NAME in declared and declared[_NAME].kind is not Parameter.VAR_POSITIONAL:
        return _NAME
    if any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in declared.values()):
        return None
    if not names:
        raise InvalidArgument("with state=, the handler needs a parameter for it: f(obs, state)")
    return names[-1]


def _pass_state_last(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    state = kwargs.pop(_NAME)
    return function(*args, state, **kwargs)


@dataclasses.dataclass(frozen=True)
class _Keeper:
    """Runs a handler whose states are Python objects. The library gives it their keys."""

    function: Callable[..., Any]
    make: Callable[[], object]
    name: str
    position: int | None

    def run_one(self, /, *args: Any, **kwargs: Any) -> object:
        key, answer = self._run(self._fetch, args, kwargs)
        result, callbacks.states[key] = _split(answer)
        return result

    def run_batch(self, /, *args: Any, **kwargs: Any) -> list[object]:
        keys, answer = self._run(lambda keys: [self._fetch(key) for key in keys], args, kwargs)
        if isinstance(answer, list):
            pairs = [(one, None) if isinstance(one, Exception) else _split(one) for one in answer]
            answer = [result for result, _ in pairs], [state for _, state in pairs]
        results, states = _split(answer)
        for what, entries in (("result", results), ("new_state", states)):
            if not isinstance(entries, list | tuple) or len(entries) != len(keys):
                raise InvalidArgument(
                    f'with collate="list", {what} must be a list with an entry for each of the '
                    f"batch's {len(keys)} calls"
                )
        callbacks.states.update(zip(keys, states, strict=True))
        return [
            state if isinstance(state, Exception) else result
            for result, state in zip(results, states, strict=True)
        ]

    def _fetch(self, key: int) -> object:
        return callbacks.states[key] if key in callbacks.states else self.make()

    def _run(
        self, fetch: Callable[[Any], object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        if self.position is None or self.name in kwargs:
            keys = kwargs[self.name]
            kwargs[self.name] = fetch(keys)
        else:
            keys = args[self.position]
            args = (*args[: self.position], fetch(keys), *args[self.position + 1 :])
        return keys, self.function(*args, **kwargs)


def _split(answer: object) -> tuple[Any, Any]:
    if not isinstance(answer, tuple) or len(answer) != 2:
        kind = f"tuple of {len(answer)}" if isinstance(answer, tuple) else type(answer).__name__
        raise InvalidArgument(
            f"a handler with a state returns the tuple (result, new_state), not a {kind}"
        )
    return answer
