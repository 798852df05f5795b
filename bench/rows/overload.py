"""What callers get from a method that has more to do than it can."""

from bench.processes import Team, ask_all
from bench.race import OURS
from bench.results import Comparison, Figure, Reading, Run, bounded
from bench.serving import overload

CLIENTS = 4


def goodput(run: Run) -> list[Figure]:
    """A Python handler sleeps for 10 ms on each batch of up to 4 calls. Its capacity is measured
    with calls that have no deadline. Four processes then submit calls at random times, whatever
    comes back, with deadlines of 250 ms. Only results count, and each is checked. Every round has
    a new server, so it includes the time that the method takes to notice."""
    rounds, seconds = (1, 2) if run.quick else (3, 4)
    with Team("the capacity") as team:
        run.show("measuring the capacity")
        address = team.spawn(overload.serve).receive()
        capacity = Reading([team.spawn(overload.measure_capacity, address, seconds / 2).receive()])

    def measure(load: float) -> float:
        with Team(OURS) as team:
            address = team.spawn(overload.serve).receive()
            clients = [team.spawn(overload.send_open_loop, address, n) for n in range(CLIENTS)]
            for client in clients:
                client.receive()
            rates: list[float] = ask_all(clients, (load * capacity.median / CLIENTS, seconds))
            return sum(rates)

    figures = []
    for load, target in ((1.5, 0.9), (10, 0.8)):
        run.show(f"at {load:g} times the capacity")
        ours = Reading([measure(load) for _ in range(rounds)])
        peer = Comparison("its capacity", capacity, ours.median / capacity.median, target)
        work = f"Answered in time, at {load:g} times the capacity"
        figures.append(Figure(work, "calls/s", ours, [peer]))
    return figures


def turns(run: Run) -> list[Figure]:
    """One client submits 20,000 calls to a Python handler that sleeps for 10 ms on each batch of up
    to 4. Another makes one call at a time, after random pauses, and checks each result. Its p99 is
    given in units of the handler's mean time."""
    with Team(OURS) as team:
        server = team.spawn(overload.serve)
        address = server.receive()
        team.spawn(overload.be_greedy, address).receive()
        run.show("calling beside the greedy client")
        p99 = team.spawn(overload.be_polite, address).ask(100 if run.quick else 500)
        return [bounded("A polite client's p99 beside a greedy one", p99 / server.ask(), "runs", 3)]
