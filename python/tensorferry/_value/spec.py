"""Specs, and the signatures that are made of them."""

import dataclasses
import keyword
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex

import numpy as np

from tensorferry import _native
from tensorferry._base.errors import InvalidArgument
from tensorferry._value.nests import map_leaves

# In a signature these types stand for any of their values, and travel as an empty one.
_TEXT_TYPES = (str, bytes)

_TEXT_KINDS = {"U": "str", "T": "str", "S": "bytes"}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The shape and dtype of a tensor. `str()` gives the short form, such as float32[?, 4].

    Args:
        shape: The length of each axis, where None is any length. So is a str, which names the axis:
            the axes of one name in a call have one length. A scalar's shape is ().
        dtype: A name such as "float32", "str" or "bytes", or a dtype of NumPy, torch or JAX.
    """

    shape: tuple[int | str | None, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Iterable[SupportsIndex | str | None] | int, dtype: object) -> None:
        object.__setattr__(self, "shape", _check_shape(shape))
        object.__setattr__(self, "dtype", check_dtype(dtype, "a Spec's dtype"))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(_format_axis, self.shape))}]"


def lengths_of(spec: Spec) -> tuple[int | None, ...]:
    """The shape without its names."""
    return tuple(None if isinstance(axis, str) else axis for axis in spec.shape)


def _check_shape(shape: Any) -> tuple[int | str | None, ...]:
    try:
        if isinstance(shape, str):  # Probably the dtype, or a tuple without its comma.
            raise TypeError
        axes = tuple(map(_check_axis, (shape,) if isinstance(shape, int) else shape))
    except TypeError:
        raise TypeError(
            f"a Spec's shape must be a tuple of int, str or None, not {shape!r}"
        ) from None
    lengths = (axis for axis in axes if isinstance(axis, int))
    if len(axes) > _native.MAX_RANK or not all(0 <= length < 2**63 for length in lengths):
        raise InvalidArgument(
            f"a Spec's shape has up to {_native.MAX_RANK} lengths of 0 or more, not {shape!r}"
        )
    return axes


def _check_axis(axis: Any) -> int | str | None:
    if not isinstance(axis, str):
        length = -1 if axis is None else operator.index(axis)
        return None if length == -1 else length
    if not axis or re.search("[\0\ud800-\udfff]", axis):
        raise InvalidArgument(f"an axis cannot have the name {axis!r}; None is one without a name")
    return None if axis == "?" else str.__str__(axis)


def _format_axis(axis: int | str | None) -> str:
    return "?" if axis is None else str(axis) if _is_name(axis) else repr(axis)


def check_dtype(dtype: Any, what: str) -> np.dtype[Any]:
    """The dtype of a name, or of a library's. All of strings are `np.dtype(str)`, and so on."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    if name not in _native.DTYPES:
        try:
            given = np.dtype(object if dtype is None else dtype)
            name = _TEXT_KINDS.get(given.kind, given.name)
        except TypeError:
            name = ""
    if name not in _native.DTYPES:
        raise InvalidArgument(f"{what} must be one of {', '.join(_native.DTYPES)}, not {dtype!r}")
    if name == "bfloat16" or name.startswith("float8"):
        import ml_dtypes  # It teaches NumPy the names.

        if not hasattr(ml_dtypes, name):
            raise InvalidArgument(f"{what} is {name}, which needs a newer ml_dtypes")
    return np.dtype(name)


def check_signature(signature: object) -> object:
    """Returns `signature=` as the extension takes it."""
    if signature is None:
        return None
    if not isinstance(signature, tuple | list):
        raise TypeError(
            "signature must be a tuple with an entry for each argument, as in (Spec(...),), "
            f"not {type(signature).__name__}"
        )
    return check_specs(tuple(signature), "signature")


def check_specs(specs: object, path: str) -> object:
    """Returns a nest of specs as the extension takes it."""
    if specs is None or isinstance(specs, Spec):
        return specs
    if isinstance(specs, type) and specs in _TEXT_TYPES:
        return specs()
    if isinstance(specs, Mapping):
        return {key: check_specs(item, f"{path}[{key!r}]") for key, item in specs.items()}
    if isinstance(specs, tuple | list):
        items = [check_specs(item, f"{path}[{index}]") for index, item in enumerate(specs)]
        return tuple(items) if isinstance(specs, tuple) else items
    raise TypeError(f"{path} must be a Spec, str, bytes, None or a nest of them, not {specs!r}")


def restore_specs(specs: object) -> object:
    """Undoes `check_specs`."""
    return map_leaves(lambda leaf: type(leaf) if isinstance(leaf, _TEXT_TYPES) else leaf, specs)


def format_specs(specs: object, is_parsable: bool = False) -> str:
    """A nest of specs in short, such as {'obs': float32[4], 'name': str}.

    The parsable form is that of `--signature`: names have no quotes, and a tuple of one a comma.
    """
    if isinstance(specs, dict):
        keys = (key if is_parsable and _is_name(key) else repr(key) for key in specs)
        values = (format_specs(item, is_parsable) for item in specs.values())
        return "{" + ", ".join(map("{}: {}".format, keys, values)) + "}"
    if isinstance(specs, tuple | list):
        items = ", ".join(format_specs(item, is_parsable) for item in specs)
        comma = "," if is_parsable and len(specs) == 1 else ""
        return f"({items}{comma})" if isinstance(specs, tuple) else f"[{items}]"
    return specs.__name__ if isinstance(specs, type) else str(specs)


def _is_name(key: object) -> bool:
    return isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key)
