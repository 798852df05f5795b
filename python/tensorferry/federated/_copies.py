"""Copies for clients that run Python, whose values may hold any object."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry._executor.ref import Remote

_IMMUTABLE = frozenset((type(None), bool, int, float, complex, str, bytes))


def same(value: Any) -> Any:
    return value


def duplicate(value: Any, other: Callable[[Any], Any] = same) -> Any:
    """Copies tensors and the plain containers around them. `other` is for any other object."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: duplicate(item, other) for key, item in value.items()}
    if kind is tuple or kind is list:
        return kind([duplicate(item, other) for item in value])
    if isinstance(value, dict):
        copied = copy.copy(value)  # A state_dict has attributes.
        for key, item in value.items():
            copied[key] = duplicate(item, other)
        return copied
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make([duplicate(item, other) for item in value])
    if isinstance(value, np.ndarray):
        return value.copy()
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return value.detach().clone()
    return value.numpy() if isinstance(value, Remote) else other(value)


def duplicate_all(value: Any) -> Any:
    return duplicate(value, copy.deepcopy)


def has_objects(value: Any) -> bool:
    """Whether `duplicate` would leave something shared."""
    found: list[object] = []
    duplicate(value, found.append)
    return bool(found)
