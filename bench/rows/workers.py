"""What worker processes gain, and what the way through their parent costs."""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import tensorferry as ferry
from bench.child import answer, answer_times, orders
from bench.processes import BenchError, Team
from bench.race import CALLS_A_SECOND, MICROSECONDS, Peer, race
from bench.results import Figure, Run
from bench.sides import Sample, Side, ready

TERMS = 100_000
IN_FLIGHT = 8


def add_squares(start: int) -> int:
    return start + sum(term * term for term in range(TERMS))


def bind(server: ferry.Server) -> None:
    server.bind("add_squares", add_squares)
    server.bind("echo", lambda value: value)


def serve(directory: Path, workers: int) -> None:
    """A side is frozen between its turns, which must not count as a hang."""
    ferry.serve_workers(bind, f"unix:{directory}/socket", workers, worker_timeout=None)


def count_sums(address: str) -> None:
    client = ferry.Client(address)
    squares = client.add_squares(0)
    if squares != add_squares(0):
        raise BenchError("a wrong sum")
    answer("ready")
    for seconds in orders():
        begin = time.perf_counter()
        sent = deque(client.add_squares.submit(start) for start in range(IN_FLIGHT))
        count = 0
        while sent:
            if sent.popleft().result() != squares + count:
                raise BenchError("a wrong sum")
            if time.perf_counter() < begin + seconds:
                sent.append(client.add_squares.submit(count + IN_FLIGHT))
            count += 1
        answer((time.perf_counter() - begin) / count)


def time_echoes(address: str) -> None:
    def check(last: int) -> None:
        if last != 99:
            raise BenchError("a wrong echo")

    client = ferry.Client(address)
    client.connect()
    answer_times(client.echo, range(100), check)


def _side(workers: int, load: Callable[[str], None]) -> Side:
    def start(team: Team) -> Sample:
        team.spawn(serve, team.directory, workers)
        return ready(team.spawn(load, f"unix:{team.directory}/socket"))

    return start


def cpu_bound(run: Run) -> list[Figure]:
    """One client keeps 8 calls in flight to a Python handler that adds 100,000 squares, and checks
    each sum. The peer is the same server with one worker. The second figure is the round trip of an
    int through a parent and one worker, from a client that waits for each reply."""
    peer = Peer("1 worker", _side(1, count_sums), target=1.7)
    work = "CPU-bound Python handler on 2 workers"
    figures = race(run, work, CALLS_A_SECOND, _side(2, count_sums), peer)
    return figures + race(run, "Small call through a parent", MICROSECONDS, _side(1, time_echoes))
