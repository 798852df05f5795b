"""Ways to set a side up: a server and its clients, each in a process of its own."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec

from bench import loads
from bench.links import AsyncLink, Link
from bench.processes import BenchError, Child, Team, ask_all
from bench.results import Run
from bench.work import Vector, Work

P = ParamSpec("P")

# Works for about the given seconds, and returns the seconds that one call took.
Sample = Callable[[float], float]
# Starts a side's processes in a team, and returns once they are ready.
Side = Callable[[Team], Sample]

# How long a crowd runs before its calls count, so that every client has started.
RAMP_SECONDS = 0.1


def ready(child: Child) -> Sample:
    """Waits for a child that then answers each order of some seconds with the time of a call."""
    child.receive()
    return child.ask


def alone(load: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> Side:
    """One process."""
    return lambda team: ready(team.spawn(load, *args, **kwargs))


def round_trip(link: Link[Any], work: Work, block: int, python: Path | None = None) -> Side:
    """One client that waits for each reply. `block` calls share a reading of the clock.

    `python` is for a peer that has an environment of its own.
    """
    python = python or Path(sys.executable)

    def start(team: Team) -> Sample:
        address = team.spawn_in(python, link.serve, work, team.directory).receive()
        return ready(team.spawn_in(python, loads.time_calls, link, work, address, block))

    return start


def submitting(link: Link[Any], work: Work, clients: int, warm_up_calls: int = 0) -> Side:
    """One process, whose `clients` connections have one call in flight each."""

    def start(team: Team) -> Sample:
        address = team.spawn(link.serve, work, team.directory).receive()
        return ready(team.spawn(loads.count_submitted, link, work, address, clients, warm_up_calls))

    return start


def awaiting(link: AsyncLink[Any], work: Work, tasks: int) -> Side:
    """One asyncio client, whose `tasks` tasks have one call in flight each."""

    def start(team: Team) -> Sample:
        address = team.spawn(link.serve, work, team.directory).receive()
        return ready(team.spawn(loads.count_awaited, link, work, address, tasks))

    return start


def c_round_trip(
    run: Run, link: str, work: Vector, block: int, directory: Path | None = None
) -> Side:
    """Like `round_trip`, between two C programs. `link` names an entry in `c/echo.c`.

    The server gets `directory` for its files, or an empty one.
    """

    def start(team: Team) -> Sample:
        program = run.build / "bench/c/ferry_bench_echo"
        if not program.exists():
            raise BenchError(
                f"{program} is missing: run "
                f"`cmake -B {run.build} -DFERRY_BENCH=ON && cmake --build {run.build}`"
            )
        common = [str(program), link, str(work.size_bytes)]
        server = team.execute("the C server", [*common, "serve", str(directory or team.directory)])
        return ready(team.execute("the C client", [*common, "call", server.receive(), str(block)]))

    return start


def crowd(link: Link[Any], work: Work, clients: int, busy: int = 0) -> Side:
    """Many clients with one call in flight each, beside `busy` processes that only burn CPU."""

    def start(team: Team) -> Sample:
        address = team.spawn(link.serve, work, team.directory).receive()
        callers = [team.spawn(loads.count_calls, link, work, address, n) for n in range(clients)]
        sample = counting(callers)
        for _ in range(busy):
            team.spawn(loads.burn).receive()
        return sample

    return start


def counting(callers: list[Child]) -> Sample:
    """Waits for children that then count their calls between two readings of the clock."""
    for caller in callers:
        caller.receive()

    def sample(seconds: float) -> float:
        begin = time.monotonic() + RAMP_SECONDS
        calls: int = sum(ask_all(callers, (begin, begin + seconds)))
        return seconds / calls if calls else float("inf")

    return sample
