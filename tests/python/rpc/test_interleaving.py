"""A large message on a socket holds up only what has to follow it."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, Rig, echo, eventually

import tensorferry as ferry

MIB = 1 << 20
LARGE = np.arange(96 * MIB // 4, dtype=np.int32)
# More than the kernel's buffers and the outbox hold, and well short of LARGE.
ENOUGH_TO_PASS = 48 * MIB


class Valve:
    """Passes one direction of a connection, up to an allowance of bytes."""

    def __init__(self):
        self.left = float("inf")
        self._changed = threading.Condition()

    def allow(self, size):
        with self._changed:
            self.left = size
            self._changed.notify()

    def run(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(MIB):
                with self._changed:
                    self._changed.wait_for(lambda: self.left > 0)
                    self.left -= len(data)
                target.sendall(data)

    @contextlib.contextmanager
    def holding(self, start):
        """Stops the large message that `start` sends, and then lets only a part of it through."""
        self.allow(MIB)
        started = start()
        eventually(lambda: self.left <= 0)
        yield started
        self.allow(ENOUGH_TO_PASS)


@pytest.fixture
def rig():
    with Rig("tcp") as rig:
        yield rig


def connect(rig, server):
    """Gives a client of `server`, and the valves towards the server and back."""
    server.start()
    up, down = Valve(), Valve()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = rig.client(f"127.0.0.1:{listener.getsockname()[1]}")
        first = client.echo.submit(1)
        near = rig.enter_context(listener.accept()[0])
    far = rig.enter_context(socket.create_connection(("127.0.0.1", server.port)))
    for valve, source, target in ((up, near, far), (down, far, near)):
        source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MIB)
        threading.Thread(target=valve.run, args=(source, target), daemon=True).start()
        rig.callback(valve.allow, float("inf"))
    assert first.result() == 1
    return client, up, down


@pytest.mark.parametrize("size", [4, MIB // 4])
def test_calls_of_other_methods_pass_a_large_call(rig, size):
    server = rig.server()
    server.bind("total", np.sum)
    client, up, _ = connect(rig, server)
    with up.holding(lambda: client.total.submit(LARGE)) as large:
        small = [client.echo.submit(LARGE[:size] + index) for index in range(3)]
    assert [future.result()[0] for future in small] == [0, 1, 2]
    assert not large.done()
    up.allow(float("inf"))
    assert large.result() == LARGE.sum()


def test_calls_of_other_methods_pass_large_calls_that_wait_for_credit(rig):
    sizes = []
    server = rig.server()
    server.bind("put", lambda data: sizes.append(data.size))
    client, up, _ = connect(rig, server)
    queued = [LARGE[: 2 * MIB], LARGE[: 3 * MIB]]

    async def main():
        with up.holding(lambda: client.put.submit(LARGE)) as large:
            puts = [asyncio.create_task(client.put.aio(data)) for data in queued]
            await asyncio.sleep(0)
            small = asyncio.create_task(client.echo.aio(1))
            await asyncio.sleep(0)
            submitted, stream = client.echo.submit(2), client.echo.stream(3)
        assert (await small, submitted.result(), list(stream)) == (1, 2, [3])
        puts.append(asyncio.create_task(client.put.aio(LARGE[:1])))
        await asyncio.sleep(0)
        assert not large.done()
        up.allow(float("inf"))
        await asyncio.gather(*puts)

    asyncio.run(main())
    assert sizes == [LARGE.size, 2 * MIB, 3 * MIB, 1]


def test_items_and_other_replies_pass_a_large_reply(rig):
    go = threading.Event()

    def count():
        yield 0
        go.wait(PATIENCE)
        yield LARGE[:MIB]
        yield 2

    server = rig.server()
    server.bind("large", lambda: LARGE)
    server.bind("count", count)
    client, _, down = connect(rig, server)
    stream = client.count.stream()
    assert next(stream) == 0
    with down.holding(client.large.submit) as large:
        go.set()
        small = client.echo.submit(5)
    assert [np.size(item) for item in stream] == [MIB, 1]
    assert small.result() == 5
    assert not large.done()
    down.allow(float("inf"))
    assert np.array_equal(large.result(), LARGE)


def test_replies_of_a_service_stay_behind_its_large_one(rig):
    server = rig.server()
    server.bind("box.get", lambda: LARGE)
    server.bind("box.close", lambda: "closed")
    client, _, down = connect(rig, server)
    with down.holding(client["box.get"].submit) as large:
        closed = client["box.close"].submit()
        eventually(lambda: server.stats()["methods"]["box.close"]["handler_time"]["count"])
    assert client.echo(5) == 5
    assert not closed.done()
    down.allow(float("inf"))
    assert closed.result() == "closed"
    assert large.done()


def test_a_service_and_a_cancel_stay_behind_a_large_call(rig):
    seen = []
    server = rig.server()
    queue = ferry.BatchQueue(1)
    for name in ("box.put", "box.peek"):
        server.bind_queue(name, queue, collate="list")
    client, up, _ = connect(rig, server)
    medium = LARGE[: 3 * MIB]  # Within the credit, so that the calls behind it are sent.
    with up.holding(lambda: client["box.put"].submit(medium)):
        client["box.peek"].submit(1)
        cancelled = client["box.put"].submit(LARGE[: MIB // 4])
        assert cancelled.cancel()
        client["box.peek"].submit(2)
    eventually(lambda: server.stats()["methods"]["box.peek"]["pending"] == 2)
    for _ in range(3):
        with queue.get(timeout=PATIENCE) as batch:
            seen.append(np.max(batch.inputs[0][0]))
            batch.reply([None])
    assert seen == [medium[-1], 1, 2]


@pytest.mark.parametrize("link", ["unix", "tls"])
def test_many_large_messages_at_once_arrive_whole_and_in_each_methods_order(link):
    def send(index):
        sizes = np.random.default_rng(index).choice([1, 5000, MIB // 2, 2 * MIB], 12)
        sent = [LARGE[step : step + size] for step, size in enumerate(sizes)]
        futures = [client[f"m{index}"].submit(array) for array in sent]
        return all(map(np.array_equal, [future.result() for future in futures], sent))

    with Rig(link) as rig:
        server = rig.server()
        orders = [[] for _ in range(12)]
        for index, order in enumerate(orders):
            server.bind(f"m{index}", lambda x, order=order: order.append(x[0]) or echo(x))
        client = rig.start(server)
        with ThreadPoolExecutor(len(orders)) as pool:
            assert all(pool.map(send, range(len(orders))))
        assert orders == [list(range(12))] * 12
