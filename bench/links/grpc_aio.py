"""grpc.aio clients that echo raw bytes, each off the faster of grpcio's two servers."""

from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]
import numpy as np

from bench.links import AsyncLink
from bench.links.grpc_common import OPTIONS, RAW, serve_on_asyncio, serve_on_threads, socket_in
from bench.work import AsyncCall, Floats, Vector


class GrpcAio(AsyncLink[Vector]):
    def open_channel(self, address: str) -> Any:
        # The channel closes when its last reference goes.
        self._channel = grpc.aio.insecure_channel(address, OPTIONS)
        return self._channel


class GrpcUnary(GrpcAio):
    """Unary calls to a threaded server, which answers them faster than an asyncio one."""

    def serve(self, work: Vector, directory: Path) -> None:
        method = grpc.unary_unary_rpc_method_handler(lambda request, context: request)
        serve_on_threads(RAW, method, socket_in(directory))

    def callers(self, work: Vector, address: str, count: int) -> list[AsyncCall]:
        method = self.open_channel(address).unary_unary(RAW)

        async def call(request: Floats) -> Floats:
            return np.frombuffer(await method(request.tobytes()), np.float32)

        return [call] * count


class GrpcStreams(GrpcAio):
    """A stream for each task, to an asyncio server. One shared stream, or threads, are slower."""

    def serve(self, work: Vector, directory: Path) -> None:
        async def echo(requests: object, context: Any) -> None:
            while (request := await context.read()) is not grpc.aio.EOF:
                await context.write(request)

        method = grpc.stream_stream_rpc_method_handler(echo)
        serve_on_asyncio(RAW, method, socket_in(directory))

    def callers(self, work: Vector, address: str, count: int) -> list[AsyncCall]:
        method = self.open_channel(address).stream_stream(RAW)

        def caller(stream: Any) -> AsyncCall:
            async def call(request: Floats) -> Floats:
                await stream.write(request.tobytes())
                return np.frombuffer(await stream.read(), np.float32)

            return call

        return [caller(method()) for _ in range(count)]
