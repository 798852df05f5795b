"""Classes that hold values, taken apart as they are sent: dataclasses and registered pytrees.

Nothing here imports a framework. A class can only be registered with one that is loaded.
"""

import collections
import dataclasses
import enum
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorferry._value.nests import keep_metadata, leaves
from tensorferry._value.spec import Spec


class Node(NamedTuple):
    """One level of a registered pytree."""

    children: Sequence[Any]
    names: Sequence[str | int] | None  # None unless each child has its own.
    rebuild: Callable[[list[Any]], object]  # From other children, and the same static data.

    def as_sent(self) -> object:
        if self.names is None:
            return tuple(self.children)
        return dict(zip(self.names, self.children, strict=True))


def take_apart(value: Any) -> object:
    """What is sent in the place of one level of such a class. Anything else stays as it is."""
    if isinstance(value, np.ndarray):
        is_tensor = value.dtype != object or set(map(type, value.flat)) in ({str}, {bytes})
        return value if is_tensor else value.tolist()
    if isinstance(value, enum.Enum):
        return value.value
    if is_non_tensor(value):
        is_stack = isinstance(value, sys.modules["tensordict"].NonTensorStack)
        return value.tolist() if is_stack else value.data
    if value is None or isinstance(value, Mapping | tuple | list):  # The frameworks register these.
        return value
    if is_dataclass_instance(value):
        return sent_fields(value)
    node = find_node(value)
    return value if node is None else node.as_sent()


def as_plain(nest: object) -> Any:
    """The same nest with all such classes taken apart, for code that has to see every leaf."""
    if (parts := take_apart(nest)) is not nest:
        return as_plain(parts)
    if isinstance(nest, tuple | list):
        items = map(as_plain, nest)
        return tuple(items) if isinstance(nest, tuple) else list(items)
    if not isinstance(nest, Mapping):
        return nest
    return keep_metadata({key: as_plain(item) for key, item in nest.items()}, nest)


def sent_keys(keys: Iterable[object]) -> tuple[str | int, ...]:
    """What the keys of a mapping travel as."""
    origins: dict[str | int, object] = {}
    for key in keys:
        if (other := origins.setdefault(sent := _sent_key(key), key)) is not key:
            raise TypeError(f"the keys {other!r} and {key!r} would both be sent as {sent!r}")
    return tuple(origins)


def _sent_key(key: object) -> str | int:
    plain = key.value if isinstance(key, enum.Enum) else key
    if isinstance(plain, np.integer) and not isinstance(plain, np.timedelta64):
        return int(plain)
    if isinstance(plain, str | int) and not isinstance(plain, bool):
        return plain
    raise TypeError(f"keys must be str or int, not {type(key).__name__}")


def is_dataclass_instance(value: object) -> bool:
    return dataclasses.is_dataclass(type(value)) and not isinstance(value, Spec)


def sent_fields(value: Any) -> dict[str, Any]:
    """A dataclass's fields, but for static ones that hold code, such as a TrainState's `tx`."""
    names = (field.name for field in dataclasses.fields(value))
    # One with init=False need not have been set.
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    node = _find_jax_node(value)
    if node is not None:
        dynamic = set(map(id, node.children))
        for name, item in list(fields.items()):
            if id(item) not in dynamic and any(map(callable, leaves(item))):
                del fields[name]
    return fields


def is_non_tensor(value: object) -> bool:
    """Whether it is what a TensorDict wraps around an entry that is no tensor."""
    module: Any = sys.modules.get("tensordict")
    return hasattr(module, "NonTensorStack") and isinstance(
        value, (module.NonTensorData, module.NonTensorStack)
    )


def find_node(value: object) -> Node | None:
    """None unless JAX or torch has the class of `value` registered."""
    return _find_jax_node(value) or _find_torch_node(value)


def _find_jax_node(value: object) -> Node | None:
    trees: Any = getattr(sys.modules.get("jax"), "tree_util", None)
    if trees is None:
        return None
    is_below_root = iter([False])
    pairs, structure = trees.tree_flatten_with_path(value, lambda _: next(is_below_root, True))
    if structure.node_data() is None:
        return None
    names = _names_of([path[0] for path, _ in pairs], trees.GetAttrKey, trees.DictKey)
    return Node([child for _, child in pairs], names, structure.unflatten)


def _find_torch_node(value: object) -> Node | None:
    trees: Any = sys.modules.get("torch.utils._pytree")
    entry = getattr(trees, "SUPPORTED_NODES", {}).get(type(value))
    # Whether a class of Python's own can be sent must not depend on what is imported.
    if entry is None or type(value) is collections.deque:
        return None
    children, static = entry.flatten_fn(value)
    names = None
    if entry.flatten_with_keys_fn is not None:
        keys = [key for key, _ in entry.flatten_with_keys_fn(value)[0]]
        names = _names_of(keys, trees.GetAttrKey, trees.MappingKey)
    return Node(children, names, lambda items: entry.unflatten_fn(items, static))


def _names_of(keys: list[Any], of_attribute: Any, of_entry: Any) -> list[str | int] | None:
    names = [
        key.name if type(key) is of_attribute else key.key if type(key) is of_entry else None
        for key in keys
    ]
    usable = [name for name in names if isinstance(name, str) or type(name) is int]
    return usable if len(set(usable)) == len(names) else None
