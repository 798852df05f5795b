"""How the cost of a call grows with clients, bytes and leaves."""

from collections.abc import Callable, Sequence
from functools import partial

import psutil  # type: ignore[import-untyped]

from bench.links.ours import Ferry
from bench.race import CALLS_A_SECOND, Unit, bandwidth, take_turns
from bench.results import Figure, Point, Run
from bench.sides import Side, round_trip, submitting
from bench.work import BatchedLeaves, BatchedVector, Leaves, Vector

LINKS = {"same host": Ferry(), "TCP": Ferry(tcp=True)}

CLIENTS = (1, 10, 100, 1000)
SIZES_BYTES = tuple(64 * 8**power for power in range(9))
LEAVES = tuple(10**power for power in range(6))

# Requests, replies and pooled buffers of both processes, and of the smaller sizes.
COPIES_IN_MEMORY = 9
BATCHED_CALLERS = 2
WARM_UP_CALLS = 16


def curves(
    run: Run,
    sides: dict[str, Callable[[int], Side]],
    sizes: Sequence[int],
    label: Callable[[int], str],
    unit: Callable[[int], Unit],
) -> list[Figure]:
    """The sizes of a curve take turns, so that drift does not bend it."""
    figures = []
    for curve, side in sides.items():
        works = {f"{label(size)}, {curve}": size for size in sizes}
        times = take_turns(run, {work: side(size) for work, size in works.items()}, brief=True)
        for work, size in works.items():
            reading, point = unit(size).reading(times[work]), Point(curve, size, label(size))
            figures.append(Figure(work, unit(size).name, reading, point=point))
    return figures


def counted(singular: str, plural: str) -> Callable[[int], str]:
    return lambda count: f"{count:,} {singular if count == 1 else plural}"


def in_bytes(size: int) -> str:
    power = (size.bit_length() - 1) // 10
    return f"{size >> 10 * power} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def clients(run: Run) -> list[Figure]:
    """1 to 1,000 clients, all in one process, each keep an echo of a float32[128] in flight to a
    plain or a batched method. Every client's last reply of a round is checked."""
    sides: dict[str, Callable[[int], Side]] = {
        f"{name}, {kind}": partial(submitting, link, work, warm_up_calls=WARM_UP_CALLS)
        for name, link in LINKS.items()
        for kind, work in (("plain", Vector(128)), ("batched", BatchedVector(128)))
    }
    return curves(run, sides, CLIENTS, counted("client", "clients"), lambda _: CALLS_A_SECOND)


def message_sizes(run: Run) -> list[Figure]:
    """As `large` and `large-tcp`, from 64 bytes to 1 GiB (128 MiB with --quick). A size is left out
    unless nine times as much memory is free."""

    def echo(link: Ferry, size: int) -> Side:
        return round_trip(link, Vector(size // 4), block=32 if size <= 32 << 10 else 1)

    most = min(
        psutil.virtual_memory().available // COPIES_IN_MEMORY, 1 << (27 if run.quick else 30)
    )
    sizes = [size for size in SIZES_BYTES if size <= most]
    sides: dict[str, Callable[[int], Side]] = {
        name: partial(echo, link) for name, link in LINKS.items()
    }
    return curves(run, sides, sizes, in_bytes, lambda size: bandwidth(2 * size))


def leaves(run: Run) -> list[Figure]:
    """Python echoes a flat list or dict of 1 to 100,000 float32[16] arrays on the same host: one
    client off a plain method, or two off a batched one. The time is for each leaf of a call."""

    def plain(kind: type, count: int) -> Side:
        return round_trip(Ferry(), Leaves(count, kind), block=32 if count <= 100 else 1)

    def batched(kind: type, count: int) -> Side:
        return submitting(Ferry(), BatchedLeaves(count, kind), BATCHED_CALLERS)

    def for_each(count: int) -> Unit:
        return Unit("µs a leaf", lambda seconds: seconds * 1e6 / count)

    sides: dict[str, Callable[[int], Side]] = {
        f"{kind.__name__}, {side.__name__}": partial(side, kind)
        for kind in (list, dict)
        for side in (plain, batched)
    }
    return curves(run, sides, LEAVES, counted("leaf", "leaves"), for_each)
