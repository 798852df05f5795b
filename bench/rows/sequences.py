"""The speed of calls whose state stays on the server."""

from collections.abc import Callable

from bench.processes import Child, Team
from bench.race import CALLS_A_SECOND, Peer, race
from bench.results import Figure, Run
from bench.serving import recurrent
from bench.sides import Sample, Side, counting
from bench.work import Call

CLIENTS = 16


def lstm(run: Run) -> list[Figure]:
    """16 processes each keep one float32[128] in flight to a NumPy LSTM of 256 units on one BLAS
    thread, each in a sequence of its own. One peer is the same network behind the same server,
    from a constant state. The other is a pyzmq ROUTER that batches what waits and keeps a table of
    states. Every reply is compared with that of the network run alone."""

    def side(
        serve: Callable[[Team], Child], open_call: Callable[[str], Call], remembers: bool
    ) -> Side:
        def start(team: Team) -> Sample:
            address = serve(team).receive()
            callers = [
                team.spawn(recurrent.count_steps, open_call, address, seed, remembers)
                for seed in range(CLIENTS)
            ]
            return counting(callers)

        return start

    ours = side(lambda team: team.spawn(recurrent.serve, True), recurrent.open_sequence, True)
    constant = side(lambda team: team.spawn(recurrent.serve, False), recurrent.open_method, False)
    table = side(
        lambda team: team.spawn(recurrent.serve_zmq, team.directory, CLIENTS),
        recurrent.open_zmq,
        True,
    )
    return race(
        run,
        "16 clients, LSTM with its state on the server",
        CALLS_A_SECOND,
        ours,
        Peer("constant state", constant, target=0.85),
        Peer("pyzmq ROUTER with a table", table, target=3),
    )
