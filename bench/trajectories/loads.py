"""What is done to a buffer of windows. Each function is a child of the benchmark."""

import itertools
from pathlib import Path
from typing import Any

from bench.child import answer, answer_times, orders
from bench.trajectories.buffers import Buffer, Served
from bench.trajectories.steps import Tape, load_game, small_tape

APPEND_BLOCK = 2000  # Steps for each flush.
CHECKED_WINDOWS = 16


def check_some(buffer: Buffer, tape: Tape) -> None:
    tape.check(*buffer.sampler(tape, CHECKED_WINDOWS)(), CHECKED_WINDOWS, buffer.windows.length)


def time_appends(buffer: Served, address: Any, game: Path) -> None:
    """Answers with the time of a block."""
    buffer.connect(address)
    tape = load_game(game)
    append, flush = buffer.writer()
    steps = tape.steps()

    def write_block(_: object) -> None:
        for step, last in itertools.islice(steps, APPEND_BLOCK):
            append(step, last)
        flush()

    answer_times(write_block, [None], lambda _: check_some(buffer, tape))


def time_samples(buffer: Buffer, tape: Tape, count: int) -> None:
    buffer.prepare(tape)
    sample = buffer.sampler(tape, count)
    answer_times(
        lambda _: sample(), [None] * 4, lambda got: tape.check(*got, count, buffer.windows.length)
    )


def time_remote_samples(buffer: Served, address: Any, game: Path, count: int) -> None:
    buffer.connect(address)
    time_samples(buffer, load_game(game), count)


def time_small_samples(buffer: Buffer, count: int) -> None:
    time_samples(buffer, small_tape(), count)


def write_on_order(buffer: Served, address: Any, game: Path) -> None:
    """Each order is a number of steps."""
    buffer.connect(address)
    tape = load_game(game)
    for count in orders():
        buffer.fill(tape, count)
        check_some(buffer, tape)
        answer("done")
