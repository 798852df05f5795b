"""Makes ONNX graphs fit for IREE."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from tensorferry._base.errors import InvalidArgument
from tensorferry.engines._engine import Graph

# IREE's importer knows many ops only from here on.
_MIN_OPSET = 17

Shape = tuple[int, ...]


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # onnx has no base class for its errors.
        raise InvalidArgument(" ".join(str(error).split())) from None


def prepare(graph: Graph) -> bytes:
    """A checked model with its weights and functions inside it, and only real inputs."""
    with _refusing():
        model = onnx.load_from_string(graph.data)
        if graph.path is not None:
            onnx.load_external_data_for_model(model, str(Path(graph.path).parent))
        model.graph.name = "main"
        # The checker wants ranks, so a graph without them is checked by `specialize`.
        if None not in (*graph.inputs.values(), *graph.outputs.values()):
            onnx.checker.check_model(model, full_check=True)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        if any(not opset.domain and opset.version < _MIN_OPSET for opset in model.opset_import):
            model = onnx.version_converter.convert_version(model, _MIN_OPSET)
        inputs = [value for value in model.graph.input if value.name in graph.inputs]
        del model.graph.input[:]
        model.graph.input.extend(inputs)
        data: bytes = model.SerializeToString()
        return data


def specialize(model: Any, shapes: Sequence[Shape]) -> Any:
    """The model for inputs of these shapes, with a type on every value.

    IREE never broadcasts an axis whose length it does not know. The model gains a last output: the
    number of integer divisions that would have trapped.
    """
    given = {value.name: shape for value, shape in zip(model.graph.input, shapes, strict=True)}
    for value in (*model.graph.input, *model.graph.output):
        if value.name in given:
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element, given[value.name]))
    del model.graph.value_info[:]
    with _refusing():
        model = _infer(model)
        _guard_divisions(model.graph)
        return _infer(model)


def _infer(model: Any) -> Any:
    return onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)


def _guard_divisions(graph: Any) -> None:
    values = (*graph.input, *graph.value_info, *graph.output)
    elements = {value.name: value.type.tensor_type.elem_type for value in values}
    elements |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    nodes: list[Any] = []

    def emit(op: str, *inputs: str, **attributes: Any) -> str:
        output = f"ferry.guard.{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def constant(number: int, dtype: Any) -> str:
        return emit("Constant", value=numpy_helper.from_array(np.array(number, dtype)))

    count = constant(0, np.int64)
    for node in graph.node:
        is_division = node.op_type in ("Div", "Mod") and not node.domain
        element = elements.get(node.input[1]) if is_division else None
        if element and (dtype := helper.tensor_dtype_to_np_dtype(element)).kind in "iu":
            dividend, divisor = node.input
            is_bad = emit("Equal", divisor, constant(0, dtype))
            if dtype.kind == "i" and dtype.itemsize >= 4:
                is_lowest = emit("Equal", dividend, constant(np.iinfo(dtype).min, dtype))
                overflows = emit("And", is_lowest, emit("Equal", divisor, constant(-1, dtype)))
                is_bad = emit("Or", is_bad, overflows)
            bad = emit("ReduceSum", emit("Cast", is_bad, to=onnx.TensorProto.INT64), keepdims=0)
            count = emit("Add", count, bad)
            node.input[1] = emit("Where", is_bad, constant(1, dtype), divisor)
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    graph.output.append(helper.make_tensor_value_info(count, onnx.TensorProto.INT64, ()))
