"""A client's calls inside a traced function, which become steps."""

from typing import Any, NoReturn

from tensorferry import _native
from tensorferry._base.errors import InvalidArgument, NotFound
from tensorferry._graph import dispatch, tracing
from tensorferry._graph.lazy import LazyValue

# Asking what a server has or has done is not part of a computation.
_QUERIES = (_native.METHOD_METHODS, _native.METHOD_STATS, _native.METHOD_HISTOGRAMS)


class _Undeclared(LazyValue):
    """What a method without `returns=` gives: nothing that a computation could use."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _capture(self, trace: object = None) -> NoReturn:
        raise InvalidArgument(
            f"a computation cannot use the result of {self._name!r}, whose server does not say "
            "what it is; bind the method with returns="
        )

    __bool__ = __getitem__ = __iter__ = _tensor_spec = _capture


def record_call(
    channel: _native.Channel,
    name: str,
    values: tuple[object, ...],
    keywords: tuple[str, ...],
    timeout: float | None,
    waits: bool,
) -> object:
    """Returns NotImplemented for a call that is to be made now.

    `keywords` names the last of `values`, and may include the one that gave `timeout`.
    """
    trace = tracing.current()
    recorder = dispatch.this_thread.recorder
    if trace is None and recorder:
        recorder.note_escape(f"the call of {name!r}", values)
    if trace is None or name in _QUERIES:
        return NotImplemented
    if not waits or timeout is not None:
        raise InvalidArgument(
            f"a computation calls {name!r} plainly, with no submit, stream, aio or timeout: it "
            "waits for the result within its own deadline"
        )
    address = channel.origin.address
    methods = channel.call(_native.METHOD_METHODS, (), (), None)
    if name not in methods:
        raise NotFound(f"{address} has no method {name!r}; it has {sorted(methods)}")
    method = methods[name]
    if method["streams"] and method["returns"] is not None:
        raise InvalidArgument(
            f"a computation cannot call {name!r}: it streams, so its result has no fixed length"
        )
    args = _place_keywords(name, values, keywords, method["parameters"] or ())
    if method["signature"] is not None:
        args = trace.conform(args, tuple(method["signature"]), f"{name}: args")
    trace.clients[address] = channel.origin
    result = trace.step("call", {"address": address, "method": name}, args, method["returns"])
    if recorder:
        recorder.note_call(name, values, result)
    return _Undeclared(name) if method["returns"] is None else result


def _place_keywords(
    name: str, values: tuple[object, ...], keywords: tuple[str, ...], parameters: tuple[str, ...]
) -> Any:
    count = len(values) - len(keywords)
    named = dict(zip(keywords, values[count:], strict=True))
    if named.get("timeout", ...) is None:
        del named["timeout"]
    following = parameters[count : count + len(named)]
    if named.keys() != set(following):
        raise InvalidArgument(
            f"a computation passes arguments by position, and the keywords {list(named)} are not "
            f"the next of the parameters {list(parameters)} of {name!r}"
        )
    return (*values[:count], *(named[parameter] for parameter in following))
