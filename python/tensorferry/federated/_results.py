"""The server's end of each reduction: from the tasks' parts to one value."""

from collections.abc import Sequence
from typing import Any

from tensorferry import _native
from tensorferry._base.errors import InvalidArgument
from tensorferry._value.converters import converter_for_library
from tensorferry.federated._cohorts import ClientId, Cohort
from tensorferry.federated._plans import Part


def add_up(parts: Sequence[Part], is_mean: bool) -> Any:
    total = _native.Accumulator(is_mean)
    for part in parts:
        try:
            total.merge(part.state)
        except InvalidArgument as error:
            raise InvalidArgument(f"client {part.clients[0]!r}: {error}") from None
    library = max(part.library for part in parts)
    return total.result(converter_for_library(None, None, library))


def list_in_order(parts: Sequence[Part], reported: Cohort) -> list[Any]:
    values: dict[ClientId, Any] = {}
    for part in parts:
        values.update(zip(part.clients, state_of(part), strict=True))
    return [values[client] for client in reported.ids]


def state_of(part: Part) -> Any:
    """In the library that the clients' values were given in."""
    converter = converter_for_library(None, None, part.library)
    return part.state if converter is None else _native.snapshot(part.state, converter)[0]
