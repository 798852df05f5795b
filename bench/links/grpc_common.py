"""What the links on grpcio share: its two servers, batching for each, and a blocking stream."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]
import numpy as np

from bench.child import answer
from bench.work import Vector

# Statistics and retries cost every call some time.
OPTIONS = (("grpc.enable_channelz", 0), ("grpc.enable_retries", 0))
THREADS = 4  # For an echo, faster than 1 or 64.
RAW = "/bench/work"  # The method whose messages are nothing but their elements.

Exchange = Callable[[bytes], bytes]  # From a request to its reply.


def socket_in(directory: Path) -> str:
    return f"unix:{directory}/grpc"


def handlers(path: str, method: Any) -> list[Any]:
    _, service, name = path.split("/")
    return [grpc.method_handlers_generic_handler(service, {name: method})]


def listen(server: Any, address: str) -> str:
    """Returns the address with the port that was chosen for port 0."""
    port = server.add_insecure_port(address)
    return f"{address[:-2]}:{port}" if address.endswith(":0") else address


def serve_on_threads(path: str, method: Any, address: str, threads: int = THREADS) -> None:
    server = grpc.server(ThreadPoolExecutor(threads), handlers(path, method), options=OPTIONS)
    address = listen(server, address)
    server.start()
    answer(address)
    server.wait_for_termination()


def serve_on_asyncio(path: str, method: Any, address: str) -> None:
    async def run() -> None:
        server = grpc.aio.server(handlers=handlers(path, method), options=OPTIONS)
        bound = listen(server, address)
        await server.start()
        answer(bound)
        await server.wait_for_termination()

    asyncio.run(run())


def open_stream(channel: Any, path: str) -> Exchange:
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    replies = channel.stream_stream(path)(iter(requests.get, None))

    def exchange(request: bytes) -> bytes:
        requests.put(request)
        return next(replies)

    return exchange


def run_batch(handler: Callable[[Any], Any], requests: list[bytes]) -> Any:
    """A row of results for each request."""
    return handler(np.frombuffer(b"".join(requests), np.float32).reshape(len(requests), -1))


class LoopBatcher:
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

    def _flush(self) -> None:
        while batch := self._waiting[: self._batch_size]:
            del self._waiting[: self._batch_size]
            outputs = run_batch(self._handler, [request for request, _ in batch])
            for (_, reply), output in zip(batch, outputs, strict=True):
                reply.set_result(output.tobytes())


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
                outputs = run_batch(self._handler, [each[0] for each in batch])
                for each, output in zip(batch, outputs, strict=True):
                    each.append(output.tobytes())
        return slot[1]
