"""The Prometheus collector, as a scraper sees it."""

import itertools
import threading

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from support import BRIEF, PATIENCE, Child, echo, eventually, method_stats, wait_for_pending

import tensorferry as ferry
from tensorferry.prometheus import Collector


def scrape(source, timeout=PATIENCE):
    """Maps (name, *label values in the labels' alphabetical order) to values."""
    registry = CollectorRegistry()
    registry.register(Collector(source, timeout=timeout))
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(generate_latest(registry).decode())
        for sample in family.samples
    }


@pytest.mark.parametrize("side", ["server", "client"])
def test_counters_and_histograms_match_the_calls(local, side):
    server, client = local.serve(batch_size=8192, collate="concat")
    for rows in (1, 2, 3, 128, 5000):
        client.f(np.zeros(rows))
    with pytest.raises(ferry.RemoteError):
        client.echo()
    eventually(lambda: method_stats(server, "f")["handler_time"]["count"] == 5)
    samples = scrape(server if side == "server" else client)
    assert (samples["ferry_up",], samples["ferry_connections",]) == (1, 1)
    totals = [samples[f"ferry_{key}_total", "f"] for key in ("calls", "errors", "batches", "rows")]
    assert totals == [5, 0, 5, 5134]
    assert samples["ferry_errors_total", "echo"] == 1
    bounds = ("1.0", "2.0", "4.0", "64.0", "128.0", "4096.0", "+Inf")
    counts = [samples["ferry_batch_size_rows_bucket", bound, "f"] for bound in bounds]
    assert counts == [1, 2, 3, 3, 4, 4, 5]
    assert samples["ferry_batch_size_rows_sum", "f"] == pytest.approx(5134)
    for name in ("ferry_queue_duration_seconds", "ferry_handler_duration_seconds"):
        assert samples[f"{name}_count", "f"] == samples[f"{name}_bucket", "50.0", "f"] == 5
        assert 0 < samples[f"{name}_sum", "f"] < PATIENCE


def test_unused_method_has_the_same_series(local):
    server, client = local.serve()
    before = scrape(server)
    client.f(1)
    assert scrape(server).keys() == before.keys()


def test_open_sequences_and_streams_are_gauges(local):
    server = local.server()
    server.bind("count", lambda: (yield from itertools.count()))
    server.bind("total", lambda x, state: (x, state), state=0)
    client = local.start(server)

    def read():
        samples = scrape(client)
        return samples["ferry_open_streams", "count"], samples["ferry_open_sequences", "total"]

    with client.count.stream() as stream, client.total.open() as one, client.total.open() as two:
        assert (next(stream), one(1), two(2)) == (0, 1, 2)
        assert read() == (1, 2)
    eventually(lambda: read() == (0, 0))


def test_pending_is_a_gauge(local):
    server, client, queue = local.serve_queue(4)
    futures = [client.f.submit(1) for _ in range(3)]
    wait_for_pending(server, "f", len(futures))
    assert scrape(server)["ferry_pending_calls", "f"] == 3
    queue.close()
    assert scrape(server)["ferry_pending_calls", "f"] == 0


def test_server_that_is_gone_is_down_until_it_returns(local):
    server, client = local.serve()
    server.stop()
    assert scrape(server) == scrape(client, BRIEF) == {("ferry_up",): 0}
    local.server(server.address).start()
    eventually(lambda: scrape(client)["ferry_up",] == 1)


def test_several_servers_are_told_apart_by_label(local):
    name = 'a "quoted"\\\nname'
    server = local.server()
    server.bind(name, echo)
    local.start(server)[name](1)
    samples = scrape({"here": server, "gone": local.client(local.vacant_address())}, BRIEF)
    assert (samples["ferry_up", "here"], samples["ferry_up", "gone"]) == (1, 0)
    assert samples["ferry_calls_total", name, "here"] == 1


def test_registering_asks_no_server_and_refuses_a_second_collector(local):
    server = local.server()
    server.start()
    client = local.client(server.address)
    registry = CollectorRegistry(auto_describe=True)
    registry.register(Collector(client))
    assert client.transport is None
    with pytest.raises(ValueError, match="ferry_up"):
        registry.register(Collector(server))


def scrape_after_the_main_thread():
    def serve():
        with ferry.Server("127.0.0.1:0") as server:
            server.start()
            client = ferry.Client(server.address)
            client.connect()
            is_serving.set()
            threading.main_thread().join()
            samples = scrape({"here": server, "there": client})
            print(samples["ferry_up", "here"], samples["ferry_up", "there"])

    is_serving = threading.Event()
    threading.Thread(target=serve).start()
    is_serving.wait()


def test_scrapes_go_on_after_the_main_thread_has_returned():
    with Child.of(scrape_after_the_main_thread) as child:
        assert child.finish() == "1.0 1.0\n", child.errors


def test_address_is_no_source():
    with pytest.raises(TypeError, match="a Server or a Client, not str"):
        Collector("127.0.0.1:1")


def test_missing_package_says_what_to_install():
    source = "sys.modules['prometheus_client'] = None; import tensorferry.prometheus"
    with Child.python(source) as child:
        child.finish(1)
        assert "pip install prometheus_client" in child.errors.splitlines()[-1]


def test_a_rollout_queue_has_its_bytes_and_what_is_held_or_stale(local):
    queue = ferry.RolloutQueue(8, max_bytes=5000)
    for version in range(6):
        queue.put(bytes(100), version=version)
    server = local.server()
    server.mount("queue", queue)
    local.start(server)
    with queue.get(2, min_version=3):
        samples = scrape(server)
    figures = [
        samples[f"ferry_buffer_{name}", "queue"]
        for name in ("stale_total", "held", "bytes", "max_bytes")
    ]
    assert figures == [3, 2, queue.stats()["bytes"], 5000]


def test_buffers_have_their_size_ratio_and_the_side_that_waits(local):
    replay = ferry.TrajectoryReplay(20, 2, 2, samples_per_insert=3)
    with replay.writer() as writer:
        for step in range(4):
            writer.append(step)
    replay.sample(5)
    queue = ferry.RolloutQueue(1)
    queue.put("first")
    server = local.server()
    server.mount("replay", replay)
    server.mount("queue", queue)
    client = local.start(server)
    client["queue.put"].submit("second")
    eventually(lambda: queue.stats()["waiting"])
    samples = scrape(server)
    names = ("size", "steps", "capacity", "inserts_total", "samples_total", "samples_per_insert")
    assert [samples[f"ferry_buffer_{name}", "replay"] for name in names] == [2, 4, 20, 2, 5, 3]
    assert samples["ferry_buffer_ratio", "replay"] == 2.5
    assert samples["ferry_buffer_size", "queue"] == 1
    assert ("ferry_buffer_samples_per_insert", "queue") not in samples
    waiting = {
        key[1:] for key, value in samples.items() if key[0] == "ferry_buffer_waiting" and value
    }
    assert waiting == {("queue", "inserts")}
    assert samples["ferry_buffer_wait_seconds_total", "queue", "inserts"] > 0
