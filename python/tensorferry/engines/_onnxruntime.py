"""The default engine, which is written in C."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from tensorferry import _native
from tensorferry._base.options import Size, check_size
from tensorferry.engines._engine import Adapter, Arrays, CancelToken, Engine, Graph


def find_library() -> str:
    """$FERRY_ONNXRUNTIME, or the wheel's library, found without import. "" is the loader's."""
    if chosen := os.environ.get("FERRY_ONNXRUNTIME"):
        return chosen
    package = importlib.util.find_spec("onnxruntime")
    folders = (package and package.submodule_search_locations) or ()
    found = (path for folder in folders for path in Path(folder).glob("capi/libonnxruntime.so*"))
    return str(next(found, ""))


class OnnxRuntime(Engine):
    """Runs graphs on ONNX Runtime, from C and without the GIL. It needs the "onnx" extra.

    The library is loaded by the first compile, which says what to install if that is missing.

    Args:
        provider: "cpu", or with onnxruntime-gpu installed "cuda", or "cuda:1" for another device.
        num_threads: The threads that one op may use. The first engine to compile sets it for the
            process. By default, one for each core.
        max_bytes: The host memory that runs may take together. By default, the executor's limit.
        library: The path of libonnxruntime.so. By default $FERRY_ONNXRUNTIME, or else the one in
            the installed wheel. A process uses the first that loads.
    """

    def __init__(
        self,
        provider: str = "cpu",
        *,
        num_threads: int | None = None,
        max_bytes: Size | None = None,
        library: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(provider, str):
            raise TypeError(f"provider must be a str, not {type(provider).__name__}")
        self._provider = provider
        self._library = os.fsencode(find_library() if library is None else library)
        self._num_threads = (
            0 if num_threads is None else _native.check_count(num_threads, "num_threads")
        )
        self._max_bytes = 0 if max_bytes is None else check_size(max_bytes, "max_bytes")
        self._native = self._make_native(0)

    def _make_native(self, default_max_bytes: int) -> _native.Engine:
        return _native.Engine.onnxruntime(
            self._library, self._provider, self._num_threads, self._max_bytes or default_max_bytes
        )

    def compile(self, graph: Graph) -> Any:
        return self._native.compile(graph.path or graph.data)

    def run(self, program: Any, inputs: Arrays, cancel: CancelToken) -> Arrays:
        outputs: Arrays = program.run(tuple(inputs), cancel)
        return outputs

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._provider!r})"


def native_engine(engine: Engine | None, max_bytes: int = 0) -> _native.Engine:
    """The library's engine for an `engine=` argument. Its last reference closes `engine`."""
    if engine is None:
        engine = OnnxRuntime()
    if not isinstance(engine, Engine):
        raise TypeError(f"engine must be a tensorferry.engines.Engine, not {engine!r}")
    # A subclass may have overridden anything.
    if type(engine) is OnnxRuntime:
        return engine._make_native(max_bytes)
    return _native.Engine.adapt(Adapter(engine))
