"""The speed of ONNX models that ferryd serves."""

import math

from bench.links import ferryd
from bench.links.pyzmq import Zmq
from bench.processes import Team, ask_all
from bench.race import CALLS_A_SECOND, Peer, race
from bench.results import Figure, Run
from bench.sides import Sample, crowd, ready
from bench.work import Mlp

CLIENTS = 16


def real_model(run: Run) -> list[Figure]:
    """16 processes each keep a sentence of 32 tokens in flight to all-MiniLM-L6-v2 in ferryd,
    which waits for batches of 16. The peer is ONNX Runtime's Python package with its default
    settings, on batches of 16 that are already in its memory. Its results are the expected ones."""
    model = ferryd.fetch_encoder()

    def direct(team: Team) -> Sample:
        return ready(
            team.spawn(ferryd.call_directly, model, CLIENTS, team.directory / "expected.npy")
        )

    def served(team: Team) -> Sample:
        expected = team.directory / "expected.npy"
        with Team("the expected results") as reference:
            reference.spawn(ferryd.call_directly, model, CLIENTS, expected).receive()
        flags = ("--batch-size", str(CLIENTS), "--max-wait", "inf")
        address = team.spawn(ferryd.become_ferryd, model, *flags).receive()
        callers = [
            team.spawn(ferryd.call_encoder, address, CLIENTS, row, expected)
            for row in range(CLIENTS)
        ]
        for caller in callers:
            caller.receive()
        batch_seconds = math.inf

        def sample(seconds: float) -> float:
            nonlocal batch_seconds
            batches = math.ceil(seconds / batch_seconds) or 1
            starts, ends = zip(*ask_all(callers, batches), strict=True)
            batch_seconds = (max(ends) - min(starts)) / batches
            return batch_seconds / CLIENTS

        return sample

    peer = Peer("ONNX Runtime, direct", direct, target=0.9)
    return race(run, "16 clients, MiniLM in ferryd", CALLS_A_SECOND, served, peer)


def mlp(run: Run) -> list[Figure]:
    """As `mlp16`, with the same network as an ONNX graph in ferryd, on one thread."""
    return race(
        run,
        "16 clients, MLP in ferryd",
        CALLS_A_SECOND,
        crowd(ferryd.FerrydMlp(), Mlp(), CLIENTS),
        Peer("pyzmq ROUTER", crowd(Zmq(), Mlp(), CLIENTS), target=6),
    )
