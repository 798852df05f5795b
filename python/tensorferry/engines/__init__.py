"""Engines, which compile and run the ONNX graphs of an executor.

    ferry.Executor(engine=ferry.engines.OnnxRuntime("cuda"))

`OnnxRuntime` is the default and `Iree` a second. Derive from `Engine` to write another.
"""

from tensorferry._base.public import publish as _publish
from tensorferry.engines._engine import CancelToken, Engine, Graph
from tensorferry.engines._iree import Iree
from tensorferry.engines._onnxruntime import OnnxRuntime

__all__ = ["CancelToken", "Engine", "Graph", "Iree", "OnnxRuntime"]

_publish(__name__)
