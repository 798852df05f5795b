"""The speed of streams."""

import time
from collections.abc import Sequence

from bench.processes import Child, Team, ask_all
from bench.race import Peer, Unit, race
from bench.results import Figure, Run
from bench.serving import streams
from bench.sides import Sample, Side, ready

ITEMS_A_SECOND = Unit("items/s", lambda seconds: 1 / seconds)
TOKENS_A_SECOND = Unit("tokens/s", lambda seconds: 1 / seconds)


def items(run: Run) -> list[Figure]:
    """One Python client reads float32[16] items from a Python generator on the same host. The peers
    are grpcio's two servers on a Unix socket, which send the raw bytes to a client that reads on
    its own thread. A round's last 1,000 items are checked, and would show one that was lost."""

    def ours(team: Team) -> Sample:
        address = team.spawn(streams.serve_vectors).receive()
        return ready(team.spawn(streams.time_items, streams.open_vectors, address))

    def grpcio(on_asyncio: bool) -> Side:
        def start(team: Team) -> Sample:
            server = team.spawn(streams.serve_vectors_by_grpc, team.directory, on_asyncio)
            opener = streams.open_vectors_by_grpc
            return ready(team.spawn(streams.time_items, opener, server.receive()))

        return start

    return race(
        run,
        "A stream of 16 floats, same host",
        ITEMS_A_SECOND,
        ours,
        Peer("grpcio, threads", grpcio(on_asyncio=False), target=10),
        Peer("grpcio, asyncio", grpcio(on_asyncio=True), target=10),
    )


def tokens(run: Run) -> list[Figure]:
    """16 processes stream greedy text from the distilgpt2 of examples/generation.py, with a KV
    cache and on one thread. A request is for 8 to 23 tokens, and in a round each caller makes
    several, one after another, so callers join and leave at different steps. One peer runs the same
    requests and the same step function in a plain loop at batch 16. The other is the same server
    with one caller at a time. Every text is compared with the one that its prompt gets alone."""
    run.show("generating each text alone")
    with Team("the model alone") as team:
        expected = team.spawn(streams.expect_texts).receive()

    def timing(children: Sequence[Child], requests: int) -> Sample:
        def sample(seconds: float) -> float:
            start = time.perf_counter()
            count: int = sum(ask_all(children, requests))
            return (time.perf_counter() - start) / count

        for child in children:
            child.receive()
        return sample

    each = 2 if run.quick else 4

    def served(callers: int) -> Side:
        def start(team: Team) -> Sample:
            address = team.spawn(streams.serve_model).receive()
            children = [
                team.spawn(streams.call_model, address, expected, n) for n in range(callers)
            ]
            return timing(children, each)

        return start

    def plain_loop(team: Team) -> Sample:
        return timing([team.spawn(streams.loop_over_model, expected)], each)

    return race(
        run,
        "distilgpt2, 16 callers who come and go",
        TOKENS_A_SECOND,
        served(streams.BATCH_SIZE),
        Peer("a plain loop at batch 16", plain_loop, target=0.85),
        Peer("one caller at a time", served(1), target=3),
    )
