"""What is done to a buffer. A `time_` function answers orders as `bench.loads.time_calls` does."""

import statistics
import time
from collections import deque
from typing import Any

import numpy as np

import tensorferry as ferry
from bench import usage
from bench.child import answer, answer_times, orders
from bench.links import LOOPBACK
from bench.links.ours import connect
from bench.replay.buffers import Buffer, Ours
from bench.replay.items import Items
from bench.work import Floats, WrongResult

SAMPLE_SIZE = 256
ADD_BLOCK = 100  # Single adds for each reading of the clock.
FILL_BYTES = 256 << 10  # In each batch that fills a buffer.
FAINT, OVERWHELMING = 1e-12, 1e15  # Priorities, beside a million of about 1.


def random_priorities(count: int, seed: int) -> Floats:
    return np.random.default_rng(seed).random(count, dtype=np.float32) + 0.01


def fill(buffer: Buffer, items: Items, priorities: Floats) -> None:
    """Opens the buffer full, with an item for each priority and serial numbers from 0."""
    buffer.open(items, len(priorities))
    step = FILL_BYTES // items.size_bytes
    for start in range(0, len(priorities), step):
        part = priorities[start : start + step]
        buffer.add_batch(items.span(start, len(part)), part)


def fill_faintly(buffer: Buffer, items: Items, capacity: int) -> None:
    """Afterwards, what is added with the highest priority so far stands out in a sample."""
    priorities = np.full(capacity, FAINT, np.float32)
    priorities[0] = 1
    fill(buffer, items, priorities)


def check_added(buffer: Buffer, items: Items, capacity: int) -> None:
    if np.median(items.check(buffer.sample(SAMPLE_SIZE)[0], SAMPLE_SIZE)) < capacity:
        raise WrongResult("the added items are not drawn")


def time_samples(buffer: Buffer, items: Items, capacity: int, *, updates: bool) -> None:
    fill(buffer, items, random_priorities(capacity, seed=0))
    block = [buffer.convert(random_priorities(SAMPLE_SIZE, seed)) for seed in range(1, 5)]

    def draw(priorities: Any) -> tuple[Any, ...]:
        sample = buffer.sample(SAMPLE_SIZE)
        if updates:
            buffer.update(sample[1], priorities)
        return sample

    def check(sample: tuple[Any, ...]) -> None:
        drawn, ids, weights = sample
        favourite = items.check(drawn, SAMPLE_SIZE)[0]
        if not all(0 < weight <= 1.001 for weight in weights.tolist()):
            raise WrongResult(f"weights are out of range: {weights!r:.300}")
        for priority, should_win in ((OVERWHELMING, True), (0.5, False)):
            buffer.update(ids[:1], buffer.convert(np.array([priority], np.float32)))
            serials = items.check(buffer.sample(SAMPLE_SIZE)[0], SAMPLE_SIZE)
            if (np.mean(serials == favourite) > 0.5) != should_win:
                raise WrongResult(f"samples do not follow a priority of {priority:g}")

    answer_times(draw, block, check)


def time_adds(buffer: Buffer, items: Items, capacity: int) -> None:
    fill_faintly(buffer, items, capacity)
    block = [buffer.convert(item) for item in items.singles(capacity, ADD_BLOCK)]
    answer_times(buffer.add, block, lambda _: check_added(buffer, items, capacity))


def time_adds_at_age(items: Items, capacity: int, laps: int | None) -> None:
    """Times a buffer that has been overwritten `laps` times, or with None one that was just filled.

    Each answer is for one lap, so that the young buffer does not age while it is measured.
    """
    buffer = Ours()
    block = items.singles(capacity, ADD_BLOCK)

    def lap() -> float:
        add, times = buffer.add, []
        for _ in range(capacity // ADD_BLOCK):
            start = time.perf_counter()
            for item in block:
                add(item)
            times.append((time.perf_counter() - start) / ADD_BLOCK)
        return statistics.median(times)

    fill_faintly(buffer, items, capacity)
    for _ in range(laps or 0):
        lap()
    answer("ready")
    for _ in orders():
        if laps is None:
            fill_faintly(buffer, items, capacity)
        seconds = lap()
        check_added(buffer, items, capacity)
        answer(seconds)


def time_batch_adds(buffer: Buffer, items: Items, capacity: int, count: int) -> None:
    fill_faintly(buffer, items, capacity)
    block = [items.span(capacity + index * count, count) for index in range(2)]
    priorities = random_priorities(count, seed=0)
    answer_times(
        lambda batch: buffer.add_batch(batch, priorities),
        block,
        lambda _: check_added(buffer, items, capacity),
    )


def time_plain_calls(address: str, items: Items) -> None:
    """Sends what `time_adds` adds, to a handler that only keeps the latest."""
    client = connect(address)
    block = items.singles(0, ADD_BLOCK)

    def check(_: object) -> None:
        [latest] = client.kept()
        if items.check(latest, 1)[0] != ADD_BLOCK - 1:
            raise WrongResult("the last item did not arrive")

    answer_times(client.keep, block, check)


def serve(capacity: int) -> None:
    kept: deque[object] = deque(maxlen=1)
    with ferry.Server(f"{LOOPBACK}:0") as server:
        server.mount("replay", ferry.Replay(capacity, seed=0))
        server.bind("keep", kept.append)
        server.bind("kept", lambda: list(kept))
        server.start()
        answer(server.address)
        server.wait()


def hold(items: Items, capacity: int) -> None:
    """Its work is to fill a buffer, and to overwrite it once."""
    buffer = Ours()
    priorities = random_priorities(capacity, seed=0)

    def work() -> None:
        fill(buffer, items, priorities)
        step = FILL_BYTES // items.size_bytes
        for start in range(capacity, 2 * capacity, step):
            buffer.add_batch(items.span(start, step), priorities[:step])
        if len(buffer.replay) != capacity or items.check(buffer.sample(8)[0], 8).min() < capacity:
            raise WrongResult("the buffer does not hold the newest items")

    usage.obey(work)
