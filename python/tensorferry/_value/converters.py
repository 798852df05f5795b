"""Tensors on their way in: from NumPy arrays to the library and the device that were asked for."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry._base.errors import InvalidArgument
from tensorferry._base.options import check_choice
from tensorferry._value.tensors import LIBRARIES


class Converter(NamedTuple):
    """What the extension calls on each array. It relies on the order of the fields."""

    tensor: Callable[[NDArray[Any]], object]
    ml_dtype: Callable[[NDArray[Any]], object]  # For bfloat16 and the 8-bit floats.
    numbers: Callable[[NDArray[Any]], object]  # For a batch of Python numbers.


def choose_converter(tensors: str | None, device: object, default: str) -> Converter | None:
    """The converter for `tensors=` and `device=`, or None for NumPy arrays.

    `default` is the library to use without `tensors=`, unless it cannot reach the device.
    """
    library = default if tensors is None else check_choice(tensors, "tensors", LIBRARIES)
    if library == "numpy":
        # A library's own device object means that library, so a program runs the same on a CPU.
        implies_library = tensors is None and not isinstance(device, str)
        if device is None or (str(device).partition(":")[0] == "cpu" and not implies_library):
            return None
        if tensors is not None:
            raise InvalidArgument(f'NumPy arrays cannot be on {device}; use tensors="torch"')
        is_jax_device = type(device).__module__.startswith("jax")
        library = "jax" if is_jax_device or _has_only_jax() else "torch"
    return _torch_converter(device) if library == "torch" else _jax_converter(device)


# For what chooses on each call: making a converter takes as long as drawing a small sample.
cached_converter = functools.lru_cache(maxsize=16)(choose_converter)


def converter_for_library(tensors: str | None, device: object, library: int) -> Converter | None:
    """As `choose_converter`, with the default as the extension numbers it."""
    return choose_converter(tensors, device, LIBRARIES[library])


def _has_only_jax() -> bool:
    return not importlib.util.find_spec("torch") and bool(importlib.util.find_spec("jax"))


def _torch_converter(device: Any) -> Converter:
    import torch

    try:
        target = torch.device("cpu" if device is None else device)
    except RuntimeError as error:
        raise InvalidArgument(f"torch has no device {device!r}: {error}") from None

    # Counting does not start CUDA, which a later fork would not survive.
    if target.type == "cuda" and (target.index or 0) >= (count := torch.cuda.device_count()):
        raise InvalidArgument(f"torch has no device {device!r}: it sees {count} CUDA devices")

    def move(array: NDArray[Any]) -> Any:
        return torch.from_numpy(array).to(target)

    tensor = torch.from_numpy if target.type == "cpu" else move

    def ml_dtype(array: NDArray[Any]) -> object:
        name = array.dtype.type.__name__
        if not hasattr(torch, name):
            raise InvalidArgument(f'torch has no dtype {name}; use tensors="numpy"')
        bits = array.view(np.int16 if array.itemsize == 2 else np.uint8)
        return tensor(bits).view(getattr(torch, name))

    def numbers(array: NDArray[Any]) -> object:
        if array.dtype == np.float64:
            return torch.from_numpy(array).to(target, torch.get_default_dtype())
        return tensor(array)

    return Converter(tensor, ml_dtype, numbers)


def _jax_converter(device: Any) -> Converter:
    import jax

    target = _find_jax_device(device) if isinstance(device, str) else device

    def tensor(array: NDArray[Any]) -> object:
        if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
            return jax.device_put(array, target)
        with jax.enable_x64(True):  # Or else JAX would cut it to 32 bits.
            return jax.device_put(array, target)

    def numbers(array: NDArray[Any]) -> object:
        narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        has_wrapped = array.dtype == np.int64 and not np.array_equal(narrowed, array)
        return tensor(array if has_wrapped else narrowed)

    return Converter(tensor, tensor, numbers)


def _find_jax_device(name: str) -> object:
    import jax

    platform, _, index = name.partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (IndexError, RuntimeError, ValueError) as error:
        raise InvalidArgument(f"JAX has no device {name!r}: {error}") from None
