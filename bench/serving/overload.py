"""A method whose pace is known, and clients that ask too much of it."""

import random
import statistics
import threading
import time
from collections import deque

import numpy as np
from numpy.typing import NDArray

import tensorferry as ferry
from bench.child import answer, orders

HANDLER_SECONDS = 0.01
BATCH_SIZE = 4
TIMEOUT = 0.25
GREEDY_CALLS = 20_000


def serve() -> None:
    def wait(rows: NDArray[np.int64]) -> NDArray[np.int64]:
        time.sleep(HANDLER_SECONDS)
        return rows + 1

    with ferry.Server("127.0.0.1:0") as server:
        server.bind("f", wait, BATCH_SIZE)
        server.start()
        answer(server.address)
        for _ in orders():
            answer(server.stats()["methods"]["f"]["handler_time"]["mean"])


def measure_capacity(address: str, seconds: float) -> None:
    """Answers with the calls a second that have no deadline, and always fill their batches."""
    count = int(seconds * BATCH_SIZE / HANDLER_SECONDS)
    with ferry.Client(address) as client:
        client.f(0)
        start = time.perf_counter()
        futures = [client.f.submit(number) for number in range(count)]
        assert [future.result() for future in futures] == list(range(1, count + 1))
        answer(count / (time.perf_counter() - start))
    for _ in orders():
        pass


def send_open_loop(address: str, seed: int) -> None:
    """Sends at random times whatever comes back, and answers with the results a second."""
    chance = random.Random(seed)
    with ferry.Client(address, timeout=TIMEOUT) as client:
        client.connect()
        answer("ready")
        for rate, seconds in orders():
            open_calls: deque[tuple[int, ferry.Future]] = deque()
            in_time = sent = 0
            start = due = time.perf_counter()
            while open_calls or due < start + seconds:
                while due < min(time.perf_counter(), start + seconds):
                    open_calls.append((sent, client.f.submit(sent)))
                    sent += 1
                    due += chance.expovariate(rate)
                while open_calls and open_calls[0][1].done():
                    number, future = open_calls.popleft()
                    if not isinstance(future.exception(), ferry.DeadlineExceeded):
                        assert future.result() == number + 1
                        in_time += 1
                time.sleep(0.001)
            answer(in_time / (time.perf_counter() - start))


def be_greedy(address: str) -> None:
    client = ferry.Client(address)
    futures = [client.f.submit(number) for number in range(GREEDY_CALLS)]
    answer("ready")
    for number, future in enumerate(futures):
        assert future.result() == number + 1
    threading.Event().wait()


def be_polite(address: str) -> None:
    """Makes one call at a time, with pauses, and answers with the p99 of their times."""
    chance = random.Random(0)
    with ferry.Client(address, timeout=1) as client:
        client.connect()
        for count in orders():
            times = []
            for number in range(count):
                time.sleep(chance.uniform(0, HANDLER_SECONDS))
                start = time.perf_counter()
                assert client.f(number) == number + 1
                times.append(time.perf_counter() - start)
            answer(statistics.quantiles(times, n=100, method="inclusive")[-1])
