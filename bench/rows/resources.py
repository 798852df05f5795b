"""What idle clients cost, and whether a long run leaks."""

import time

from bench import usage
from bench.processes import Team
from bench.race import OURS
from bench.results import Figure, Run, bounded
from bench.usage import SETTLE_SECONDS, Usage, measure

IDLE_CLIENTS = 1000
IDLE_PROCESSES = 4
IDLE_CALLS = 500


def idle(run: Run) -> list[Figure]:
    """1,000 clients in four processes each echo a float32[128] 500 times, and stay connected. After
    two quiet seconds come the CPU time over a window, and the growth of resident memory, shared
    pages included, since before they connected. The worst client process is shown."""
    each = IDLE_CLIENTS // IDLE_PROCESSES
    with Team(OURS) as team:
        server = team.spawn(usage.serve)
        address = server.receive()
        holders = [
            team.spawn(usage.hold_clients, address, each, IDLE_CALLS) for _ in range(IDLE_PROCESSES)
        ]
        everyone = [server, *holders]
        empty = measure(everyone)
        run.show(f"calling from {IDLE_CLIENTS:,} clients")
        for holder in holders:
            holder.ask(usage.WORK)
        run.show("idling")
        time.sleep(SETTLE_SECONDS)
        before = measure(everyone)
        time.sleep(2 if run.quick else 5)
        after = measure(everyone)

    cpu = [end.cpu_percent_since(start) for start, end in zip(before, after, strict=True)]
    grown = [end.resident_kib - start.resident_kib for start, end in zip(empty, after, strict=True)]
    return [
        bounded(f"server CPU, {IDLE_CLIENTS:,} idle clients", cpu[0], "%", 0.5),
        bounded(f"CPU of a process with {each} of them", max(cpu[1:]), "%", 0.5),
        bounded("server memory for each", grown[0] / IDLE_CLIENTS, "KiB", 256),
        bounded("client memory for each", max(grown[1:]) / each, "KiB", 256),
    ]


def million_calls(run: Run) -> list[Figure]:
    """One client makes a million calls (200,000 with --quick): plain, batched, large, failing,
    cancelled and expired ones, and dropped futures. Both processes are compared at rest after a
    warm-up and at the end; flat is no new descriptor or thread, and at most 1 MiB more memory."""
    steps = 2 if run.quick else 10
    calls = steps * usage.STEP_CALLS
    with Team(OURS) as team:
        server = team.spawn(usage.serve)
        client = team.spawn(usage.mixing_client, server.receive())

        def work_and_rest(title: str, count: int) -> list[Usage]:
            for step in range(count):
                run.show(f"{title}, {step * usage.STEP_CALLS:,} calls made")
                client.ask(usage.WORK)
            time.sleep(SETTLE_SECONDS)
            return measure([server, client])

        before = work_and_rest("warming up", 1)
        after = work_and_rest("calling", steps)

    figures = []
    for side, start, end in zip(("server", "client"), before, after, strict=True):
        memory = end.resident_kib - start.resident_kib
        figures += [
            bounded(f"{side} growth in {calls:,} calls", memory, "KiB", 1024),
            bounded(f"{side}'s new descriptors", end.descriptors - start.descriptors, "", 0),
            bounded(f"{side}'s new threads", end.threads - start.threads, "", 0),
        ]
    return figures
