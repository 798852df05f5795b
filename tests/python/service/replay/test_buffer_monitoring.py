"""Buffers in a server's statistics and in `ferry top`."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from command import HOSTILE, PATIENT, Terminal, assert_inert, spawn
from support import PATIENCE

import tensorferry as ferry
from service.replay.kinds import Windows, fill
from tensorferry._cli import dashboard
from tensorferry._cli.readings import compare


def serve(rig, **services):
    server = rig.server()
    for name, service in services.items():
        server.mount(name, service)
    return server, rig.start(server)


def test_server_reports_each_buffer_and_no_other_service(local):
    buffers = {"a.b": ferry.Replay(4), "w": Windows.create(4), "q": ferry.RolloutQueue(2)}
    buffers["q"].put("rollout")
    server, client = serve(local, model=ferry.ModelStore(), **buffers)
    expected = {name: buffer.stats() for name, buffer in buffers.items()}
    assert server.stats()["buffers"] == client.stats(buckets=True)["buffers"] == expected
    assert "buffers" not in serve(local, model=ferry.ModelStore())[0].stats()


def test_reports_keep_up_with_large_operations_and_never_go_back(local):
    replay = ferry.Replay(4)
    server, _ = serve(local, replay=replay)
    server.stats()
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(lambda: [replay.add(np.zeros(1 << 18)) for _ in range(50)])
        counts = [0]
        while not adding.done():
            counts.append(server.stats()["buffers"]["replay"]["added"])
        adding.result()
    assert counts == sorted(counts)
    assert server.stats()["buffers"]["replay"]["added"] == 50


def test_reading_has_the_ratio_of_its_interval_and_the_side_that_waits(local):
    replay = ferry.Replay(20, samples_per_insert=4, slack=0)
    replay.add(0)
    _, client = serve(local, replay=replay)
    before = client.stats(buckets=True)
    replay.add_batch(np.arange(4))
    replay.sample(6)
    client["replay.add"].submit(1)
    after = client.stats(buckets=True)
    waited = after["buffers"]["replay"]["insert_wait_seconds"]
    row = compare(before, after, seconds=2 * waited)["buffers"]["replay"]
    assert (row["waiting"], row["inserts_waited"]) == ("inserts", pytest.approx(0.5))
    after["buffers"]["replay"]["insert_wait_seconds"] = 0.5
    (line,) = dashboard._buffer_lines(compare(before, after, seconds=2))
    assert line.plain == (
        "replay: size 5 (25% full), ratio 1.5 (set to 4), inserts wait 25%, 2 in/s, 3 out/s"
    )
    assert compare(after, before, seconds=2)["buffers"]["replay"]["added_per_second"] == 0


def test_queue_is_full_by_its_bytes_and_shows_what_goes_stale(local):
    probe = ferry.RolloutQueue(1)
    probe.put(bytes(100))
    queue = ferry.RolloutQueue(100, max_bytes=4 * probe.stats()["bytes"])
    _, client = serve(local, queue=queue)
    before = client.stats(buckets=True)
    for version in range(4):
        queue.put(bytes(100), version=version)
    with queue.get(min_version=2):
        pass
    (line,) = dashboard._buffer_lines(compare(before, client.stats(buckets=True), seconds=1))
    assert line.plain == "queue: size 1 (25% full), ratio 0.25, 4 in/s, 1 out/s, 2 stale/s"


def test_top_has_a_line_for_each_shard_and_on_the_screen(local):
    servers = [serve(local, **{HOSTILE: fill(Windows, Windows.create(5), {1: 1})})[0] for _ in "ab"]
    both = ",".join(server.address for server in servers)
    deadline = time.monotonic() + PATIENCE
    with spawn("top", both, "-i", "20ms", *PATIENT) as child:
        for server in servers:
            end = f" at {server.address}: size 1 (20% full), ratio -, 0 in/s, 0 out/s"
            while not (line := child.read_line()).endswith(end):
                assert time.monotonic() < deadline
            assert_inert(line)
    server, _ = serve(local, queue=ferry.RolloutQueue(2))
    with Terminal("top", server.address, "-i", "50ms", *PATIENT, columns=100) as terminal:
        terminal.expect(r"queue: size 0 \(0% full\).*\n.*\nmethod +calls")
