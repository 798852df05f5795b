"""Engines, which compile and run the ONNX graphs of an executor.

    ferry.Executor(engine=ferry.engines.OnnxRuntime("cuda"))

`OnnxRuntime` is the default and `Iree` a second. Derive from `Engine` to write another.
"""

from tensorferry import _public
from tensorferry.engines._engine import CancelToken, Engine, Graph
from tensorferry.engines._iree import Iree
from tensorferry.engines._onnxruntime import OnnxRuntime

__all__ = ["CancelToken", "Engine", "Graph", "Iree", "OnnxRuntime"]

_public.publish(__name__)
