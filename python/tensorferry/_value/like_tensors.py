"""The leaves of `like`: numbers and tensors, in the template's library and on its device."""

import sys
from typing import Any

import numpy as np

from tensorferry import _native
from tensorferry._base.errors import InvalidArgument, printable
from tensorferry._value.converters import cached_converter
from tensorferry._value.tensors import NUMBERS, is_jax_key

Path = tuple[object, ...]  # The keys and indices that lead to a part of the value.

_TENSOR_CLASSES = {
    "torch": ("Tensor",),
    "jax": ("Array", "ShapeDtypeStruct"),
    "tensorflow": ("Tensor", "Variable"),
}


def mismatch(path: Path, problem: str) -> InvalidArgument:
    steps = (f'["{step}"]' if isinstance(step, str) else f"[{step}]" for step in path)
    return InvalidArgument(printable(f"value{''.join(steps)} {problem}"))


def other_kind(template: object, value: object, path: Path) -> InvalidArgument:
    given, wanted = (
        "None" if each is None else f"of type {type(each).__name__}" for each in (value, template)
    )
    return mismatch(path, f"is {given}, but the template's is {wanted}")


def library_of(value: object) -> str | None:
    """For a framework's tensor, or what stands for one in a template."""
    for library, names in _TENSOR_CLASSES.items():
        module = sys.modules.get(library)
        if any(isinstance(value, getattr(module, name, ())) for name in names):
            return library
    return None


def like_tensor(template: Any, value: Any, path: Path) -> object:
    if isinstance(template, np.ndarray) and template.ndim == 0 and isinstance(value, str | bytes):
        return np.asarray(value)
    is_tensor = isinstance(value, np.ndarray | np.generic) or library_of(value)
    library = library_of(template)
    if library == "jax" and is_jax_key(template):
        return _like_key(template, value, path)
    if not is_tensor:
        is_text = library == "tensorflow" and isinstance(value, bytes)
        if not (isinstance(value, NUMBERS) or is_text):
            raise other_kind(template, value, path)
        if library != "tensorflow":
            return value
    if library == "tensorflow":
        tf = sys.modules[library]
        return tf.convert_to_tensor(_as_numpy(value) if is_tensor else value)
    if library is not None:
        return (_like_torch if library == "torch" else _like_jax)(template, value, path)
    array = _as_numpy(value)
    if isinstance(template, np.ndarray) or array.ndim > 0:
        return array
    return array[()] if isinstance(template, np.generic) else array.item()


def _as_numpy(tensor: Any) -> Any:
    is_numpy = isinstance(tensor, np.ndarray | np.generic)
    return np.asarray(tensor if is_numpy else _native.snapshot(tensor)[0])


def _convert(tensor: Any, library: str, path: Path) -> Any:
    array = np.asarray(tensor) if isinstance(tensor, np.generic) else tensor
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSTU":
        raise mismatch(path, f"is text, but the template's is a tensor of {library}")
    return _native.snapshot(array, cached_converter(library, None, library))[0]


def _like_torch(template: Any, value: Any, path: Path) -> object:
    torch = sys.modules["torch"]
    if library_of(value) != "torch":
        value = _convert(value, "torch", path)
    if not template.is_meta:
        value = value.to(template.device)
    if isinstance(template, torch.nn.Parameter) and not isinstance(value, torch.nn.Parameter):
        is_inexact = value.is_floating_point() or value.is_complex()
        return torch.nn.Parameter(value, template.requires_grad and is_inexact)
    return value


def _like_jax(template: Any, value: Any, path: Path) -> Any:
    if library_of(value) != "jax":
        value = _convert(value, "jax", path)
    return _place_like(template, value)


def _place_like(template: Any, array: Any) -> Any:
    """An array that was never placed stays free to follow the others of a computation."""
    jax = sys.modules["jax"]
    if isinstance(template, jax.core.Tracer) or not getattr(template, "committed", True):
        return array
    sharding = template.sharding
    fits = sharding is not None and (sharding.num_devices == 1 or array.shape == template.shape)
    return jax.device_put(array, sharding) if fits else array


def _like_key(template: Any, value: Any, path: Path) -> object:
    jax = sys.modules["jax"]
    if not isinstance(value, np.ndarray) and not library_of(value):
        raise other_kind(template, value, path)
    data = jax.random.key_data(value) if library_of(value) == "jax" and is_jax_key(value) else value
    # A template from `jax.eval_shape` has only a dtype.
    model = jax.numpy.zeros((), template.dtype)
    try:
        key = jax.random.wrap_key_data(_as_numpy(data), impl=jax.random.key_impl(model))
    except TypeError as error:
        raise mismatch(path, f"is not the data of a {template.dtype}: {error}") from None
    return _place_like(template, key)
