"""Tensors on their way out: whatever the extension does not read by itself.

Nothing here imports a framework. An object can only be a framework's if that is loaded already.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry._value.spec import Spec

# The order is that of `tensor_library` in the extension.
LIBRARIES = ("numpy", "torch", "jax")
_NUMPY, _TORCH, _JAX = range(len(LIBRARIES))

NUMBERS = (bool, int, float)  # Python's own, which stand for scalars.

_DLPACK_CPU = (1, 0)

# Those that were seen and can be sent.
_torch_dtypes: set[object] = set()


def adapt(value: Any) -> tuple[object, int]:
    """Turns `value` into a dict, an array, a spec's numbers or a capsule, and names its library.

    The extension puts the path in front of a TypeError's message.
    """
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _export_torch(value), _TORCH
    if isinstance(value, np.ndarray):
        if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise TypeError("cannot send a masked array; send its data and its mask")
        return value, _NUMPY
    if isinstance(value, Mapping):
        return dict(value.items()), _NUMPY
    if isinstance(value, getattr(sys.modules.get("jax"), "Array", ())):
        return np.asarray(value), _JAX
    if isinstance(value, Spec):
        lengths = (-1 if length is None else length for length in value.shape)
        return (_native.DTYPES.index(value.dtype.name), *lengths), _NUMPY
    if hasattr(type(value), "_as_value"):
        return value._as_value(), _NUMPY
    if hasattr(type(value), "__dlpack__"):
        return _export_dlpack(value), _NUMPY
    raise TypeError(
        f"cannot send a value of type {type(value).__name__}; send None, bool, int, float, str, "
        "bytes or tensors, in lists, tuples and mappings"
    )


def _export_torch(tensor: Any) -> object:
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_nested:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"cannot send a {layout} tensor; make it dense first")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if not tensor.is_cpu:
        if tensor.is_meta:
            raise TypeError("cannot send a meta tensor, which has no data")
        tensor = tensor.cpu()
    # DLPack would export these lazy views with the wrong sign.
    if tensor.is_neg() or tensor.is_conj():
        tensor = tensor.resolve_neg().resolve_conj()
    if tensor.dtype not in _torch_dtypes and not _learn_torch_dtype(tensor.dtype):
        kind = "quantized tensor" if tensor.is_quantized else "tensor"
        raise TypeError(f"cannot send a {kind} of dtype {tensor.dtype}")
    try:
        return torch.utils.dlpack.to_dlpack(tensor)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"cannot send this {type(tensor).__name__}: {error}") from None


def _learn_torch_dtype(dtype: object) -> bool:
    is_known = str(dtype).removeprefix("torch.") in _native.DTYPES
    if is_known:
        _torch_dtypes.add(dtype)
    return is_known


def _export_dlpack(tensor: Any) -> object:
    try:
        try:
            return tensor.__dlpack__(max_version=(1, 0), dl_device=_DLPACK_CPU)
        except TypeError:  # An exporter from before DLPack 1.
            return tensor.__dlpack__()
    except BufferError as error:
        raise TypeError(f"cannot send this {type(tensor).__name__}: {error}") from None
