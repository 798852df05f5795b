"""Makes ONNX graphs fit for IREE."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import external_data_helper, helper

from tensorferry._base.errors import InvalidArgument
from tensorferry.engines._engine import Graph
from tensorferry.engines._iree_guards import guard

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
            _load_external_data(model, Path(graph.path))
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


def _load_external_data(model: Any, path: Path) -> None:
    """onnx follows no symbolic link. This follows those that engine/onnx/external.c does."""
    folder = path.parent.resolve()
    allowed = [folder, path.resolve().parent]
    allowed += [
        above / "blobs"
        for above in folder.parents
        if "snapshots" in folder.parent.relative_to(above).parts
    ]
    for tensor in external_data_helper._get_all_tensors(model):
        if not external_data_helper.uses_external_data(tensor):
            continue
        entry = next(each for each in reversed(tensor.external_data) if each.key == "location")
        file = (folder / entry.value).resolve()
        if Path(entry.value).is_absolute() or not any(map(file.is_relative_to, allowed)):
            raise ValueError(f"the external data {entry.value!r} escapes the model's folder")
        entry.value = file.name
        external_data_helper.load_external_data_for_tensor(tensor, str(file.parent))
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def specialize(model: Any, shapes: Sequence[Shape]) -> Any:
    """The model for inputs of these shapes, with a type on every value.

    IREE never broadcasts an axis whose length it does not know. The model gains a last output,
    which `explain_failure` reads unless it is zero.
    """
    return _specialize(model, shapes)[0]


def explain_failure(model: Any, shapes: Sequence[Shape], failure: int) -> str:
    """What went wrong in a run of the model that `specialize` makes of the same arguments."""
    return _specialize(model, shapes)[1][failure - 1]


def _specialize(model: Any, shapes: Sequence[Shape]) -> tuple[Any, list[str]]:
    given = {value.name: shape for value, shape in zip(model.graph.input, shapes, strict=True)}
    for value in (*model.graph.input, *model.graph.output):
        if value.name in given:
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element, given[value.name]))
    del model.graph.value_info[:]
    with _refusing():
        model = _infer(model)
        messages = guard(model.graph)
        return _infer(model), messages


def _infer(model: Any) -> Any:
    return onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
