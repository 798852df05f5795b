"""Blocking grpcio clients that speak a dialect, to our server or to one of grpcio that batches.

Every message is the same head and then its elements, so nothing here needs protobuf.
"""

import asyncio
import queue
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import grpc  # type: ignore[import-untyped]
import numpy as np

from bench.child import answer
from bench.links import Link, ours
from bench.links.grpc_aio import OPTIONS
from bench.links.grpcio import Batcher
from bench.work import Call, Floats, Vector

NAME = b"\x0a\x04work"


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, head: bytes, length: int = 0) -> bytes:
    """The start of a field that holds `head` and then `length` floats."""
    return bytes([number << 3 | 2]) + varint(len(head) + 4 * length) + head


@dataclass
class Dialect(Link[Vector]):
    is_ours: bool
    service: ClassVar[str]

    @abstractmethod
    def heads(self, work: Vector) -> tuple[bytes, bytes]:
        """Of a request, and of a reply."""

    @abstractmethod
    def method(self, reply_to: Callable[..., Any]) -> Any:
        """grpcio's handler, around a coroutine function that answers one request."""

    @abstractmethod
    def exchange(self, channel: Any) -> Callable[[bytes], bytes]:
        """A function from a request to its reply."""

    def serve(self, work: Vector, directory: Path) -> None:
        address = f"unix:{directory}/grpc"
        if self.is_ours:
            ours.serve(work, address=address)
        else:
            asyncio.run(self._serve_by_grpcio(work, address))

    async def _serve_by_grpcio(self, work: Vector, address: str) -> None:
        batcher = Batcher(work)
        request_head, reply_head = self.heads(work)

        async def reply_to(request: bytes, context: object = None) -> bytes:
            return reply_head + await batcher.submit(request[len(request_head) :])

        service = grpc.method_handlers_generic_handler(
            self.service, {"Call": self.method(reply_to)}
        )
        server = grpc.aio.server(handlers=[service], options=OPTIONS)
        server.add_insecure_port(address)
        await server.start()
        answer(address)
        await server.wait_for_termination()

    def connect(self, work: Vector, address: str) -> Call:
        # The channel closes when its last reference goes.
        self._channel = grpc.insecure_channel(address, OPTIONS)
        exchange = self.exchange(self._channel)
        request_head, reply_head = self.heads(work)

        def call(request: Floats) -> Floats:
            reply = exchange(request_head + request.tobytes())
            return np.frombuffer(reply, np.float32, offset=len(reply_head))

        return call


class Unary(Dialect):
    service = "tensorflow.rpc.RpcService"

    def heads(self, work: Vector) -> tuple[bytes, bytes]:
        def tensor(number: int, length: int) -> bytes:
            shape = field(2, field(2, b"\x08" + varint(length)))
            return field(number, b"\x08\x01" + shape + field(4, b"", length), length)

        return NAME + tensor(2, work.length), tensor(1, work.reply_length)

    def method(self, reply_to: Callable[..., Any]) -> Any:
        return grpc.unary_unary_rpc_method_handler(reply_to)

    def exchange(self, channel: Any) -> Callable[[bytes], bytes]:
        return channel.unary_unary(f"/{self.service}/Call", _registered_method=True)


class Stream(Dialect):
    service = "postman.RPC"

    def heads(self, work: Vector) -> tuple[bytes, bytes]:
        def nest(number: int, length: int) -> bytes:
            array = b"\x08\x06" + field(2, varint(length)) + field(3, b"", length)
            return field(number, field(1, array, length), length)

        return NAME + field(2, nest(2, work.length), work.length), nest(1, work.reply_length)

    def method(self, reply_to: Callable[..., Any]) -> Any:
        async def stream(requests: object, context: Any) -> None:
            while (request := await context.read()) is not grpc.aio.EOF:
                await context.write(await reply_to(request))

        return grpc.stream_stream_rpc_method_handler(stream)

    def exchange(self, channel: Any) -> Callable[[bytes], bytes]:
        requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        replies = channel.stream_stream(f"/{self.service}/Call")(iter(requests.get, None))

        def exchange(request: bytes) -> bytes:
            requests.put(request)
            return next(replies)

        return exchange
