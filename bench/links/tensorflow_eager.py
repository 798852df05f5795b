"""TensorFlow's remote eager execution. Its processes run in TensorFlow's own environment."""

import importlib
import os
import socket
from pathlib import Path
from typing import Any

from bench.child import answer
from bench.links import LOOPBACK, Link
from bench.processes import BenchError
from bench.work import Call, Vector

WORKER = "/job:worker/replica:0/task:0/device:CPU:0"


class TensorFlowEager(Link[Vector]):
    """Adds 1 to a tensor that is on the worker, and fetches the sum.

    Its fastest settings: asynchronous, with requests streamed, one thread in each pool, and the
    generated op in place of the operator.
    """

    def _import(self) -> Any:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
        os.environ["TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE"] = "true"
        tf = importlib.import_module("tensorflow")
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.config.threading.set_intra_op_parallelism_threads(1)
        return tf

    def serve(self, work: Vector, directory: Path) -> None:
        tf = self._import()
        with socket.create_server((LOOPBACK, 0)) as vacant:
            address = f"{LOOPBACK}:{vacant.getsockname()[1]}"
        server = tf.distribute.Server({"worker": [address]}, protocol="grpc")
        answer(address)
        server.join()

    def connect(self, work: Vector, address: str) -> Call:
        self._tf = tf = self._import()
        tf.config.experimental_connect_to_host(address)
        tf.config.experimental.set_synchronous_execution(False)
        self._scope = tf.device(WORKER)
        self._scope.__enter__()
        one = tf.identity(1.0)
        if (one + one).backing_device != WORKER:
            raise BenchError(f"TensorFlow adds on {(one + one).backing_device}")
        add = importlib.import_module("tensorflow.python.ops.gen_math_ops").add_v2
        return lambda tensor: add(tensor, one).numpy()

    def convert(self, request: Any) -> Any:
        return self._tf.identity(request)
