"""What traced values, Refs and Variables share: each stands for a value that is not here."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorferry._graph import dispatch
from tensorferry._value.spec import Spec, lengths_of


def _is_operand(value: object) -> bool:
    return isinstance(value, _OPERAND_TYPES) or hasattr(type(value), "__dlpack__")


def _binary(op: str, is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: object, other: object) -> Any:
        if not _is_operand(other):
            # For == and !=, Python would compare identities, and so always take one branch.
            if op in ("equal", "not_equal") and isinstance(other, str | bytes):
                raise TypeError(
                    f"cannot compare {self!r} with text: a computation can only pass text on, and "
                    "a Ref needs get() first"
                )
            return NotImplemented
        return dispatch.apply(op, other, self) if is_reflected else dispatch.apply(op, self, other)

    return method


def _unary(op: str) -> Callable[[Any], Any]:
    return lambda self: dispatch.apply(op, self)


def _reduction(op: str) -> Callable[..., Any]:
    def method(
        self: object, axis: dispatch.Axes = None, *, keepdims: bool = False, **others: None
    ) -> Any:
        for name, value in others.items():  # `np.mean(x)` and its kind pass these on as None.
            if name not in ("dtype", "out") or value is not None:
                raise TypeError(f"{op} takes only axis= and keepdims= here, not {name}=")
        return dispatch.apply(op, self, axis=axis, keepdims=keepdims)

    method.__name__ = method.__qualname__ = op
    method.__doc__ = f"The same as `ops.{op}`."
    return method


class LazyValue:
    """Its operators call `ferry.ops`. Since `==` is one of them, hashing is by identity."""

    __slots__ = ()

    # Makes NumPy's arrays and scalars leave `array + self` to `__radd__`.
    __array_ufunc__ = None

    def _capture(self, trace: dispatch.Tracer) -> Any:
        """The traced value, or nest of them, that this stands for in `trace`."""
        raise NotImplementedError

    def _tensor_spec(self) -> Spec:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int | None, ...]:
        """A tensor's shape. For a value on an executor it may wait, but does not fetch the tensor.

        A traced value has None for a length that is known only when the computation runs.
        """
        return lengths_of(self._tensor_spec())

    @property
    def dtype(self) -> np.dtype[Any]:
        """A tensor's dtype, as NumPy names it. It waits as `shape` does."""
        return self._tensor_spec().dtype

    @property
    def ndim(self) -> int:
        """A tensor's number of axes. It waits as `shape` does."""
        return len(self.shape)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", True)
    __rpow__ = _binary("power", True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")
    __hash__ = object.__hash__
    __neg__, __pos__ = _unary("negative"), _unary("positive")
    __abs__, __invert__ = _unary("abs"), _unary("invert")

    def __pow__(self, other: object) -> Any:
        if type(other) is int and other == 2:  # As in NumPy.
            return dispatch.apply("square", self)
        return dispatch.apply("power", self, other) if _is_operand(other) else NotImplemented

    sum, mean = _reduction("sum"), _reduction("mean")
    max, min = _reduction("max"), _reduction("min")
    argmax, argmin = _reduction("argmax"), _reduction("argmin")
    any, all = _reduction("any"), _reduction("all")

    @property
    def T(self) -> Any:
        """The same as `ops.transpose`."""
        return dispatch.apply("transpose", self)

    @property
    def mT(self) -> Any:
        """The same as `ops.matrix_transpose`."""
        return dispatch.apply("matrix_transpose", self)

    def astype(self, dtype: object) -> Any:
        """The same as `ops.astype`."""
        return dispatch.apply("astype", self, dtype=dtype)

    def reshape(self, *shape: int | Sequence[int]) -> Any:
        """The same as `ops.reshape`. The lengths may also come one by one."""
        return dispatch.apply("reshape", self, shape=shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: int | Sequence[int] | None) -> Any:
        """The same as `ops.transpose`. The axes may also come one by one."""
        return dispatch.apply("transpose", self, axes=axes[0] if len(axes) == 1 else axes or None)

    def squeeze(self, axis: dispatch.Axes = None) -> Any:
        """The same as `ops.squeeze`."""
        return dispatch.apply("squeeze", self, axis=axis)


_OPERAND_TYPES = (int, float, LazyValue, np.ndarray, np.generic, tuple, list, complex)
