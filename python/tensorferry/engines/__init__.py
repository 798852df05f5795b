"""Engines, which compile and run the ONNX graphs of an executor.

    ferry.Executor(engine=ferry.engines.OnnxRuntime("cuda"))

`OnnxRuntime` is the default and `Iree` a second. Derive from `Engine` to write another.
"""

from tensorferry.engines._engine import CancelToken, Engine, Graph
from tensorferry.engines._iree import Iree
from tensorferry.engines._onnxruntime import OnnxRuntime
from tensorferry.engines._onnxruntime import native_engine as _native_engine  # noqa: F401

__all__ = ["CancelToken", "Engine", "Graph", "Iree", "OnnxRuntime"]

for _name in __all__:
    globals()[_name].__module__ = __name__
