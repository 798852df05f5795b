"""A client of several replicas."""

from bench import loads
from bench.links.ours import Ferry
from bench.processes import Team
from bench.race import MICROSECONDS, OURS, Peer, race
from bench.results import Comparison, Figure, Reading, Run
from bench.rows.calls import SMALL, SMALL_BLOCK
from bench.serving import replicas
from bench.sides import Sample, ready, round_trip

IN_FLIGHT = 16


def unequal(run: Run) -> list[Figure]:
    """Two Python handlers sleep for 2 ms and for 10 ms on each call. One client keeps 16 calls in
    flight and checks each result. A replica's capacity is what such a client of it alone gets."""
    rounds, seconds = (1, 1) if run.quick else (3, 2)
    with Team(OURS) as team:
        addresses = [team.spawn(replicas.serve, pace).receive() for pace in (0.002, 0.01)]
        both, fast, slow = (
            team.spawn(replicas.keep_in_flight, some, IN_FLIGHT)
            for some in (addresses, addresses[:1], addresses[1:])
        )
        ours, capacity = Reading([]), Reading([])
        for number in range(1, rounds + 1):
            run.show(f"round {number} of {rounds}")
            capacity.samples.append(fast.ask(seconds) + slow.ask(seconds))
            ours.samples.append(both.ask(seconds))
    peer = Comparison("their summed capacity", capacity, ours.median / capacity.median, 0.9)
    return [Figure("Two replicas, one 5 times slower", "calls/s", ours, [peer])]


def small(run: Run) -> list[Figure]:
    """As `small`, through a client of two replicas, beside a client of one address. The rounds are
    5 times as many and as short."""

    def start(team: Team) -> Sample:
        link = Ferry()
        addresses = [team.spawn(link.serve, SMALL, team.directory).receive() for _ in range(2)]
        return ready(team.spawn(loads.time_calls, link, SMALL, ",".join(addresses), SMALL_BLOCK))

    one = Peer("one address", round_trip(Ferry(), SMALL, SMALL_BLOCK), target=1 / 1.3)
    return race(run, "16 floats, two replicas", MICROSECONDS, start, one, slices=5)
