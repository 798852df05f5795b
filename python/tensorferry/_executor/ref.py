"""Refs, and what they share with variables."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorferry import _native
from tensorferry._graph.dispatch import Tracer, placer, this_thread
from tensorferry._graph.lazy import LazyValue
from tensorferry._value.nests import map_leaves
from tensorferry._value.spec import Spec
from tensorferry._value.tensors import NUMBERS

_get_placer = placer.get


def _shortcut(op: str, general: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """An operator that skips the dispatch of `ferry.ops`, which costs as much as all the rest."""

    def method(self: "Remote", other: object) -> Any:
        if type(other) not in _PLAIN_OPERANDS or this_thread.trace or this_thread.recorder:
            return general(self, other)
        session = self._session
        if _get_placer() or (type(other) is Ref and other._session is not session):
            return general(self, other)
        return session._core.apply(session, op, (self, other), {})

    return method


class Remote(_native.Handle, LazyValue):
    """A value on an executor. In a plain call, and to another session, it is sent as that value."""

    __slots__ = ()

    __add__ = _shortcut("add", LazyValue.__add__)
    __sub__ = _shortcut("subtract", LazyValue.__sub__)
    __mul__ = _shortcut("multiply", LazyValue.__mul__)
    __truediv__ = _shortcut("divide", LazyValue.__truediv__)
    __matmul__ = _shortcut("matmul", LazyValue.__matmul__)

    def numpy(self, timeout: float | None = None) -> Any:
        """Waits for the value, and returns it with NumPy arrays. A number becomes an array too."""
        try:
            value = self._session._fetch(self, timeout, as_numpy=True)
        finally:
            del self  # See `Ref.get`.
        return np.asarray(value) if isinstance(value, NUMBERS) else value

    @property
    def device(self) -> str:
        """Where it lives, such as "/job:localhost/replica:0/task:0/device:CPU:0"."""
        return self._session._device

    def dispose(self) -> None:
        """Frees it now, as dropping it would. Work that is chained on it still finishes.

        A later use is `NotFound`. It never waits, and may be repeated.
        """
        self._dispose()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a value on an executor cannot become an array without a copy")
        if recorder := this_thread.recorder:
            recorder.note_escape(f"np.asarray({self!r}), as in np.dot and most of NumPy", self)
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        if recorder := this_thread.recorder:
            recorder.note_escape(f"float({self!r}), as in the functions of math", self)
        return float(self.numpy())

    def __format__(self, spec: str) -> str:
        """With a format, as in f"{loss:.3f}", it waits for the value."""
        return format(self.numpy(), spec) if spec else str(self)

    def _tensor_spec(self, timeout: float | None = None) -> Spec:
        form = _spec_of(self._session._fetch(self._describe(), timeout))
        if not isinstance(form, Spec):
            raise TypeError(f"only a tensor has a shape and a dtype, not a {type(form).__name__}")
        return form


class Ref(Remote):
    """A value on an executor, which may not be ready yet. Sessions and `ferry.ops` make them.

    It nests in any value, `ref[key]` selects from a container, and operators apply `ferry.ops`.
    None of those waits. Dropping the Ref frees the value.
    """

    __slots__ = ("__weakref__", "_owners")
    _owners: tuple[object, ...]  # Only for a computation: what it captured.

    def get(self, timeout: float | None = None) -> Any:
        """Waits for the value and returns it, or raises the first cause of its failure.

        If `timeout` seconds pass first, raises `DeadlineExceeded` and leaves the work running.
        """
        try:
            return self._session._fetch(self, timeout)
        finally:
            del self  # Or a traceback would keep the Ref alive, and a dequeue in its call running.

    def describe(self, timeout: float | None = None) -> Any:
        """Waits like `get`, and returns the value with a `Spec` in place of each tensor."""
        return self._session._fetch(self._describe(), timeout)

    def cancel(self) -> None:
        """Stops the work on the value, a graph at its next op. The value becomes `Cancelled`."""
        self._cancel()

    def __getitem__(self, key: str | SupportsIndex) -> "Ref":
        """The item of a name or an index, or a tensor's row. A mapping's items have indices too."""
        if isinstance(key, str):
            return self._item(key)
        if isinstance(key, bool) or not hasattr(key, "__index__"):
            raise TypeError(
                f"a Ref selects by a str or an int, not {type(key).__name__}; ferry.ops.take "
                "selects from a tensor"
            )
        return self._item(operator.index(key))

    def __iter__(self) -> Iterator[Any]:
        """Waits for a container. Gives a Ref for each item of a list or tuple, or a dict's keys."""
        form = self.describe()
        if isinstance(form, dict):
            return iter(form)
        if not isinstance(form, list | tuple):
            kind = "tensor" if isinstance(form, Spec) else type(form).__name__
            raise TypeError(f"cannot iterate over a Ref to a {kind}; get() it first")
        return iter([self._item(index) for index in range(len(form))])

    def __repr__(self) -> str:
        return f"<tensorferry.Ref {self._id}>"

    def _item(self, key: str | int) -> "Ref":
        item = self._select(key)
        if recorder := this_thread.recorder:
            recorder.note_item(self, key, item)
        return item

    def _capture(self, trace: Tracer) -> Any:
        specs = map_leaves(_spec_of, self.describe())
        traced = trace.step("constant", self, None, specs, owner=self)
        if recorder := this_thread.recorder:
            recorder.note_copy(self, traced)
        return traced


_PLAIN_OPERANDS = frozenset((int, float, np.ndarray, Ref))


def _spec_of(leaf: object) -> object:
    return Spec((), type(leaf)) if isinstance(leaf, NUMBERS) else leaf
