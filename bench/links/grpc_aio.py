"""grpcio's two servers, and grpc.aio clients that echo raw bytes, each off the faster one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]
import numpy as np

from bench.child import answer
from bench.links import AsyncLink
from bench.work import AsyncCall, Floats, Vector

# Statistics and retries cost every call some time.
OPTIONS = (("grpc.enable_channelz", 0), ("grpc.enable_retries", 0))
THREADS = 4  # Faster than 1 or 64.


def service(method: Any) -> Any:
    return grpc.method_handlers_generic_handler("bench", {"work": method})


def listen(server: Any, address: str) -> str:
    """Returns the address with the port that was chosen for port 0."""
    port = server.add_insecure_port(address)
    return f"{address[:-2]}:{port}" if address.endswith(":0") else address


def serve_on_threads(handlers: Any, address: str) -> None:
    server = grpc.server(ThreadPoolExecutor(THREADS), [handlers], options=OPTIONS)
    address = listen(server, address)
    server.start()
    answer(address)
    server.wait_for_termination()


def serve_on_asyncio(handlers: Any, address: str) -> None:
    async def run() -> None:
        server = grpc.aio.server(handlers=[handlers], options=OPTIONS)
        bound = listen(server, address)
        await server.start()
        answer(bound)
        await server.wait_for_termination()

    asyncio.run(run())


class GrpcAio(AsyncLink[Vector]):
    def open_channel(self, address: str) -> Any:
        # The channel closes when its last reference goes.
        self._channel = grpc.aio.insecure_channel(address, OPTIONS)
        return self._channel


class GrpcUnary(GrpcAio):
    """Unary calls to a threaded server, which answers them faster than an asyncio one."""

    def serve(self, work: Vector, directory: Path) -> None:
        method = grpc.unary_unary_rpc_method_handler(lambda request, context: request)
        serve_on_threads(service(method), f"unix:{directory}/grpc")

    def callers(self, work: Vector, address: str, count: int) -> list[AsyncCall]:
        method = self.open_channel(address).unary_unary("/bench/work")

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
        serve_on_asyncio(service(method), f"unix:{directory}/grpc")

    def callers(self, work: Vector, address: str, count: int) -> list[AsyncCall]:
        method = self.open_channel(address).stream_stream("/bench/work")

        def caller(stream: Any) -> AsyncCall:
            async def call(request: Floats) -> Floats:
                await stream.write(request.tobytes())
                return np.frombuffer(await stream.read(), np.float32)

            return call

        return [caller(method()) for _ in range(count)]
