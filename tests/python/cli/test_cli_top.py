"""`ferry top`."""

import itertools
import json
import re

import numpy as np
import pytest
from command import HOSTILE, PATIENT, Terminal, ask, assert_inert, spawn
from rich.cells import cell_len
from support import echo, eventually, method_stats

from tensorferry._cli import dashboard
from tensorferry._cli.readings import compare


def call_rows(server, client, *sizes):
    """Returns the statistics once the last run is counted, which comes after its reply."""
    runs = method_stats(server, "f")["handler_time"]["count"] + len(sizes)
    for size in sizes:
        client.f(np.zeros(size))
    eventually(lambda: method_stats(server, "f")["handler_time"]["count"] == runs)
    return client.stats(buckets=True)


def test_reading_covers_only_its_interval(local):
    server, client = local.serve(batch_size=64, collate="concat")
    before = call_rows(server, client, 60, 60, 60)
    reading = compare(before, call_rows(server, client, 2, 2, 8), seconds=2.0)
    row = reading["methods"]["f"]
    assert (row["calls"], row["calls_per_second"], row["rows_per_second"]) == (6, 1.5, 6)
    assert row["batch_size"] == pytest.approx({"mean": 4, "p50": 2, "p90": 8, "p99": 8, "max": 8})
    times = row["handler_time"]
    assert 0 < times["p50"] <= times["max"] <= 3 * times["mean"]
    assert row["busy"] == pytest.approx(3 * times["mean"] / 2)
    assert reading["methods"]["echo"]["queue_time"]["p99"] is None


def test_batch_that_is_still_running_counts_as_busy_and_is_named(local):
    gate = local.gate()
    _, client = local.serve(gate)
    client.f.submit(1)
    gate.wait_for_entry()
    before, after = client.stats(buckets=True), client.stats(buckets=True)
    ages = [each["methods"]["f"]["oldest_running_seconds"] for each in (before, after)]
    reading = compare(before, after, seconds=ages[1] - ages[0])
    row = reading["methods"]["f"]
    assert (row["running"], row["busy"]) == (1, pytest.approx(1))
    (remark,) = dashboard._remarks(reading)
    assert remark.plain.startswith("f: a batch has been running for ")


def test_restart_within_an_interval_counts_from_zero(local):
    before = call_rows(*local.serve(batch_size=64, collate="concat"), 3)
    after = call_rows(*local.serve(batch_size=64, collate="concat"), 5, 5)
    row = compare(before, after, seconds=1.0)["methods"]["f"]
    assert (row["calls_per_second"], row["batch_size"]["mean"]) == (2, 5)


def test_json_is_one_reading_or_one_a_line(local):
    server, client = local.serve()
    client.f(1)
    reading = ask("top", server, "--json", "-i", "10ms").json()
    assert (reading["clients"], reading["methods"]["f"]["calls"]) == (1, 1)
    assert reading["methods"]["f"]["calls_per_second"] == 0
    lines = ask("top", server, "--json", "-i", "10ms", "-n", "3").output.splitlines()
    assert [json.loads(line)["seconds"] >= 0.01 for line in lines] == [True] * 3


def test_pipe_gets_plain_tables_with_every_column(local):
    server = local.server()
    server.bind(HOSTILE, echo)
    server.start()
    status, output, _ = ask("top", server, "-n", "2", "-i", "10ms")
    assert status == 0
    assert_inert(output)
    assert len(re.findall(r"^method +calls +errors +rows .* errors$", output, re.M)) == 2


@pytest.mark.parametrize("width", [20, 40, 60, 80, 100, 140, 300])
def test_table_fits_the_width(local, width):
    stats = call_rows(*local.serve(), 1)
    row = compare({"methods": {}}, stats, seconds=1 / 123_456)["methods"]["f"] | {"busy": 1.0}
    names = ["f", "名前" * 30]
    lines = dashboard._table(dict.fromkeys(names, row), width, dict.fromkeys(names, "█" * 40))
    texts = [line.plain for line in lines]
    assert max(map(cell_len, texts)) <= width
    assert texts[2].split()[:2] == ["f", "123k"]
    assert ("p99" in texts[1]) == (width >= 60)


def restart(rig, server):
    reborn = rig.server(server.address)
    reborn.bind("reborn", echo)
    reborn.start()


def test_pipe_outlasts_a_restart(local):
    server, _ = local.serve()
    with spawn("top", server.address, "-i", "50ms") as child:
        child.read_line()
        server.stop()
        eventually(lambda: "still trying" in child.errors)
        restart(local, server)
        eventually(lambda: child.read_line().startswith("reborn"))


def test_screen_outlasts_a_restart_and_q_leaves(local):
    server, _ = local.serve()
    with Terminal("top", server.address, "-i", "50ms", columns=140) as terminal:
        terminal.expect(r"1 client .*\n.*\nmethod +calls")
        server.stop()
        terminal.expect("still trying")
        restart(local, server)
        terminal.expect("reborn")
        assert not terminal.echoes
        terminal.press(b"q")
        assert terminal.finish() == 0
        assert terminal.echoes


def test_short_screen_is_given_back_on_sigterm(local):
    server = local.server()
    for name in (HOSTILE, *"abcdefgh"):
        server.bind(name, echo)
    server.start()
    with Terminal("top", server.address, "-i", "50ms", *PATIENT, columns=200, lines=8) as terminal:
        terminal.expect("and 7 quieter methods")
        terminal.process.terminate()
        assert terminal.finish() == 0
        assert_inert(terminal.text)
        assert terminal.echoes
        assert b"\x1b[?1049l" in terminal.raw  # Leaves the alternate screen.


def test_open_sequences_and_streams_have_columns_while_there_are_any(local):
    server = local.server()
    server.bind("count", lambda: (yield from itertools.count()))
    server.bind("total", lambda x, state: (x, state), state=0)
    client = local.start(server)
    assert "open" not in ask("top", server, "-n", "1", "-i", "10ms").output
    with client.count.stream() as stream, client.total.open() as one, client.total.open() as two:
        assert (next(stream), one(1), two(2)) == (0, 1, 2)
        lines = ask("top", server, "-n", "1", "-i", "10ms").output.splitlines()
    table = {words[0]: words[5:7] for words in map(str.split, lines) if words}
    assert table["method"] == ["sequences", "streams"]
    assert (table["count"], table["total"]) == (["0", "1"], ["2", "0"])
