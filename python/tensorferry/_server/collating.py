"""The options that say how calls are joined. The library checks what they mean."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from tensorferry._base.errors import InvalidArgument
from tensorferry._server.handlers import declared_signature

Buckets: TypeAlias = Iterable[int] | Mapping[str, Iterable[int]]


def pack_collating(**options: object) -> dict[str, Any]:
    """Returns them as the extension takes them."""
    return {name: _plain(option) for name, option in options.items()}


def check_parameters(function: Callable[..., object], collating: Mapping[str, object]) -> None:
    """Refuses what the library cannot: it knows of no keyword-only or variadic parameters."""
    declared = declared_signature(function)
    for option in ("pad", "in_axes"):
        nest = collating[option]
        if declared is None or not isinstance(nest, dict | list):
            continue
        for key in nest if isinstance(nest, dict) else range(len(nest)):
            if not _is_parameter(declared, key):
                what = f'"{key}"' if isinstance(key, str) else f"the position {key}"
                known = ", ".join(f'"{name}"' for name in declared.parameters) or "none"
                raise InvalidArgument(
                    f"{option} names {what}, which is no parameter; the method has {known}"
                )


def _is_parameter(declared: inspect.Signature, key: object) -> bool:
    try:
        if isinstance(key, str) and not key.isdecimal():
            declared.bind_partial(**{key: None})
        elif isinstance(key, str | int):
            declared.bind_partial(*range(min(int(key), len(declared.parameters)) + 1))
    except TypeError:
        return False
    return True


def _plain(option: Any) -> object:
    """Makes lists of ranges, sets, generators and arrays, and Python's numbers of NumPy's."""
    if isinstance(option, Mapping):
        return {_plain(key): _plain(item) for key, item in option.items()}
    if hasattr(type(option), "tolist"):
        return option.tolist()
    if isinstance(option, Iterable) and not isinstance(option, str | bytes):
        return [_plain(item) for item in option]
    return option
