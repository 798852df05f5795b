"""Giving a collective's result the library and the device of its input."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorferry._value.converters import Converter, cached_converter
from tensorferry._value.nests import keep_metadata, leaves, map_leaves
from tensorferry._value.pytrees import as_plain, sent_keys, take_apart


def _is_a(leaf: object, module: str, name: str) -> bool:
    return isinstance(leaf, getattr(sys.modules.get(module), name, ()))


def _converter_for(leaf: Any) -> Converter | None:
    if _is_a(leaf, "torch", "Tensor"):
        return cached_converter("torch", leaf.device, "torch")
    if _is_a(leaf, "jax", "Array"):
        return cached_converter("jax", min(leaf.devices(), key=lambda one: one.id), "jax")
    return None


def _has_library(leaf: object) -> bool:
    """Only NumPy has arrays of text, so they stay as they are and choose nothing."""
    is_text = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "OSTU"
    return hasattr(leaf, "shape") and not is_text


def _convert(converter: Converter | None, leaf: object) -> object:
    if converter is None or not isinstance(leaf, np.ndarray | np.generic) or not _has_library(leaf):
        return leaf
    array = np.asarray(leaf)
    is_of_ml_dtypes = array.dtype.type.__module__ != "numpy"
    return converter.ml_dtype(array) if is_of_ml_dtypes else converter.tensor(array)


def find_converter(value: object, tensors: str | None, device: object) -> Converter | None:
    """The converter for `tensors=` and `device=`, which default to those of the first tensor."""
    first = next(filter(_has_library, leaves(as_plain(value))), None)
    if tensors is None and device is None:
        return _converter_for(first)
    is_jax = _is_a(first, "jax", "Array")
    library = "jax" if is_jax else "torch" if _converter_for(first) else "numpy"
    return cached_converter(tensors, device, library)


def place(result: object, converter: Converter | None) -> Any:
    """Converts each array of `result`."""
    if converter is None:
        return result
    return map_leaves(functools.partial(_convert, converter), result)


def place_like(result: object, given: object) -> object:
    """Converts one leaf of a result to the library and device of the leaf that was given."""
    if isinstance(given, np.generic) and isinstance(result, np.ndarray):
        return result[()]
    return _convert(_converter_for(given), result)


def map_pairs(function: Callable[[Any, Any], object], result: Any, given: Any) -> Any:
    """Maps the leaves of two nests that differ only in the order of keys, in `result`'s order."""
    given = take_apart(given)
    if isinstance(given, Mapping):
        given = dict(zip(sent_keys(given.keys()), given.values(), strict=True))
        items = {key: map_pairs(function, item, given[key]) for key, item in result.items()}
        return keep_metadata(items, result)
    if isinstance(given, tuple | list):
        return type(result)(map(functools.partial(map_pairs, function), result, given))
    return function(result, given)
