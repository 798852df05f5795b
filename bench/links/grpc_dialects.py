"""Blocking grpcio clients that speak a dialect, to our server or to one of grpcio that batches.

Every message is the same head and then its elements, so nothing here needs protobuf.
"""

import asyncio
import queue
import threading
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
THREADS = 16  # One for each client, which is faster than 4.


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, head: bytes, length: int = 0) -> bytes:
    """The start of a field that holds `head` and then `length` floats."""
    return bytes([number << 3 | 2]) + varint(len(head) + 4 * length) + head


class ThreadBatcher:
    """The thread whose turn has come answers all that wait."""

    def __init__(self, work: Vector) -> None:
        self._handler = work.handler()
        self._turn = threading.Lock()
        self._waiting: list[list[bytes]] = []  # Each has a request, and then also its reply.

    def call(self, request: bytes) -> bytes:
        slot = [request]
        self._waiting.append(slot)
        with self._turn:
            if len(slot) == 1:
                batch = self._waiting[:]
                del self._waiting[: len(batch)]
                inputs = np.frombuffer(b"".join(each[0] for each in batch), np.float32)
                outputs = self._handler(inputs.reshape(len(batch), -1))
                for each, output in zip(batch, outputs, strict=True):
                    each.append(output.tobytes())
        return slot[1]


@dataclass
class Dialect(Link[Vector]):
    is_ours: bool
    service: ClassVar[str]

    @abstractmethod
    def heads(self, work: Vector) -> tuple[bytes, bytes]:
        """Of a request, and of a reply."""

    @abstractmethod
    def serve_by_grpcio(self, work: Vector, address: str) -> None:
        """With the kind of server that is fastest for these calls."""

    @abstractmethod
    def exchange(self, channel: Any) -> Callable[[bytes], bytes]:
        """A function from a request to its reply."""

    def serve(self, work: Vector, directory: Path) -> None:
        address = f"unix:{directory}/grpc"
        if self.is_ours:
            ours.serve(work, address=address)
        else:
            self.serve_by_grpcio(work, address)

    def handlers(self, method: Any) -> list[Any]:
        return [grpc.method_handlers_generic_handler(self.service, {"Call": method})]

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

    def serve_by_grpcio(self, work: Vector, address: str) -> None:
        batcher = ThreadBatcher(work)
        request_head, reply_head = self.heads(work)
        method = grpc.unary_unary_rpc_method_handler(
            lambda request, context: reply_head + batcher.call(request[len(request_head) :])
        )
        server = grpc.server(ThreadPoolExecutor(THREADS), self.handlers(method), options=OPTIONS)
        server.add_insecure_port(address)
        server.start()
        answer(address)
        server.wait_for_termination()

    def exchange(self, channel: Any) -> Callable[[bytes], bytes]:
        return channel.unary_unary(f"/{self.service}/Call", _registered_method=True)


class Stream(Dialect):
    service = "postman.RPC"

    def heads(self, work: Vector) -> tuple[bytes, bytes]:
        def nest(number: int, length: int) -> bytes:
            array = b"\x08\x06" + field(2, varint(length)) + field(3, b"", length)
            return field(number, field(1, array, length), length)

        return NAME + field(2, nest(2, work.length), work.length), nest(1, work.reply_length)

    def serve_by_grpcio(self, work: Vector, address: str) -> None:
        batcher = Batcher(work)
        request_head, reply_head = self.heads(work)

        async def stream(requests: object, context: Any) -> None:
            while (request := await context.read()) is not grpc.aio.EOF:
                await context.write(reply_head + await batcher.submit(request[len(request_head) :]))

        async def run() -> None:
            method = grpc.stream_stream_rpc_method_handler(stream)
            server = grpc.aio.server(handlers=self.handlers(method), options=OPTIONS)
            server.add_insecure_port(address)
            await server.start()
            answer(address)
            await server.wait_for_termination()

        asyncio.run(run())

    def exchange(self, channel: Any) -> Callable[[bytes], bytes]:
        requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        replies = channel.stream_stream(f"/{self.service}/Call")(iter(requests.get, None))

        def exchange(request: bytes) -> bytes:
            requests.put(request)
            return next(replies)

        return exchange
