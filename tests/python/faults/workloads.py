"""What the soak's clients do. Each generator checks its results, and yields after every round."""

import contextlib
import itertools
import tempfile
import threading

import grpc
import numpy as np
import pytest
from support import PATIENCE

import tensorferry as ferry

WIDTH = 64


def bind(server):
    """Adds what the workloads use to a server that has "echo" and "never"."""

    def fail(value):
        raise ValueError(value)

    row = ferry.Spec((WIDTH,), "float32")

    @ferry.computation(ferry.Spec((None, WIDTH), "float32"))
    def square(rows):
        return rows * rows

    server.bind("fail", fail)
    server.bind("stacked", lambda rows: 2 * rows, batch_size=8, signature=(row,), returns=row)
    server.bind("joined", lambda rows: rows + 1, batch_size=16, collate="concat", max_wait=0.001)
    server.bind("square", square, batch_size=8)
    server.mount("replay", ferry.Replay(1000))
    server.mount("model", ferry.ModelStore())
    server.mount("executor", ferry.Executor())


def equal(got, expected):
    assert np.array_equal(got, expected), (got, expected)


def rows_of(random, *counts):
    """Small whole numbers, on which float32 arithmetic is exact."""
    return random.integers(100, size=(*counts, WIDTH)).astype(np.float32)


def calls(addresses, options, random):
    client = ferry.Client(addresses[0], **options)
    while True:
        value = {"rows": rows_of(random, int(10 ** random.uniform(0, 4.5))), "name": "x"}
        equal(client.echo(value)["rows"], value["rows"])
        client.echo.submit(value)
        client.never.submit(value["rows"][0]).cancel()
        with pytest.raises(ferry.RemoteError, match="because"):
            client.fail("because")
        with pytest.raises(ferry.DeadlineExceeded):
            client.never(1, timeout=0.001)
        yield


def batches(addresses, options, random):
    client = ferry.Client(addresses[0], **options)
    while True:
        rows = rows_of(random, random.integers(1, 40))
        doubles = [client.stacked.submit(row) for row in rows]
        squares = [client.square.submit(row) for row in rows]
        equal(client.joined(rows), rows + 1)
        equal([future.result() for future in doubles], 2 * rows)
        equal([future.result() for future in squares], rows * rows)
        yield


def replay(addresses, options, random):
    buffer = ferry.Replay.connect(ferry.Client(addresses[0], **options), "replay")
    while True:
        rows = rows_of(random, 32)
        buffer.add_batch({"rows": rows, "sum": rows.sum(axis=1)})
        items, ids, weights = buffer.sample(64)
        equal(items["rows"].sum(axis=1), items["sum"])
        assert weights.max() == 1
        buffer.update_priorities(ids, random.uniform(0.1, 2, len(ids)))
        yield


def weights(addresses, options, random):
    store = ferry.ModelStore.connect(ferry.Client(addresses[0], **options), "model")
    while True:
        rows = rows_of(random, 4096)
        mine = store.publish({"rows": rows, "sums": rows.sum(axis=1)})
        version, latest = store.latest(newer_than=mine - 1)
        assert version >= mine
        equal(latest["rows"].sum(axis=1), latest["sums"])
        yield


def transfers(addresses, options, random):
    with ferry.Cluster({"work": addresses}, **options):
        while True:
            rows = rows_of(random, random.integers(1, 500))
            with ferry.device("/job:work/task:0"):
                doubled = ferry.ops.add(rows, rows)
                queue = ferry.FifoQueue(2)
                queue.enqueue(doubled)
            with ferry.device("/job:work/task:1"):
                total = ferry.ops.sum(doubled * 2, axis=1)
            equal(total.numpy(), 4 * rows.sum(axis=1))
            equal(queue.dequeue(), 2 * rows)
            yield


def parameters(addresses, options, random):
    with ferry.Cluster({"ps": addresses}, **options):
        with ferry.parameter_servers("ps", is_chief=True):
            counts = [ferry.Variable(np.zeros(20_000, np.int64), name=name) for name in "ab"]
        seen = [0, 0]
        for turn in itertools.cycle((0, 1)):
            counts[turn].assign_add(1)
            now = counts[turn].numpy()
            assert now.min() == now.max() > seen[turn]  # No update is torn or lost.
            seen[turn] = now[0]
            yield


def rounds(addresses, options, random):
    row = ferry.Spec((WIDTH,), "float32")

    @ferry.computation(row, row)
    def shift(model, data):
        return model + data

    with ferry.federated.Runtime(addresses) as fed:
        while True:
            model, *data = rows_of(random, random.integers(2, 50))
            updates = fed.map(shift, fed.broadcast(model), fed.at_clients(data))
            equal(fed.sum(updates).get(PATIENCE), len(data) * model + np.sum(data, axis=0))
            yield


def meters(addresses, options, random):
    """Both ranks are in this process, since a group does not outlive a rank."""

    def rank(index, group, results):
        meter = ferry.meters.Mean()
        meter.update(values[index])
        meter.sync_state(group)
        results.append(meter.value)

    with contextlib.ExitStack() as stack:
        address = f"file://{tempfile.gettempdir()}/group{random.integers(1 << 60)}"
        groups = [stack.enter_context(ferry.Group(address, index, 2)) for index in (0, 1)]
        while True:
            values, results = random.integers(100, size=2).astype(float), []
            other = threading.Thread(target=rank, args=(1, groups[1], results))
            other.start()
            rank(0, groups[0], results)
            other.join()
            equal(results, [values.mean()] * 2)
            yield


def grpc_calls(addresses, options, random):
    """TensorFlow's dialect: "stacked" with one float32[64], whose bytes end both messages."""
    tensor = b"\x08\x01" + b"\x12\x04\x12\x02\x08\x40" + b"\x22\x80\x02"
    head = b"\x0a\x07stacked" + b"\x12\x8b\x02" + tensor
    with grpc.insecure_channel(addresses[0]) as channel:
        call = channel.unary_unary("/tensorflow.rpc.RpcService/Call")
        while True:
            rows = rows_of(random, 8)
            futures = [call.future(head + row.tobytes(), timeout=PATIENCE) for row in rows]
            for row, future in zip(rows, futures, strict=True):
                assert future.result().endswith((2 * row).tobytes())
            yield


ALL = (calls, batches, replay, weights, transfers, parameters, rounds, meters, grpc_calls)
