"""Producers that fill a queue of rollouts for a consumer, which is their parent."""

import itertools
import multiprocessing
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

import tensorferry as ferry
from bench.child import answer, die_with_parent, orders
from bench.links import LOOPBACK
from bench.work import WrongResult

PRODUCERS, CAPACITY, GET_COUNT = 4, 256, 8
SHORTEST, LONGEST, VARIETY = 100, 2000, 64

Rollout = dict[str, Any]
FORK = multiprocessing.get_context("fork")


def make_rollouts() -> list[Rollout]:
    random = np.random.default_rng(0)
    return [
        {
            "tokens": random.integers(50_000, size=length, dtype=np.int32),
            "logprobs": random.random(length, np.float32),
            "reward": random.random(),
        }
        for length in random.integers(SHORTEST, LONGEST + 1, VARIETY)
    ]


def produce(connect: Callable[[], Callable[[Rollout], object]], producer: int) -> None:
    die_with_parent()
    put, rollouts = connect(), make_rollouts()
    with suppress(ferry.Unavailable):  # The consumer is being killed.
        for serial in itertools.count():
            put({**rollouts[serial % VARIETY], "producer": producer, "serial": serial})


def time_rollouts(
    connect: Callable[[], Callable[[Rollout], object]], get: Callable[[], list[Rollout]]
) -> None:
    """Answers with the time for a rollout. Between orders, the full queue stops the producers."""
    for producer in range(PRODUCERS):
        FORK.Process(target=produce, args=(connect, producer)).start()
    expected, counts = make_rollouts(), [0] * PRODUCERS

    def consume() -> list[Rollout]:
        rollouts = get()
        for rollout in rollouts:
            if rollout["serial"] != counts[rollout["producer"]]:
                raise WrongResult("a rollout is missing, repeated or out of order")
            counts[rollout["producer"]] += 1
        return rollouts

    answer("ready")
    for seconds in orders():
        for _ in range(CAPACITY // GET_COUNT):  # What has gathered meanwhile does not count.
            consume()
        before, start = sum(counts), time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or sum(counts) == before:
            rollouts = consume()
        for rollout in rollouts:
            original = expected[rollout["serial"] % VARIETY]
            if not all(np.array_equal(rollout[key], original[key]) for key in original):
                raise WrongResult("a rollout has changed")
        answer(elapsed / (sum(counts) - before))


def ours() -> None:
    queue = ferry.RolloutQueue(CAPACITY)

    def get() -> list[Rollout]:
        rollouts: list[Rollout]
        with queue.get(GET_COUNT) as rollouts:
            return rollouts

    with ferry.Server(f"{LOOPBACK}:0") as server:
        server.mount("rollouts", queue)
        server.start()
        client = ferry.Client(server.address)
        time_rollouts(lambda: ferry.RolloutQueue.connect(client, "rollouts").put, get)


def standard() -> None:
    queue: multiprocessing.Queue[Rollout] = FORK.Queue(CAPACITY)
    time_rollouts(lambda: queue.put, lambda: [queue.get() for _ in range(GET_COUNT)])
