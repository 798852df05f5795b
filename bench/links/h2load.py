"""h2load as a gRPC client, and the grpcio servers that it loads."""

import re
import subprocess
from pathlib import Path

import grpc  # type: ignore[import-untyped]

from bench.child import answer, orders
from bench.links import LOOPBACK, grpc_common
from bench.links.grpc_dialects import Unary
from bench.work import Vector, WrongResult

CONNECTIONS = 4
STREAMS = 16


def messages(work: Vector) -> tuple[bytes, bytes]:
    """TensorFlow RPC's request for an echo of one float32 vector, and the reply."""
    request_head, reply_head = Unary.heads(work)
    elements = work.requests(1)[0].tobytes()
    return request_head + elements, reply_head + elements


def echo(request: bytes, context: object) -> bytes:
    """Parses nothing: the tensor is at a known place."""
    return b"\x0a" + request[7:]


def serve_on_threads() -> None:
    method = grpc.unary_unary_rpc_method_handler(echo)
    grpc_common.serve_on_threads(Unary.path, method, f"{LOOPBACK}:0")


def serve_on_asyncio() -> None:
    async def handler(request: bytes, context: object) -> bytes:
        return echo(request, context)

    method = grpc.unary_unary_rpc_method_handler(handler)
    grpc_common.serve_on_asyncio(Unary.path, method, f"{LOOPBACK}:0")


def load(work: Vector, address: str, directory: Path) -> None:
    """For each order, runs h2load for about so many seconds, and answers the seconds a call.

    h2load reads neither replies nor trailers. So one reply is compared before each run, and then
    the bytes of all are counted, of which a failed call has none.
    """
    request, reply = messages(work)
    body = directory / "request"
    body.write_bytes(b"\0" + len(request).to_bytes(4, "big") + request)
    command = ["h2load", f"-c{CONNECTIONS}", f"-m{STREAMS}", f"-d{body}", "-Hte: trailers"]
    command += ["-Hcontent-type: application/grpc", f"http://{address}{Unary.path}"]

    def run(count: int) -> float:
        with grpc.insecure_channel(address) as channel:
            if channel.unary_unary(Unary.path)(request) != reply:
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
