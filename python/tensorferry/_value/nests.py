"""Walks over nests, in the order in which a computation numbers its registers."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, ValuesView
from typing import Any


def as_nest(given: object) -> object:
    """Makes a list of a dict's values or an iterator, and passes anything else on."""
    return list(given) if isinstance(given, ValuesView | Iterator) else given


def keep_metadata(made: dict[Any, Any], source: object) -> dict[Any, Any]:
    """Gives `made` the `_metadata` of `source`, if that is a torch `state_dict`."""
    if not isinstance(source, dict) or not hasattr(source, "_metadata"):
        return made
    state_dict = OrderedDict(made)
    vars(state_dict)["_metadata"] = source._metadata
    return state_dict


def map_leaves(function: Callable[[Any], object], nest: object) -> Any:
    """The same nest in plain dicts, lists and tuples, with each leaf converted. None stays None."""
    if isinstance(nest, Mapping):
        return keep_metadata({key: map_leaves(function, item) for key, item in nest.items()}, nest)
    if isinstance(nest, tuple | list):
        items = [map_leaves(function, item) for item in nest]
        return tuple(items) if isinstance(nest, tuple) else items
    return None if nest is None else function(nest)


def leaves(nest: object) -> Iterator[Any]:
    """Yields each leaf but None."""
    if isinstance(nest, Mapping | tuple | list):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from leaves(item)
    elif nest is not None:
        yield nest
