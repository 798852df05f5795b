"""tensorferry, with its default settings."""

from dataclasses import dataclass
from pathlib import Path

import tensorferry as ferry
from bench.child import answer
from bench.links import LOOPBACK, Link
from bench.processes import BenchError
from bench.work import Call, Work


def connect(address: str, *, tcp: bool = False) -> ferry.Client:
    """A connected client, which is known to use the link that is meant."""
    client = ferry.Client(address, shared_memory=not tcp)
    client.connect()
    expected = "tcp" if tcp else "shm"
    if client.transport != expected:
        raise BenchError(f"the client uses {client.transport}, not {expected}")
    return client


@dataclass(frozen=True)
class Ferry(Link[Work]):
    tcp: bool = False

    def serve(self, work: Work, directory: Path) -> None:
        with ferry.Server(f"{LOOPBACK}:0") as server:
            server.bind("work", work.handler(), batch_size=work.batch_size)
            server.start()
            answer(server.address)
            server.wait()

    def connect(self, work: Work, address: str) -> Call:
        return connect(address, tcp=self.tcp)["work"]
