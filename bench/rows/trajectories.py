"""The memory and speed of a trajectory buffer, and the speed of a rollout queue."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil  # type: ignore[import-untyped]

from bench.processes import Child, Team, find_peer_python
from bench.race import MICROSECONDS, MILLISECONDS, OURS, Peer, Unit, race
from bench.results import Comparison, Figure, Reading, Run, bounded
from bench.sides import Sample, Side, alone, ready
from bench.trajectories import loads, queues
from bench.trajectories.buffers import Ours, Reverb, Served, TorchRl
from bench.trajectories.steps import Windows, record_game
from bench.usage import SETTLE_SECONDS

R2D2, N_STEP, SHORT = Windows(80, 40), Windows(5, 1), Windows(16, 1)
CAPACITY = 50_000
MILLION, REVERB_STEPS, FIRST_STEPS = 1_000_000, 250_000, 2000


def start(team: Team, buffer: Served, load: Callable[..., None], *args: Any) -> tuple[Child, Child]:
    """A server with an empty buffer, and a client that runs `load`."""
    python = find_peer_python("reverb") if isinstance(buffer, Reverb) else Path(sys.executable)
    server = team.spawn_in(python, buffer.serve, team.directory)
    return server, team.spawn_in(python, load, buffer, server.receive(), *args)


def beside_reverb(
    run: Run,
    work: str,
    unit: Unit,
    target: float,
    windows: Windows,
    load: Callable[..., None],
    *args: Any,
) -> list[Figure]:
    game = record_game(run.build)

    def side(kind: type[Served]) -> Side:
        def begin(team: Team) -> Sample:
            buffer = kind(windows, CAPACITY)
            return ready(start(team, buffer, load, game, *args)[1])

        return begin

    return race(run, work, unit, side(Ours), Peer("Reverb", side(Reverb), target))


def megabytes_for_a_million(run: Run, name: str, kind: type[Served], steps: int) -> float:
    run.show(f"filling {name}")
    with Team(name) as team:
        buffer = kind(R2D2, FIRST_STEPS + 2 * steps)
        server, writer = start(team, buffer, loads.write_on_order, record_game(run.build))
        sizes = []
        for count in FIRST_STEPS, steps:
            writer.ask(count)
            time.sleep(SETTLE_SECONDS)
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
    growth: float = (sizes[1] - sizes[0]) / steps * MILLION / 1e6
    return growth


def memory(run: Run) -> list[Figure]:
    """The growth of a server's resident memory while a writer sends it a million steps of
    Ms. Pac-Man, for windows of 80 at stride 40. A step is an 84x84 frame from random play, an
    action, a reward and a serial number. Reverb gets a quarter of them, and its growth is
    scaled."""
    ours = megabytes_for_a_million(run, OURS, Ours, MILLION)
    figures = [bounded("a million Atari steps", ours, "MB", limit=400)]
    if not run.ours_only:
        theirs = megabytes_for_a_million(run, "Reverb", Reverb, REVERB_STEPS)
        comparison = Comparison("Reverb", Reading([theirs]), ratio=theirs / ours, target=3)
        figures.append(Figure("the same, beside Reverb", "MB", Reading([ours]), [comparison]))
    return figures


def write(run: Run) -> list[Figure]:
    """Another process on the same host appends such steps one at a time, and flushes after each
    2,000."""
    unit = Unit("steps/s", lambda seconds: loads.APPEND_BLOCK / seconds)
    return beside_reverb(run, "one remote writer", unit, 4, R2D2, loads.time_appends)


def sample_long(run: Run) -> list[Figure]:
    """Another process on the same host samples 32 windows of 80 from 50,000 such steps, and has
    them decompressed."""
    work = "remote sample of 32 windows of 80"
    return beside_reverb(run, work, MILLISECONDS, 3, R2D2, loads.time_remote_samples, 32)


def sample_short(run: Run) -> list[Figure]:
    """The same for 256 windows of 5 at stride 1, as for n-step returns."""
    work = "remote sample of 256 windows of 5"
    return beside_reverb(run, work, MILLISECONDS, 3, N_STEP, loads.time_remote_samples, 256)


def sample_small(run: Run) -> list[Figure]:
    """Python samples 256 windows of 16 from a buffer of its own, with 50,000 steps of 88 bytes
    that do not compress. TorchRL's slice sampler draws uniformly, and ours by priority."""
    ours, theirs = (
        alone(loads.time_small_samples, kind(SHORT, CAPACITY), 256) for kind in (Ours, TorchRl)
    )
    work = "sample 256 windows of 16 small steps"
    return race(run, work, MICROSECONDS, ours, Peer("TorchRL", theirs, target=5))


def rollouts(run: Run) -> list[Figure]:
    """4 processes put rollouts of 100 to 2,000 tokens, with a log-probability for each, into a
    queue of 256. The process that holds it takes 8 at a time, and checks their order."""
    unit = Unit("rollouts/s", lambda seconds: 1 / seconds)
    peer = Peer("multiprocessing.Queue", alone(queues.standard), target=5)
    return race(run, "rollouts from 4 producers", unit, alone(queues.ours), peer)
