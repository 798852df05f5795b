"""grpcio with raw bytes on one stream for each client, and a batching server."""

import asyncio
import queue
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]
import numpy as np

from bench.links import Link
from bench.links.grpc_aio import OPTIONS, serve_on_asyncio, service
from bench.work import Call, Floats, Vector


class Batcher:
    """Answers together the requests that arrive in one turn of the event loop."""

    def __init__(self, work: Vector) -> None:
        self._handler = work.handler()
        self._batch_size = work.batch_size or 1
        self._waiting: list[tuple[bytes, asyncio.Future[bytes]]] = []

    def submit(self, request: bytes) -> asyncio.Future[bytes]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush)
        reply = loop.create_future()
        self._waiting.append((request, reply))
        return reply

    async def stream(self, requests: object, context: Any) -> None:
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(await self.submit(request))

    def _flush(self) -> None:
        while batch := self._waiting[: self._batch_size]:
            del self._waiting[: self._batch_size]
            inputs = np.frombuffer(b"".join(request for request, _ in batch), np.float32)
            outputs = self._handler(inputs.reshape(len(batch), -1))
            for (_, reply), output in zip(batch, outputs, strict=True):
                reply.set_result(output.tobytes())


class Grpc(Link[Vector]):
    """An asyncio server, which is faster than a thread for each stream, on a Unix socket."""

    def serve(self, work: Vector, directory: Path) -> None:
        method = grpc.stream_stream_rpc_method_handler(Batcher(work).stream)
        serve_on_asyncio(service(method), f"unix:{directory}/grpc")

    def connect(self, work: Vector, address: str) -> Call:
        # The channel closes when its last reference goes.
        self._channel = grpc.insecure_channel(address, OPTIONS)
        requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        replies = self._channel.stream_stream("/bench/work")(iter(requests.get, None))

        def call(request: Floats) -> Floats:
            requests.put(request.tobytes())
            return np.frombuffer(next(replies), np.float32)

        return call
