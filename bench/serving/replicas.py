"""Replicas whose pace is known, and clients of them."""

import queue
import time

import tensorferry as ferry
from bench.child import answer, orders


def serve(handler_seconds: float) -> None:
    def wait(number: int) -> int:
        time.sleep(handler_seconds)
        return number + 1

    with ferry.Server("127.0.0.1:0") as server:
        server.bind("f", wait)
        server.start()
        answer(server.address)
        server.wait()


def keep_in_flight(addresses: list[str], count: int) -> None:
    """Starts a call whenever one ends, and answers with the results a second."""
    with ferry.Client(addresses) as client:
        ended: queue.SimpleQueue[tuple[int, ferry.Future]] = queue.SimpleQueue()

        def submit(number: int) -> None:
            client.f.submit(number).add_done_callback(lambda future: ended.put((number, future)))

        def collect() -> int:
            number, future = ended.get()
            assert future.result() == number + 1
            return number

        client.connect()
        for seconds in orders():
            start = time.perf_counter()
            for number in range(count):
                submit(number)
            results = 0
            while (elapsed := time.perf_counter() - start) < seconds:
                submit(collect() + count)
                results += 1
            for _ in range(count):
                collect()
            answer(results / elapsed)
