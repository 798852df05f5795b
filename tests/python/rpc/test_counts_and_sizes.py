"""Counts and sizes, as people write them."""

import argparse
import math

import numpy as np
import pytest
from support import PATIENCE

import tensorferry as ferry
from tensorferry._cli import flags


def test_a_count_may_be_a_float_without_a_fraction(local):
    replay = ferry.Replay(1e3, min_size=1e0)
    replay.add(np.ones(1), 1.0)
    assert replay.stats()["capacity"] == 1000
    assert len(replay.sample(np.float64(4))[1]) == 4
    assert ferry.BatchQueue(1e2).batch_size == 100
    _, client = local.serve(batch_size=6.4e1, num_threads=2.0, max_pending=1e6)
    assert client.methods()["f"]["batch_size"] == 64
    with ferry.Server("127.0.0.1:0") as server:
        padding = {"pad": 0, "returns": ferry.Spec(("n",), "float64"), "max_batch_elements": 1e6}
        server.bind("pad", abs, batch_size=8.0, buckets=[1e1], allowed_batch_sizes=[8e0], **padding)
        server.bind("keep", lambda x, state: (x, state), state=0, max_sequences=1e3)
        server.bind_stream("steps", iter, lambda _: [ferry.END], batch_size=1e1, max_pending=1e3)
        server.start()
        with ferry.Client(server.address, timeout=PATIENCE) as client:
            assert client.pad(-np.ones(3)).tolist() == [1, 1, 1]
    assert len(replay.take_new(1e3)[1]) == 1


@pytest.mark.parametrize("count", [2.5, math.inf, math.nan, True, "8"])
def test_what_is_no_count_is_refused(count):
    with pytest.raises(TypeError, match="capacity must be an int, not"):
        ferry.Replay(count)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("1MiB", 2**20),
        (" 1 mb ", 10**6),
        ("0.5M", 2**19),
        ("1e6", 10**6),
        (1e6, 10**6),
        (1e6 + 0.5, 10**6),
    ],
)
def test_a_size_is_the_same_limit_everywhere(local, size, expected):
    server = local.server(max_message_bytes=size, max_buffered_bytes="2GiB")
    limited = local.start(local.server(), max_message_bytes=size)
    for client in (local.start(server), limited):
        with pytest.raises(ferry.ResourceExhausted, match=f"limit of {expected}"):
            client.echo(np.ones(expected + 1, np.uint8))
    assert flags.size(str(size)) == expected


def test_an_executor_takes_sizes():
    with (
        ferry.Executor(max_bytes="1MiB", cache_bytes="0") as executor,
        ferry.Session(executor) as session,
    ):
        assert session.put(np.ones(8)).get(PATIENCE).sum() == 8
        with pytest.raises(ferry.ResourceExhausted, match="1048576"):
            session.put(np.ones(2**20)).get(PATIENCE)


@pytest.mark.parametrize(
    "size", ["", "lots", "2 GiBs", "-1K", "nan", "inf", "1e30", "0", 0.5, -1e6]
)
def test_what_is_no_size_is_refused(local, size):
    with pytest.raises(ferry.InvalidArgument, match="max_message_bytes must be"):
        local.server(max_message_bytes=size)


def test_the_command_line_takes_the_same_counts():
    assert [flags.count(text) for text in ("1e6", " 1_000 ", str(2**63 - 1))] == [
        10**6,
        1000,
        2**63 - 1,
    ]
    for text in ("2.5", "0", "nan", "inf", "1e999999999", "", "1K"):
        with pytest.raises(argparse.ArgumentTypeError, match="a whole number"):
            flags.count(text)
