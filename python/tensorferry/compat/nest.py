"""TorchBeast's `nest`: functions on nests of tuples, lists and dicts.

Anything else is a leaf, None too. A dict is walked in the order of its sorted keys. A result has a
plain tuple for each tuple or list, and a plain dict, with sorted keys, for each dict.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

__all__ = ["flatten", "for_each", "for_each2", "front", "map", "map_many", "map_many2", "pack_as"]

_SEQUENCES = (tuple, list)


class _Leaves(list[Any]):
    """TorchBeast's `flatten` returns a list and postman's a generator. Programs rely on both."""

    def __next__(self) -> Any:
        if not self:
            raise StopIteration
        return self.pop(0)


def map(function: Callable[[Any], object], nest: object, /) -> Any:
    """A nest like `nest`, with `function(leaf)` for each leaf."""
    if isinstance(nest, _SEQUENCES):
        return tuple([map(function, item) for item in nest])
    if isinstance(nest, dict):
        return {key: map(function, nest[key]) for key in _keys(nest)}
    return function(nest)


def map_many(function: Callable[[list[Any]], object], /, *nests: object) -> Any:
    """Like `map`, but `function` gets a list with the matching leaf of each nest.

    Raises `ValueError`, before any call of `function`, if the nests differ in structure.
    """
    if not nests:
        raise ValueError("Expected at least one nest after the function")
    for other in nests[1:]:
        _check_alike(nests[0], other, "nest")
    columns = zip(*[_leaves(nest) for nest in nests], strict=True)
    return pack_as(nests[0], [function(list(column)) for column in columns])


def map_many2(function: Callable[[Any, Any], object], first: object, second: object, /) -> Any:
    """Like `map_many` for two nests, but `function` gets the leaves as two arguments."""
    return map_many(lambda pair: function(*pair), first, second)


def for_each(function: Callable[[Any], object], nest: object, /) -> None:
    """Calls `function(leaf)` for each leaf."""
    for leaf in flatten(nest):
        function(leaf)


def for_each2(function: Callable[[Any, Any], object], first: object, second: object, /) -> None:
    """Like `map_many2`, with no result."""
    map_many2(function, first, second)


def flatten(nest: object, /) -> _Leaves:
    """The leaves, depth first, in a list. `next()` works on it too, and removes the first."""
    return _Leaves(_leaves(nest))


def pack_as(nest: object, leaves: Iterable[object], /) -> Any:
    """A nest like `nest` that holds `leaves`: the inverse of `flatten`.

    Raises `ValueError` if there are more or fewer of them than `nest` has.
    """
    given = list(leaves)
    needed = len(flatten(nest))
    if len(given) < needed:
        raise ValueError(f"Too few elements: {len(given)} for a nest of {needed} leaves")
    if len(given) > needed:
        raise ValueError(f"a nest of {needed} leaves didn't exhaust sequence of {len(given)}")
    remaining = iter(given)
    return map(lambda _: next(remaining), nest)


def front(nest: object, /) -> Any:
    """The first leaf. Raises `ValueError` if there is none."""
    for leaf in _leaves(nest):
        return leaf
    raise ValueError("the nest has no leaves")


def _keys(nest: dict[Any, Any]) -> list[Any]:
    # A value may have both int and str keys, which do not compare.
    return sorted(nest, key=lambda key: (isinstance(key, str), key))


def _leaves(nest: object) -> Iterator[Any]:
    if isinstance(nest, _SEQUENCES):
        for item in nest:
            yield from _leaves(item)
    elif isinstance(nest, dict):
        for key in _keys(nest):
            yield from _leaves(nest[key])
    else:
        yield nest


def _check_alike(first: object, second: object, path: str) -> None:
    """Programs search these messages for "got 2 vs 1", "same keys" and "nests don't match"."""
    keys: Sequence[Any]
    if isinstance(first, _SEQUENCES) and isinstance(second, _SEQUENCES):
        keys = range(len(first))
    elif isinstance(first, dict) and isinstance(second, dict):
        keys = _keys(first)
    elif isinstance(first, tuple | list | dict) or isinstance(second, tuple | list | dict):
        kinds = f"{type(first).__name__} vs {type(second).__name__}"
        raise ValueError(f"nests don't match at {path}: got {kinds}")
    else:
        return
    if len(first) != len(second):
        raise ValueError(f"nests differ in length at {path}: got {len(first)} vs {len(second)}")
    if isinstance(second, dict) and keys != _keys(second):
        raise ValueError(f"nests need the same keys at {path}: got {keys} vs {_keys(second)}")
    for key in keys:
        _check_alike(first[key], second[key], f"{path}[{key!r}]")
