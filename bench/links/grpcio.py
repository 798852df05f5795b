"""grpcio with raw bytes on one stream for each client, and a batching server."""

from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]
import numpy as np

from bench.links import Link
from bench.links.grpc_common import (
    OPTIONS,
    RAW,
    LoopBatcher,
    open_stream,
    serve_on_asyncio,
    socket_in,
)
from bench.work import Call, Vector


class Grpc(Link[Vector]):
    """An asyncio server, which is faster than a thread for each stream, on a Unix socket."""

    def serve(self, work: Vector, directory: Path) -> None:
        batcher = LoopBatcher(work)

        async def stream(requests: object, context: Any) -> None:
            while (request := await context.read()) is not grpc.aio.EOF:
                await context.write(await batcher.submit(request))

        method = grpc.stream_stream_rpc_method_handler(stream)
        serve_on_asyncio(RAW, method, socket_in(directory))

    def connect(self, work: Vector, address: str) -> Call:
        # The channel closes when its last reference goes.
        self._channel = grpc.insecure_channel(address, OPTIONS)
        exchange = open_stream(self._channel, RAW)
        return lambda request: np.frombuffer(exchange(request.tobytes()), np.float32)
