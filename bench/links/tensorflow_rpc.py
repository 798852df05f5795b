"""TensorFlow's own RPC client and server. They run in TensorFlow's environment."""

import os
import signal
from pathlib import Path
from typing import Any

from bench.child import answer
from bench.links import Link
from bench.work import Call, Vector

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


class TensorFlowRpc(Link[Vector]):
    """On a Unix socket. `get_value` raises errors itself, and takes fewer ops than `_blocking`."""

    def serve(self, work: Vector, directory: Path) -> None:
        import tensorflow as tf

        address = f"unix:{directory}/grpc"
        server = tf.distribute.experimental.rpc.Server.create("grpc", address)
        signature = [tf.TensorSpec([work.length], tf.float32)]
        server.register("work", tf.function(work.handler(), input_signature=signature))
        server.start()
        answer(address)
        signal.pause()

    def connect(self, work: Vector, address: str) -> Call:
        import tensorflow as tf

        client = tf.distribute.experimental.rpc.Client.create("grpc", address)
        return lambda request: client.work(request).get_value()

    def convert(self, request: Any) -> Any:
        import tensorflow as tf

        return tf.constant(request)
