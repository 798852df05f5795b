"""Keeping torch layers in training mode out of a method.

Batch normalization there mixes the callers' rows and learns from them, and dropout gives each
caller a random answer.
"""

import contextlib
import contextvars
import functools
import inspect
import re
import sys
import time
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

from tensorferry._base.errors import FailedPrecondition, InvalidArgument
from tensorferry._server.reach import reachable

# Those of torch.nn.functional that take `training`.
_FUNCTIONS = re.compile(r"(feature_)?(alpha_)?dropout(\dd)?|batch_norm|rrelu")

# A function's variables may get other Modules, so the search for them is repeated.
_SEARCH_INTERVAL = 1.0  # In seconds, at least.
_SEARCH_SHARE = 0.002  # Of a handler's time, at most.

# The names of the layers that the running handler must not call as they are, by their ids.
_suspects: contextvars.ContextVar[dict[int, str]] = contextvars.ContextVar("suspects")


def refusing_training(handler: Callable[..., object], *, is_batched: bool) -> Callable[..., object]:
    """Raises if a layer of the handler trains. Otherwise the handler, which checks before each run.

    A function or a Module's method may be a training step, so it is checked only where calls share
    a batch.
    """
    module = _module_of(handler, follows_methods=is_batched)
    if module is None:
        return _Watcher(handler).run if is_batched else handler
    layers = _layers_with_modes(module)
    for name, layer in layers:
        if fault := _fault_of(name, layer, is_batched=is_batched):
            raise InvalidArgument(fault)
    if fault := _recorded_fault(module):
        raise InvalidArgument(fault)

    def checked(*args: object, **kwargs: object) -> object:
        for name, layer in layers:
            if layer.training:
                raise FailedPrecondition(_fault_of(name, layer, is_batched=is_batched))
        return handler(*args, **kwargs)

    return checked if layers else handler


class _Layer(NamedTuple):
    name: str
    reference: Callable[[], Any]
    always_mixes: bool


class _Watcher:
    """Fails a function's batch when it calls a layer that is in training mode.

    The function may set the mode itself, or leave that layer out. So the check is a hook, which is
    on a layer only during a batch that found it in that mode.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function
        self._next_search = 0.0
        self._has_searched = False
        self._known: MutableMapping[Any, list[_Layer]] = weakref.WeakKeyDictionary()
        self._layers: list[_Layer] = []

    def run(self, /, *args: object, **kwargs: object) -> object:
        if time.monotonic() >= self._next_search:
            self._search()
        if not self._layers:
            return self._function(*args, **kwargs)
        suspects = [
            (each.name, layer)
            for each in self._layers
            if (layer := each.reference()) is not None and (layer.training or each.always_mixes)
        ]
        if not suspects:
            return self._function(*args, **kwargs)
        with _hooked(suspects):
            result = self._function(*args, **kwargs)
        return _await_hooked(result, suspects) if inspect.iscoroutine(result) else result

    def _search(self) -> None:
        # torch may be halfway through its import.
        if (kind := getattr(sys.modules.get("torch.nn"), "Module", None)) is None:
            return
        start = time.thread_time()
        # torch cannot list the layers of a Module that has no hash.
        modules = [each for each in reachable(self._function, kind) if isinstance(each, Hashable)]
        cost = time.thread_time() - start
        for module in modules:
            if module in self._known:
                continue
            if fault := _recorded_fault(module):
                raise FailedPrecondition(fault)
            self._known[module] = [
                _Layer(name, weakref.ref(layer), _always_mixes(layer))
                for name, layer in _layers_with_modes(module)
            ]
        self._layers = [layer for module in modules for layer in self._known[module]]
        if self._has_searched:  # The first batch may load the model.
            self._next_search = time.monotonic() + max(_SEARCH_INTERVAL, cost / _SEARCH_SHARE)
        self._has_searched = True


@contextlib.contextmanager
def _hooked(suspects: Sequence[tuple[str, Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        names = {id(layer): name for name, layer in suspects}
        stack.callback(_suspects.reset, _suspects.set(names))
        for _, layer in suspects:
            if isinstance(layer, sys.modules["torch"].jit.ScriptModule):
                _refuse_suspect(layer, ())  # It takes no hooks.
            else:
                stack.enter_context(layer.register_forward_pre_hook(_refuse_suspect))
        yield


async def _await_hooked(coroutine: Awaitable[object], suspects: Sequence[Any]) -> object:
    with _hooked(suspects):
        return await coroutine


def _refuse_suspect(layer: Any, _inputs: object) -> None:
    name = _suspects.get({}).get(id(layer))
    if name is not None and (fault := _fault_of(name, layer, is_batched=True)):
        raise FailedPrecondition(fault)


def _layers_with_modes(module: Any) -> list[tuple[str, Any]]:
    return [(name, layer) for name, layer in module.named_modules() if _has_modes(layer)]


def _always_mixes(layer: Any) -> bool:
    return _is_kind(layer, "BatchNorm") and getattr(layer, "running_mean", 0) is None


def _fault_of(name: str, layer: Any, *, is_batched: bool) -> str:
    """Empty if it may run."""
    if layer.training:
        return (
            f"{_describe(name, layer)} is in training mode, where a caller's result depends on its "
            "batch or on chance; call eval() on the module, or bind with training=True"
        )
    if is_batched and _always_mixes(layer):
        return (
            f"{_describe(name, layer)} has no running statistics, so it mixes the callers' "
            "rows even after eval(); bind without batch_size, or with training=True"
        )
    return ""


def _recorded_fault(module: Any) -> str:
    for op, arguments in _recorded_ops(module):
        if _is_recorded_in_training(arguments):
            return (
                f"the module's {op} was recorded in training mode, where a caller's result depends "
                "on its batch or on chance; call eval() before tracing or exporting it, or bind "
                "with training=True"
            )
    return ""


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
    """Whether its `forward` runs something like `F.dropout(x, self.dropout, self.training)`."""
    children = dict(layer.named_children())
    return any(
        _FUNCTIONS.fullmatch(name) and name not in children and getattr(layer, name, 1) != 0
        for names in _names_in_methods(type(layer), "forward", set())
        if "training" in names
        for name in names
    )


def _names_in_methods(kind: type, method: str, seen: set[str]) -> Iterator[tuple[str, ...]]:
    """The names in the code of that method, and of each method that those lead to."""
    seen.add(method)
    function = inspect.getattr_static(kind, method, None)
    if inspect.isfunction(function) and inspect.isfunction(function := inspect.unwrap(function)):
        yield function.__code__.co_names
        for name in function.__code__.co_names:
            if name not in seen:
                yield from _names_in_methods(kind, name, seen)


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
