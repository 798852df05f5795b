"""Keeping torch layers in training mode out of a method.

Batch normalization there mixes the callers' rows and learns from them, and dropout gives each
caller a random answer.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tensorferry._base.errors import FailedPrecondition, InvalidArgument

# Those of torch.nn.functional that take `training`.
_FUNCTIONS = re.compile(r"(feature_)?(alpha_)?dropout(\dd)?|batch_norm|rrelu")


def refusing_training(handler: Callable[..., object], *, is_batched: bool) -> Callable[..., object]:
    """Raises if a layer of the handler trains. Otherwise the handler, which checks before each run.

    A Module's method may be a training step, so it is checked only where calls share a batch.
    """
    module = _module_of(handler, follows_methods=is_batched)
    if module is None:
        return handler
    layers = [(name, layer) for name, layer in module.named_modules() if _has_modes(layer)]
    for name, layer in layers:
        if layer.training:
            raise InvalidArgument(_describe_training(name, layer))
        if (
            is_batched
            and _is_kind(layer, "BatchNorm")
            and getattr(layer, "running_mean", 0) is None
        ):
            raise InvalidArgument(
                f"{_describe(name, layer)} has no running statistics, so it mixes the callers' "
                "rows even after eval(); bind without batch_size, or with training=True"
            )
    for op, arguments in _recorded_ops(module):
        if _is_recorded_in_training(arguments):
            raise InvalidArgument(
                f"the module's {op} was recorded in training mode, where a caller's result depends "
                "on its batch or on chance; call eval() before tracing or exporting it, or bind "
                "with training=True"
            )

    def checked(*args: object, **kwargs: object) -> object:
        for name, layer in layers:
            if layer.training:
                raise FailedPrecondition(_describe_training(name, layer))
        return handler(*args, **kwargs)

    return checked if layers else handler


def _module_of(handler: Any, *, follows_methods: bool) -> Any:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if follows_methods or getattr(handler, "__name__", "") == "forward":
        handler = getattr(handler, "__self__", handler)
    torch = sys.modules.get("torch")
    return handler if torch and isinstance(handler, torch.nn.Module) else None


def _is_kind(layer: Any, kind: str) -> bool:
    """By name, since TorchScript keeps nothing else of a layer's class."""
    bases = (base.__name__ for base in type(layer).__mro__ if base.__module__.startswith("torch."))
    return any(kind in name for name in (*bases, getattr(layer, "original_name", "")))


def _has_modes(layer: Any) -> bool:
    if _is_kind(layer, "Dropout"):
        return bool(getattr(layer, "p", True))
    if _is_kind(layer, "InstanceNorm"):
        return getattr(layer, "running_mean", None) is not None
    if any(_is_kind(layer, kind) for kind in ("MultiheadAttention", "RNN", "LSTM", "GRU")):
        return bool(getattr(layer, "dropout", False)) and getattr(layer, "num_layers", 2) > 1
    return _is_kind(layer, "BatchNorm") or _is_kind(layer, "RReLU") or _passes_on_mode(layer)


def _passes_on_mode(layer: Any) -> bool:
    """Whether its `forward` has something like `F.dropout(x, self.dropout, self.training)`."""
    forward = inspect.unwrap(inspect.getattr_static(type(layer), "forward"))
    names = forward.__code__.co_names if inspect.isfunction(forward) else ()
    children = dict(layer.named_children())
    return "training" in names and any(
        _FUNCTIONS.fullmatch(name) and name not in children and getattr(layer, name, 1) != 0
        for name in names
    )


def _recorded_ops(module: Any) -> Iterator[tuple[str, dict[str, object]]]:
    """The ops in the graphs of TorchScript and `torch.export`, with their arguments by name."""
    torch = sys.modules["torch"]
    if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "forward"):
        for node in module.inlined_graph.nodes():
            if node.kind().startswith("aten::") and "train" in node.schema():
                names = (each.name for each in torch._C.parse_schema(node.schema()).arguments)
                values = (
                    each.toIValue() if each.node().kind() == "prim::Constant" else each
                    for each in node.inputs()
                )
                yield node.kind(), dict(zip(names, values, strict=False))
        return
    if isinstance(module, torch.fx.GraphModule):
        for node in module.graph.nodes:
            if schema := getattr(node.target, "_schema", None):
                names = (each.name for each in schema.arguments)
                yield schema.name, dict(zip(names, node.args, strict=False), **node.kwargs)
    for child in module.children():
        yield from _recorded_ops(child)


def _is_recorded_in_training(arguments: dict[str, object]) -> bool:
    """A graph keeps the mode as a constant, which `eval()` does not change."""
    if arguments.get("train", arguments.get("training")) is not True:
        return False
    rate = arguments.get("p", arguments.get("dropout"))
    return bool(rate) or arguments.get("running_mean") is not None


def _describe(name: str, layer: Any) -> str:
    kind = getattr(layer, "original_name", type(layer).__name__)
    return f"the layer {name!r} ({kind})" if name else f"the {kind}"


def _describe_training(name: str, layer: Any) -> str:
    return (
        f"{_describe(name, layer)} is in training mode, where a caller's result depends on its "
        "batch or on chance; call eval() on the module, or bind with training=True"
    )
