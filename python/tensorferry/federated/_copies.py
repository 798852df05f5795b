"""Copies for clients that run Python, whose values may hold any object."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorferry._executor.ref import Remote
from tensorferry._value.nests import leaves

_IMMUTABLE = frozenset((type(None), bool, int, float, complex, str, bytes))

# Is told of an object that cannot be copied, and why. Unless it raises, the object is passed on.
Refusal = Callable[[Any, Exception], None]


def duplicate(value: Any, refuse: Refusal | None = None) -> Any:
    """A deep copy whose tensors are detached.

    Objects that refer to each other or to a tensor of the value, as an optimizer does to its
    model's parameters, do so in the copy too.
    """
    objects: list[object] = []
    copied = _copy_nest(value, objects, {})
    if not objects:
        return copied
    if refuse is not None:
        _check_has_model(value)
    memo: dict[int, Any] = {}
    for each in objects:
        known = len(memo)
        try:
            memo[id(each)] = copy.deepcopy(each, memo)
        except Exception as error:
            if refuse is not None:
                refuse(each, error)
            while len(memo) > known:  # Those copies are half made.
                memo.popitem()
            memo[id(each)] = each
    return _copy_nest(value, [], memo)


def copy_for_all(value: Any) -> Any:
    """For a value that every client gets."""
    return duplicate(value, _refuse)


def copy_for_one(value: Any, handed: set[int]) -> Any:
    """A bare file, lock or the like goes as it is to one client. `handed` has the ids of those."""
    own: set[int] = set()

    def share_handle(item: Any, error: Exception) -> None:
        if id(item) in handed or not _is_handle(item):
            _refuse(item, error)
        own.add(id(item))

    copied = duplicate(value, share_handle)
    handed |= own
    return copied


def _copy_nest(value: Any, objects: list[object], memo: dict[int, Any]) -> Any:
    """Copies tensors and the plain containers around them, and lists any other object."""
    kind = type(value)
    if memo and id(value) in memo:
        return memo[id(value)]
    if kind in _IMMUTABLE:
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.copy()
    if kind is dict:
        return {key: _copy_nest(item, objects, memo) for key, item in value.items()}
    if kind is tuple or kind is list:
        return kind([_copy_nest(item, objects, memo) for item in value])
    if isinstance(value, dict):
        copied = copy.copy(value)  # A state_dict has attributes.
        for key, item in value.items():
            copied[key] = _copy_nest(item, objects, memo)
        return copied
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make([_copy_nest(item, objects, memo) for item in value])
    if issubclass(kind, _class_of("torch", "Tensor")):
        return value.detach().clone()
    if isinstance(value, Remote):
        return value.numpy()
    if not isinstance(value, (np.number, np.bool_, _class_of("jax", "Array"))):
        objects.append(value)
    return value


def _class_of(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def _is_handle(item: Any) -> bool:
    """Whether it refuses to be copied itself, and not for something that it holds."""
    try:
        item.__reduce_ex__(4)
    except Exception:
        return True
    return False


def _refuse(item: Any, error: Exception) -> None:
    raise TypeError(
        f"cannot give each client its own copy of a {type(item).__name__} ({error}); map over "
        "client_ids(), and let the function make it or look it up"
    ) from None


def _check_has_model(value: Any) -> None:
    """Refuses an optimizer unless it has parameters beside it, or an object that may hold some."""
    kinds = (
        _class_of("torch.optim", "Optimizer"),
        _class_of("torch.optim.lr_scheduler", "LRScheduler"),
    )
    data = (*_IMMUTABLE, np.ndarray, np.generic)
    objects = [
        leaf
        for leaf in leaves(value)
        if not isinstance(leaf, data) and getattr(leaf, "requires_grad", True)
    ]
    if objects and all(isinstance(each, kinds) for each in objects):
        raise TypeError(
            "a copy of an optimizer by itself would train no model; place it in one value with "
            "its model, such as (model, optimizer)"
        )
