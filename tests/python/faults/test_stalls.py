"""Clients that stand still: in the middle of a message, or with their replies unread."""

import itertools
import threading

import numpy as np
import pytest
from support import PATIENCE, echo, eventually, method_stats, results, wait_for_pending

import tensorferry as ferry
from faults import wire
from faults.processes import MIB, PROMPT, spawn_client, spawn_server

BUDGET = 64 * MIB
REPLY_BYTES = MIB
SLACK = 16 * MIB  # For a handler's own arrays, the message that overshoots, and huge pages.


def bind_fill(server):
    """Small calls with large replies. "fill" and "fill_batch" answer once "open" is called."""
    is_open = threading.Event()

    def fill(tags):
        is_open.wait()
        tags = np.asarray(tags, np.uint8)
        return np.broadcast_to(tags[..., None], (*tags.shape, REPLY_BYTES)).copy()

    server.bind("open", lambda: is_open.set())
    server.bind("fill", fill)
    server.bind("fill_batch", fill, 4)
    server.bind("echo_batch", echo, 4)


def assert_served(client):
    for size in (1, 10_000, MIB):
        assert client.echo_batch(np.ones(size, np.uint8), timeout=PROMPT).sum() == size


def send_one_large_call(pipe, client):
    pipe.send("connected")
    pipe.recv()
    future = client.size.submit(np.ones(BUDGET // 2, np.uint8))
    pipe.send("submitted")
    assert future.result() == BUDGET // 2


@wire.on_sockets  # A call in shared memory appears whole or not at all.
def test_client_stopped_with_half_a_call_written_delays_nobody_and_goes_on_later(rig):
    server = spawn_server(rig, bind=bind_fill, max_buffered_bytes=BUDGET)
    bystander = rig.connect(server.address)
    child = spawn_client(rig, send_one_large_call, server.address)
    assert child.receive() == "connected"
    before = server.memory()
    server.freeze()  # So the client gets only as far as the kernel's buffers let it.
    child.send("go")
    assert child.receive() == "submitted"
    child.freeze()
    server.thaw()
    assert_served(bystander)
    assert bystander.size(1, timeout=PROMPT) == 1
    assert method_stats(bystander, "size")["calls"] == 1
    assert server.memory("VmHWM") - before < BUDGET // 2
    child.thaw()
    child.finish()


def write_until_told(pipe, client):
    sizes = itertools.cycle([1, 10_000, MIB, 10_000, 4 * MIB])
    while not pipe.poll():
        tensors = [np.ones(next(sizes), np.uint8) for _ in range(10)]
        futures = [client.echo_batch.submit(tensor) for tensor in tensors]
        assert all(map(np.array_equal, results(futures), tensors))


def test_client_stopped_at_any_moment_delays_nobody(rig):
    server = spawn_server(rig, bind=bind_fill, max_buffered_bytes=BUDGET)
    bystander = rig.connect(server.address)
    before = server.memory()
    child = spawn_client(rig, write_until_told, server.address)
    for _ in range(40):
        calls = method_stats(bystander, "echo_batch")["calls"]
        eventually(lambda calls=calls: method_stats(bystander, "echo_batch")["calls"] > calls)
        child.freeze()
        assert_served(bystander)
        child.thaw()
    child.send("enough")
    child.finish()
    assert server.memory("VmHWM") - before < BUDGET + SLACK


def ask_for_much(pipe, client, name, count):
    futures = [client[name].submit(tag % 256) for tag in range(count)]
    pipe.send("submitted")
    for tag in range(count):
        assert futures.pop(0).result()[-1] == tag % 256


@pytest.mark.parametrize(("name", "clients"), [("fill", 1), ("fill_batch", 1), ("fill_batch", 6)])
def test_clients_that_read_no_replies_delay_nobody_and_stay_within_the_budget(rig, name, clients):
    count = 6 * BUDGET // REPLY_BYTES // clients
    server = spawn_server(rig, bind=bind_fill, max_buffered_bytes=BUDGET)
    bystander = rig.connect(server.address)
    children = [
        spawn_client(rig, ask_for_much, server.address, name, count) for _ in range(clients)
    ]
    for child in children:
        assert child.receive() == "submitted"
    # The handler holds one batch.
    eventually(lambda: method_stats(bystander, name)["pending"] >= clients * count - 4)
    for child in children:
        child.freeze()
    before = server.memory()
    bystander.open()
    # It queues behind all of those calls, so by its reply each has been run or held back.
    assert bystander[name](7, timeout=PROMPT)[-1] == 7
    assert method_stats(bystander, name)["pending"] > 0
    assert server.memory("VmHWM") - before < BUDGET + SLACK
    for child in children:
        child.thaw()
    for child in children:
        child.finish()
    wait_for_pending(bystander, name, 0)


def flood(pipe, client, make_argument):
    argument = make_argument()
    for _ in range(1000):
        future = client.never.submit(argument, timeout=PATIENCE)
        pipe.send(None)
        assert not future.done()
    raise AssertionError("the sender was never held back")


def one_tensor():
    return np.ones(MIB, np.uint8)


def many_leaves():
    return [True] * 50_000


@pytest.mark.parametrize("make_argument", [one_tensor, many_leaves])
def test_calls_that_nobody_takes_stay_within_the_budget(rig, make_argument):
    server = spawn_server(rig, bind=bind_fill, max_buffered_bytes=BUDGET)
    bystander = rig.connect(server.address)
    before = server.memory()
    children = [spawn_client(rig, flood, server.address, make_argument) for _ in range(3)]
    for child in children:
        child.receive()
        while child.pipe.poll(0.2):
            child.receive()
    assert_served(bystander)
    assert server.memory("VmHWM") - before < BUDGET + SLACK
    for child in children:
        child.kill()
    wait_for_pending(bystander, "never", 0)


def test_congested_client_gets_no_credit_for_new_calls(local, caplog):
    queue = ferry.BatchQueue(1)
    server = local.server(max_buffered_bytes=BUDGET)
    server.bind_queue("f", queue, collate="list")
    server.start()
    peer = wire.Peer(local, server.address)
    first = peer.read_frame()
    assert first.type == wire.CREDIT
    peer.call("f", wire.NONE)
    queue.get(timeout=PATIENCE).reply([np.zeros(BUDGET, np.uint8)])

    # Calls that fail at once hold no credit, so only the unread reply stands in the way of more.
    for _ in range(first.id - 2):
        peer.call("missing", wire.NONE)
    peer.call("f", wire.NONE)
    wait_for_pending(server, "f", 1)
    peer.call("f", wire.NONE)
    eventually(lambda: "a call came without credit" in caplog.text)
    assert server.stats()["connections"] == 0
