"""The speed of the gRPC frontend itself, under a load generator."""

import shutil
from collections.abc import Callable
from functools import partial

from bench.links import h2load, ours
from bench.processes import BenchError, Child, Team
from bench.race import CALLS_A_SECOND, Peer, race
from bench.results import Figure, Run
from bench.sides import Sample, ready
from bench.work import Vector

SMALL = Vector(16)


def loaded(serve: Callable[[Team], Child], team: Team) -> Sample:
    return ready(team.spawn(h2load.load, SMALL, serve(team).receive(), team.directory))


def unary(run: Run) -> list[Figure]:
    """h2load keeps 16 unary calls in flight on each of 4 TCP connections. Each echoes a float32[16]
    in TensorFlow's dialect. Our Python handler gets an array for each call, with no batching. The
    grpcio servers return a slice of the request's bytes, and parse nothing."""
    if not shutil.which("h2load"):
        raise BenchError("h2load is missing: run `make bench`")
    threaded = partial(loaded, lambda team: team.spawn(h2load.serve_on_threads))
    awaiting = partial(loaded, lambda team: team.spawn(h2load.serve_on_asyncio))
    return race(
        run,
        "gRPC unary calls from h2load",
        CALLS_A_SECOND,
        partial(loaded, lambda team: team.spawn(ours.serve, SMALL)),
        Peer("grpcio, threads", threaded, target=10),
        Peer("grpcio, asyncio", awaiting, target=10),
    )
