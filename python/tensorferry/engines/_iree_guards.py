"""Checks of divisors and indices, which IREE's code uses as they come, and repairs for NaN.

ONNX has no assertion. So a bad operand is replaced by a harmless one, and the graph reports that.
IREE also divides unsigned ints as signed ones, its Max and Min drop a NaN, and it takes `x == x`
for true.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_INT64 = onnx.TensorProto.INT64
_DIVIDING = ("Div", "Mod")
_EQUALITIES = ("Equal", "GreaterOrEqual", "LessOrEqual")
_EXTREMES = ("Max", "Min")
_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_GUARDED = (*_DIVIDING, *_EQUALITIES, *_EXTREMES, *_INDEXING)


def guard(graph: Any) -> list[str]:
    """Puts checks in a graph whose types have been inferred, and returns a message for each.

    The graph gains a last output: the number, from 1, of the first check that failed, or 0.
    """
    messages: list[str] = []
    graph.output.append(_scalar(_Rewriter(graph, "ferry.guard", messages, {}, {}).rewrite()))
    return messages


def _scalar(name: str) -> Any:
    return helper.make_tensor_value_info(name, _INT64, ())


def _attribute(node: Any, name: str) -> int:
    return next((int(each.i) for each in node.attribute if each.name == name), 0)


def _subgraphs(node: Any) -> list[Any]:
    return [each.g for each in node.attribute if each.HasField("g")]


def _may_need_check(graph: Any) -> bool:
    return any(
        node.op_type in _GUARDED or any(map(_may_need_check, _subgraphs(node)))
        for node in graph.node
    )


class _Rewriter:
    """Rewrites one graph, which sees the types and constants of those around it."""

    def __init__(
        self,
        graph: Any,
        prefix: str,
        messages: list[str],
        types: Mapping[str, Any],
        constants: Mapping[str, Any],
    ) -> None:
        self._graph = graph
        self._prefix = prefix
        self._messages = messages
        self._nodes: list[Any] = []
        self._constants = {**constants, **{tensor.name: tensor for tensor in graph.initializer}}
        self._types = dict(types)
        for value in (*graph.input, *graph.value_info, *graph.output):
            self._types[value.name] = value.type.tensor_type
        for tensor in graph.initializer:
            declared = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            self._types[tensor.name] = declared.tensor_type
        self._failure = self._constant(0)

    def rewrite(self, earlier: str | None = None) -> str:
        """Returns the name of the first failure's number. `earlier` names one from before."""
        if earlier:
            self._note(earlier)
        for node in self._graph.node:
            failure = None
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._constants[node.output[0]] = node.attribute[0].t
            elif node.op_type in _DIVIDING and not node.domain:
                self._guard_division(node)
            elif node.op_type in _INDEXING and not node.domain:
                self._guard_indices(node)
            elif node.op_type in _EQUALITIES and not node.domain:
                self._exclude_nans(node)
            elif node.op_type in _EXTREMES and not node.domain:
                self._keep_nans(node)
            elif any(map(_may_need_check, _subgraphs(node))):
                failure = self._guard_subgraphs(node)
            self._nodes.append(node)
            if failure:
                self._note(failure)
        del self._graph.node[:]
        self._graph.node.extend(self._nodes)
        return self._failure

    def _new_name(self) -> str:
        return f"{self._prefix}.{len(self._nodes)}"

    def _emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        output = self._new_name()
        self._nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def _constant(self, numbers: Any, dtype: Any = np.int64) -> str:
        return self._emit("Constant", value=numpy_helper.from_array(np.array(numbers, dtype)))

    def _note(self, failure: str) -> None:
        is_first = self._emit("Equal", self._failure, self._constant(0))
        self._failure = self._emit("Where", is_first, failure, self._failure)

    def _check(self, is_bad: str, message: str) -> None:
        self._messages.append(message)
        count = self._emit("ReduceSum", self._emit("Cast", is_bad, to=_INT64), keepdims=0)
        has_failed = self._emit("Greater", count, self._constant(0))
        number = self._constant(len(self._messages))
        self._note(self._emit("Where", has_failed, number, self._constant(0)))

    def _dtype(self, name: str) -> Any:
        element = self._types[name].elem_type if name in self._types else None
        return helper.tensor_dtype_to_np_dtype(element) if element else None

    def _has_top_bit(self, name: str, dtype: Any) -> str:
        signed = np.dtype(f"i{dtype.itemsize}")
        cast = self._emit("Cast", name, to=helper.np_dtype_to_tensor_dtype(signed))
        return self._emit("Less", cast, self._constant(0, signed))

    def _is_float(self, name: str) -> bool:
        dtype = self._dtype(name)
        return dtype is not None and dtype.kind not in "biuO"

    def _exclude_nans(self, node: Any) -> None:
        if self._is_float(node.input[0]):
            is_number = self._emit("Not", self._emit("IsNaN", node.input[0]))
            node.input[:] = [self._emit(node.op_type, *node.input), is_number]
            node.op_type = "And"

    def _keep_nans(self, node: Any) -> None:
        """Puts a NaN in all operands wherever one has it."""
        if not self._is_float(node.output[0]):
            return
        has_nan = self._emit("IsNaN", node.input[0])
        for name in node.input[1:]:
            has_nan = self._emit("Or", has_nan, self._emit("IsNaN", name))
        nan = self._constant(np.nan, self._dtype(node.output[0]))
        node.input[:] = [self._emit("Where", has_nan, nan, name) for name in node.input]

    def _guard_division(self, node: Any) -> None:
        dividend, divisor = node.input
        dtype = self._dtype(divisor)
        if dtype is None or dtype.kind not in "iu":
            return
        if dtype.kind == "u":
            for operand in dividend, divisor:
                self._check(
                    self._has_top_bit(operand, dtype),
                    f"IREE cannot divide with a {dtype} of 2**{8 * dtype.itemsize - 1} or more",
                )
        is_bad = self._emit("Equal", divisor, self._constant(0, dtype))
        if dtype.kind == "i" and dtype.itemsize >= 4:
            is_lowest = self._emit("Equal", dividend, self._constant(np.iinfo(dtype).min, dtype))
            is_minus_one = self._emit("Equal", divisor, self._constant(-1, dtype))
            is_bad = self._emit("Or", is_bad, self._emit("And", is_lowest, is_minus_one))
        self._check(is_bad, "integer division by zero, or of the lowest integer by -1")
        node.input[1] = self._emit("Where", is_bad, self._constant(1, dtype), divisor)

    def _shape(self, name: str) -> list[int | None]:
        """Empty if its rank is not known."""
        dims = self._types[name].shape.dim if name in self._types else ()
        return [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]

    def _guard_indices(self, node: Any) -> None:
        data, indices = node.input[:2]
        axes: Any = _attribute(node, "axis")
        if node.op_type.endswith("ND"):
            count = (self._shape(indices) or [None])[-1]
            if count is None:
                raise ValueError(f"IREE needs the last length of the indices of {node.op_type}")
            axes = _attribute(node, "batch_dims") + np.arange(count)
        shape = self._shape(data)
        lengths: Any = np.take(np.array(shape, object), axes) if shape else None
        if None in np.ravel(lengths):
            limit = self._emit("Gather", self._emit("Shape", data), self._constant(axes))
        elif indices in self._constants and _are_within(self._constants[indices], lengths):
            return  # Shapes are computed this way, and must stay known.
        else:
            limit = self._constant(lengths)
        indices = self._emit("Cast", indices, to=_INT64)
        is_low = self._emit("Less", indices, self._emit("Sub", self._constant(0), limit))
        is_bad = self._emit("Or", is_low, self._emit("GreaterOrEqual", indices, limit))
        self._check(is_bad, f"an index is out of bounds in the {node.op_type} node {node.name!r}")
        is_negative = self._emit("Less", indices, self._constant(0))
        indices = self._emit("Where", is_negative, self._emit("Add", indices, limit), indices)
        node.input[1] = self._emit("Where", is_bad, self._constant(0), indices)

    def _guard_subgraphs(self, node: Any) -> str:
        """Gives the node another output, a failure's number, and returns its name."""
        if node.op_type not in ("If", "Loop"):
            raise ValueError(f"IREE cannot check divisions and indices inside {node.op_type}")
        is_loop = node.op_type == "Loop"
        place = len(node.input) - 2 if is_loop else len(node.output)  # After a loop's variables.
        if is_loop:
            node.input.append(self._constant(0))
        name = self._new_name()
        for index, graph in enumerate(_subgraphs(node)):
            prefix = f"{name}.{index}"
            inner = _Rewriter(graph, prefix, self._messages, self._types, self._constants)
            if is_loop:
                graph.input.append(_scalar(prefix))
            failure = inner.rewrite(prefix if is_loop else None)
            graph.output.insert(place + is_loop, _scalar(failure))
        node.output.insert(place, name)
        return name


def _are_within(tensor: Any, lengths: Any) -> bool:
    indices = numpy_helper.to_array(tensor)
    return bool(np.all((-lengths <= indices) & (indices < lengths)))
