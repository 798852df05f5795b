"""The processes of the rows on streams: a generator of vectors, and a language model."""

import itertools
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tensorferry as ferry
from bench.child import answer, orders
from bench.work import Floats

PERIOD = 1000  # The items repeat after so many.
BATCH_SIZE = 16


def vectors() -> Iterator[Floats]:
    rows = list(np.arange(PERIOD * 16, dtype=np.float32).reshape(PERIOD, 16))
    yield from itertools.cycle(rows)


def serve_vectors() -> None:
    with ferry.Server("127.0.0.1:0") as server:
        server.bind("vectors", vectors)
        server.start()
        answer(server.address)
        server.wait()


def open_vectors(address: str) -> Iterator[Floats]:
    return iter(ferry.Client(address).vectors.stream())


def serve_vectors_by_grpc(directory: Path, on_asyncio: bool) -> None:
    import grpc  # type: ignore[import-untyped]

    from bench.links.grpc_common import RAW, serve_on_asyncio, serve_on_threads, socket_in

    def produce(request: bytes, context: object) -> Iterator[bytes]:
        for vector in vectors():
            yield vector.tobytes()

    async def produce_later(request: bytes, context: object) -> AsyncIterator[bytes]:
        for vector in vectors():
            yield vector.tobytes()

    method = grpc.unary_stream_rpc_method_handler(produce_later if on_asyncio else produce)
    (serve_on_asyncio if on_asyncio else serve_on_threads)(RAW, method, socket_in(directory))


def open_vectors_by_grpc(address: str) -> Iterator[Floats]:
    import grpc

    from bench.links.grpc_common import OPTIONS, RAW

    # With this option the reader needs no second thread.
    with grpc.insecure_channel(address, (*OPTIONS, ("SingleThreadedUnaryStream", 1))) as channel:
        replies = channel.unary_stream(RAW)(b"")
        try:
            for reply in replies:
                yield np.frombuffer(reply, np.float32)
        finally:
            replies.cancel()


def time_items(open_stream: Callable[[str], Iterator[Floats]], address: str) -> None:
    """For each order of some seconds, reads a new stream, and answers the time of an item.

    The stream is new so that nothing was made ahead off the clock.
    """
    expected = np.stack(list(itertools.islice(vectors(), PERIOD)))
    answer("ready")
    for seconds in orders():
        stream: Any = open_stream(address)
        items = list(itertools.islice(stream, PERIOD))
        count, start = 0, time.perf_counter()
        while not count or time.perf_counter() < start + seconds:
            items = list(itertools.islice(stream, PERIOD))
            count += PERIOD
        elapsed = time.perf_counter() - start
        stream.close()
        # An item that was lost or repeated would have shifted the last period.
        np.testing.assert_array_equal(np.stack(items), expected)
        answer(elapsed / count)


def load_model() -> Any:
    from examples.generation import Gpt2, fetch

    return Gpt2(*fetch())


def requests() -> list[tuple[str, int]]:
    """Prompts and lengths. They differ, so callers come and go at different steps."""
    from examples.generation import PROMPTS

    return list(zip(itertools.cycle(PROMPTS), range(8, 8 + BATCH_SIZE)))


def expect_texts() -> None:
    """Answers the pieces that each request gets alone, and stays."""
    model = load_model()
    longest = {prompt: model.run_alone(prompt, count) for prompt, count in dict(requests()).items()}
    answer([longest[prompt][:count] for prompt, count in requests()])
    threading.Event().wait()


def serve_model() -> None:
    model = load_model()
    with ferry.Server("127.0.0.1:0") as server:
        server.bind_stream("generate", model.start, model.step, BATCH_SIZE)
        server.start()
        answer(server.address)
        server.wait()


def check_pieces(pieces: list[object], expected: list[str]) -> None:
    if pieces != expected:
        raise AssertionError(f"got {pieces}, and alone {expected}")


def call_model(address: str, expected: list[list[str]], first: int) -> None:
    """For each order of a count, streams that many requests in turn, and answers their tokens."""
    client = ferry.Client(address)
    turns = itertools.islice(itertools.cycle(zip(requests(), expected, strict=True)), first, None)
    answer("ready")
    for count in orders():
        tokens = 0
        for request, pieces in itertools.islice(turns, count):
            check_pieces(list(client.generate.stream(*request)), pieces)
            tokens += len(pieces)
        answer(tokens)


def loop_over_model(expected: list[list[str]]) -> None:
    """What `BATCH_SIZE` processes of `call_model` ask for, in a plain loop with no server."""
    model = load_model()
    cases = list(zip(requests(), expected, strict=True))
    callers = [itertools.islice(itertools.cycle(cases), first, None) for first in range(BATCH_SIZE)]

    def start(turns: Iterator[Any]) -> list[Any]:
        return [
            (turns, model.start(*request), [], pieces)
            for request, pieces in itertools.islice(turns, 1)
        ]

    answer("ready")
    for count in orders():
        tokens = 0
        running = [slot for turns in callers for slot in start(itertools.islice(turns, count))]
        while running:
            entries = model.step([job for _, job, _, _ in running])
            slots, running = running, []
            for slot, entry in zip(slots, entries, strict=True):
                turns, _, pieces, alone = slot
                if entry is ferry.END:
                    check_pieces(pieces, alone)
                    tokens += len(pieces)
                    running += start(turns)
                else:
                    pieces.append(entry)
                    running.append(slot)
        answer(tokens)
