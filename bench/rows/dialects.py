"""The speed that gRPC clients get from tensorferry, beside the servers that they came with."""

from pathlib import Path

import tensorferry as ferry
from bench import loads
from bench.links import ours
from bench.links.grpc_dialects import Stream, Unary
from bench.links.tensorflow_rpc import TensorFlowRpc
from bench.processes import Team, find_peer_python
from bench.race import CALLS_A_SECOND, MICROSECONDS, Peer, race
from bench.results import Figure, Run
from bench.sides import Sample, crowd, ready
from bench.work import Mlp, Vector

SMALL = Vector(16)


def serve_with_specs(work: Vector, directory: Path) -> None:
    spec = ferry.Spec((work.length,), "float32")
    ours.serve(work, address=f"unix:{directory}/grpc", signature=(spec,), returns=spec)


def tensorflow(run: Run) -> list[Figure]:
    """TensorFlow's RPC client, in eager mode, echoes a float32[16] over a Unix socket: off a Python
    handler, or off a `tf.function` in TensorFlow's own server. Most of the time is the client's."""
    python = find_peer_python("tensorflow")
    link = TensorFlowRpc()

    def call(team: Team, address: str) -> Sample:
        return ready(team.spawn_in(python, loads.time_calls, link, SMALL, address, 8))

    def served(team: Team) -> Sample:
        return call(team, team.spawn(serve_with_specs, SMALL, team.directory).receive())

    def stock(team: Team) -> Sample:
        return call(team, team.spawn_in(python, link.serve, SMALL, team.directory).receive())

    peer = Peer("TensorFlow's server", stock, target=1)
    return race(run, "TensorFlow's client, 16 floats", MICROSECONDS, served, peer)


def mlp(run: Run) -> list[Figure]:
    """As `mlp16`, from blocking grpcio clients on a Unix socket. They make TensorFlow's unary
    calls, or each keep one of postman's streams. The peer batches too, on threads for unary calls
    and on asyncio for streams, which are its faster ways. Neither it nor the clients spend anything
    on protobuf. Most of the time is the clients'.
    """
    return [
        figure
        for name, link in (("unary", Unary), ("streaming", Stream))
        for figure in race(
            run,
            f"16 grpcio clients, MLP, {name}",
            CALLS_A_SECOND,
            crowd(link(is_ours=True), Mlp(), clients=16),
            Peer("grpcio's server", crowd(link(is_ours=False), Mlp(), clients=16), target=1.5),
        )
    ]
