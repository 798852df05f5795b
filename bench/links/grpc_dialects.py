"""Blocking grpcio clients that speak a dialect, to our server or to one of grpcio that batches.

Every message is the same head and then its elements, so nothing here needs protobuf.
"""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import grpc  # type: ignore[import-untyped]
import numpy as np

from bench.links import Link, ours
from bench.links.grpc_common import (
    OPTIONS,
    Exchange,
    LoopBatcher,
    ThreadBatcher,
    open_stream,
    serve_on_asyncio,
    serve_on_threads,
    socket_in,
)
from bench.work import Call, Floats, Vector

NAME = b"\x0a\x04work"
THREADS = 16  # One for each client, which is faster than 4.


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, head: bytes, length: int = 0) -> bytes:
    """The start of a field that holds `head` and then `length` floats."""
    return bytes([number << 3 | 2]) + varint(len(head) + 4 * length) + head


@dataclass
class Dialect(Link[Vector]):
    is_ours: bool
    path: ClassVar[str]

    @staticmethod
    @abstractmethod
    def heads(work: Vector) -> tuple[bytes, bytes]:
        """Of a request, and of a reply."""

    @abstractmethod
    def serve_by_grpcio(self, work: Vector, address: str) -> None:
        """With the kind of server that is fastest for these calls."""

    @abstractmethod
    def exchange(self, channel: Any) -> Exchange:
        """Makes one call at a time on `channel`."""

    def serve(self, work: Vector, directory: Path) -> None:
        address = socket_in(directory)
        if self.is_ours:
            ours.serve(work, address=address)
        else:
            self.serve_by_grpcio(work, address)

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
    path = "/tensorflow.rpc.RpcService/Call"

    @staticmethod
    def heads(work: Vector) -> tuple[bytes, bytes]:
        def tensor(number: int, length: int) -> bytes:
            shape = field(2, field(2, b"\x08" + varint(length)))
            return field(number, b"\x08\x01" + shape + field(4, b"", length), length)

        return NAME + tensor(2, work.length), tensor(1, work.reply_length)

    def serve_by_grpcio(self, work: Vector, address: str) -> None:
        batcher = ThreadBatcher(work)
        request_head, reply_head = self.heads(work)
        method = grpc.unary_unary_rpc_method_handler(
            lambda request, context: reply_head + batcher.call(request[len(request_head) :])
        )
        serve_on_threads(self.path, method, address, THREADS)

    def exchange(self, channel: Any) -> Exchange:
        return channel.unary_unary(self.path, _registered_method=True)


class Stream(Dialect):
    path = "/postman.RPC/Call"

    @staticmethod
    def heads(work: Vector) -> tuple[bytes, bytes]:
        def nest(number: int, length: int) -> bytes:
            array = b"\x08\x06" + field(2, varint(length)) + field(3, b"", length)
            return field(number, field(1, array, length), length)

        return NAME + field(2, nest(2, work.length), work.length), nest(1, work.reply_length)

    def serve_by_grpcio(self, work: Vector, address: str) -> None:
        batcher = LoopBatcher(work)
        request_head, reply_head = self.heads(work)

        async def stream(requests: object, context: Any) -> None:
            while (request := await context.read()) is not grpc.aio.EOF:
                await context.write(reply_head + await batcher.submit(request[len(request_head) :]))

        serve_on_asyncio(self.path, grpc.stream_stream_rpc_method_handler(stream), address)

    def exchange(self, channel: Any) -> Exchange:
        return open_stream(channel, self.path)
