"""h2load as a gRPC client, and the grpcio servers that it loads."""

import re
import subprocess
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]

from bench.child import answer, orders
from bench.links import LOOPBACK, grpc_aio
from bench.work import Vector, WrongResult

SERVICE = "tensorflow.rpc.RpcService"
CONNECTIONS = 4
STREAMS = 16


def field(number: int, content: bytes) -> bytes:
    """A protobuf field of fewer than 128 bytes."""
    return bytes([number << 3 | 2, len(content)]) + content


def messages(work: Vector) -> tuple[bytes, bytes]:
    """TensorFlow RPC's request for an echo of one float32 vector, and the reply."""
    shape = field(2, bytes([1 << 3, work.length]))
    tensor = bytes([1 << 3, 1]) + field(2, shape) + field(4, work.requests(1)[0].tobytes())
    return field(1, b"work") + field(2, tensor), field(1, tensor)


def echo(request: bytes, context: object) -> bytes:
    """Parses nothing: the tensor is at a known place."""
    return b"\x0a" + request[7:]


def service(handler: Any) -> Any:
    method = grpc.unary_unary_rpc_method_handler(handler)
    return grpc.method_handlers_generic_handler(SERVICE, {"Call": method})


def serve_on_threads() -> None:
    grpc_aio.serve_on_threads(service(echo), f"{LOOPBACK}:0")


def serve_on_asyncio() -> None:
    async def handler(request: bytes, context: object) -> bytes:
        return echo(request, context)

    grpc_aio.serve_on_asyncio(service(handler), f"{LOOPBACK}:0")


def load(work: Vector, address: str, directory: Path) -> None:
    """For each order, runs h2load for about so many seconds, and answers the seconds a call.

    h2load reads neither replies nor trailers. So one reply is compared before each run, and then
    the bytes of all are counted, of which a failed call has none.
    """
    request, reply = messages(work)
    body = directory / "request"
    body.write_bytes(b"\0" + len(request).to_bytes(4, "big") + request)
    command = ["h2load", f"-c{CONNECTIONS}", f"-m{STREAMS}", f"-d{body}", "-Hte: trailers"]
    command += ["-Hcontent-type: application/grpc", f"http://{address}/{SERVICE}/Call"]

    def run(count: int) -> float:
        with grpc.insecure_channel(address) as channel:
            if channel.unary_unary(f"/{SERVICE}/Call")(request) != reply:
                raise WrongResult(f"{address} gave a wrong echo")
        report = subprocess.check_output([*command, f"-n{count}"], text=True)
        rate = re.search(r"finished in .*, ([\d.]+) req/s", report)
        data = f"({count * (5 + len(reply))}) data"
        if not rate or f"{count} succeeded" not in report or data not in report:
            raise WrongResult(f"some calls failed:\n{report}")
        return 1 / float(rate[1])

    call_seconds = run(1000)
    answer(None)
    for seconds in orders():
        call_seconds = run(max(round(seconds / call_seconds), CONNECTIONS * STREAMS))
        answer(call_seconds)
