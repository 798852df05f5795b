"""A `tf.function` as a handler. It brings its specs, as it does to TensorFlow's own RPC server."""

import inspect
import sys
from typing import Any

from tensorferry._base.errors import InvalidArgument
from tensorferry._value.spec import Spec, check_specs, restore_specs


def is_tf_function(function: object) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(
        function, (tf.types.experimental.GenericFunction, tf.types.experimental.ConcreteFunction)
    )


class TfFunction:
    """Takes and gives plain values.

    `signature` and `returns` describe one call, and each is None where specs cannot say it.
    """

    def __init__(self, function: Any, *, is_stacked: bool) -> None:
        self._tf = sys.modules["tensorflow"]
        self._function = function
        self._is_stacked = is_stacked
        self._inputs = ()
        self.signature: Any = None
        self.returns: object = None
        if not isinstance(function, self._tf.types.experimental.ConcreteFunction):
            if function.input_signature is None and inspect.signature(function).parameters:
                return
            function = function.get_concrete_function()
        self._inputs, keywords = function.structured_input_signature
        self.returns = self._specs_of(function.structured_outputs)
        if not keywords:
            self.signature = self._signature_of(self._inputs)

    def __call__(self, *args: object, **kwargs: object) -> object:
        nest = self._tf.nest
        # Without a signature, TensorFlow's client leaves an argument for each tensor.
        if (
            self.signature is None
            and len(args) == len(nest.flatten(self._inputs))
            and not any(isinstance(arg, tuple | dict) for arg in args)
        ):
            args = nest.pack_sequence_as(self._inputs, args)
        return nest.map_structure(self._value_of, self._function(*args, **kwargs))

    def _value_of(self, leaf: Any) -> object:
        if not isinstance(leaf, self._tf.Tensor):
            return leaf
        array = leaf.numpy()
        # An array of no objects does not say that it is one of bytes.
        is_empty_text = leaf.dtype == self._tf.string and 0 in leaf.shape.as_list()
        return array.astype(bytes) if is_empty_text else array

    def _signature_of(self, inputs: object) -> object:
        try:
            specs = restore_specs(check_specs(self._specs_of(inputs), "signature"))
            # The client would refuse a named tuple where a plain one is listed.
            self._tf.nest.assert_same_structure(inputs, specs)
        except (TypeError, ValueError):
            return None
        return specs

    def _specs_of(self, nest: object) -> object:
        try:
            return self._tf.nest.map_structure(self._spec_of, nest)
        except InvalidArgument:
            return None

    def _spec_of(self, leaf: Any) -> object:
        tf = self._tf
        if leaf is None:
            return None
        if not isinstance(leaf, (tf.TensorSpec, tf.Tensor)) or leaf.shape.rank is None:
            raise InvalidArgument("a Spec needs a tensor of a known rank")
        shape = leaf.shape.as_list()
        if self._is_stacked and not shape:
            raise InvalidArgument("a scalar has no rows")
        if leaf.dtype == tf.string and not shape:
            return bytes
        dtype = bytes if leaf.dtype == tf.string else leaf.dtype.name
        return Spec(shape[self._is_stacked :], dtype)
