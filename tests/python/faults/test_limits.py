"""Past each limit comes a quick refusal that names it, with little memory to spare."""

import contextlib
import re
import select
import socket
import struct
import time

import numpy as np
import pytest
from support import BRIEF, PATIENCE, Rig, eventually, method_stats, wait_for_pending

import tensorferry as ferry
from faults import wire
from faults.processes import MIB, PROMPT, spawn_client, spawn_server
from faults.wire import SOCKET_LINKS, on_sockets

GIB = 1 << 30
SPARE_BYTES = 128 * MIB
MAX_LEAVES = 1 << 20
HANDSHAKE_SECONDS = 10
REFUSALS = (ferry.InvalidArgument, ferry.ResourceExhausted)


@contextlib.contextmanager
def promptly(seconds=PROMPT):
    started = time.monotonic()
    yield
    assert time.monotonic() - started < seconds


def capped_server(rig, **options):
    """Returns a server that can allocate only `SPARE_BYTES` more, and a client of it."""
    server = spawn_server(rig, **options)
    client = rig.connect(server.address)
    assert client.echo(1) == 1
    server.cap_memory(SPARE_BYTES)
    return server, client


def nested(depth):
    value = None
    for _ in range(depth):
        value = [value]
    return value


def untouched(size_bytes):
    """Takes address space and no memory."""
    return np.zeros(size_bytes, np.uint8)


def send_too_much(pipe, client):
    cycle = []
    cycle.append(cycle)
    exponential = [None]
    for _ in range(60):
        exponential = [exponential, exponential]
    cases = [
        (untouched(4 * GIB + 1), "max_message_bytes"),
        ([untouched(GIB)] * 5, "max_message_bytes"),
        (np.broadcast_to(np.uint8(0), 5 * GIB), "max_message_bytes"),
        (nested(65), "64"),
        (nested(100_000), "64"),
        (cycle, "64"),
        (np.ones((1,) * 33), "32"),
        ([None] * (MAX_LEAVES + 1), "1,?048,?576"),
        (exponential, "1,?048,?576|2,?097,?152"),
    ]
    pipe.send("ready")
    pipe.recv()
    for value, limit in cases:
        # Counting millions of leaves takes seconds of a core that other tests share.
        with promptly(PATIENCE), pytest.raises(REFUSALS, match=limit):
            client.size(value)
        assert client.echo(1) == 1
    assert method_stats(client, "size")["calls"] == 0


def test_client_with_little_memory_refuses_values_past_each_limit(rig):
    server, _ = capped_server(rig)
    child = spawn_client(rig, send_too_much, server.address)
    assert child.receive() == "ready"
    child.cap_memory(GIB // 2)  # Counting as far as the limit of leaves takes most of this.
    child.send("go")
    child.finish()


def bind_too_much(server):
    huge = untouched(4 * GIB + 1)
    makers = {
        "message": lambda: huge,
        "nesting": lambda: nested(66),  # One level is allowed for the list of a batch.
        "rank": lambda: np.ones((1,) * 33),
        "leaves": lambda: [None] * (MAX_LEAVES + 1),
    }
    server.bind("make", lambda name: makers[name]())


def test_result_past_each_limit_fails_only_its_call(rig):
    _, client = capped_server(rig, bind=bind_too_much)
    limits = {
        "message": "max_message_bytes",
        "nesting": "64",
        "rank": "32",
        "leaves": "1,?048,?576",
    }
    for name, limit in limits.items():
        with pytest.raises(ferry.Error, match=limit):
            client.make(name, timeout=PROMPT)
    assert client.echo(1) == 1


@on_sockets
def test_server_refuses_values_past_each_limit_from_a_client_that_does_not_check(rig):
    server, bystander = capped_server(rig)
    peer = wire.Peer(rig, server.address)
    cases = [
        (wire.tuple_head(1) * 66 + wire.NONE, "64"),  # One level is allowed for keywords.
        (wire.tuple_head(1) * 200_000 + wire.NONE, "64"),
        (wire.tensor_head(*[1] * 33) + b"\0", "32"),
        (wire.tuple_head(MAX_LEAVES + 1) + wire.NONE * (MAX_LEAVES + 1), "1,?048,?576"),
        (wire.tuple_head(1000) + wire.NONE * 1000, "declares fewer"),
        (wire.tuple_head(2**32 - 1) + wire.NONE, "count"),
        (wire.tuple_head(MAX_LEAVES) * 60 + wire.NONE * MAX_LEAVES, "count"),
        (wire.tensor_head(3 * GIB) + bytes(100), "ends inside"),
        (wire.tensor_head(2**40, 2**40), "overflowing"),
        (struct.pack("<BQ", 4, 3 * GIB), "ends inside"),
    ]
    for value, reason in cases:
        with promptly():
            peer.call("size", value)
            code, message = peer.read_error()
        assert code in [refusal.code for refusal in REFUSALS]
        assert re.search(reason, message), message
    peer.call("echo", wire.integer(7))
    assert peer.read_reply().payload == wire.integer(7)
    assert method_stats(bystander, "size")["batches"] == 0


@on_sockets
@pytest.mark.parametrize(
    ("claim", "reason"),
    [(4 * GIB + 1, "max_message_bytes"), (2**64 - 1, "max_message_bytes"), (3 * GIB, "memory")],
)
def test_message_past_the_limit_or_the_memory_is_refused_on_its_header(rig, claim, reason):
    server, bystander = capped_server(rig)
    peer = wire.Peer(rig, server.address)
    with promptly():
        peer.begin_call("size", claim)
        code, message = peer.read_error()
    assert code == ferry.ResourceExhausted.code
    assert reason in message
    peer.send_chunks(bytes(2 * SPARE_BYTES))
    assert bystander.size(np.ones(MIB)) == MIB


@on_sockets
def test_header_that_claims_more_than_arrives_commits_no_memory(rig):
    server = spawn_server(rig)
    bystander = rig.connect(server.address)
    before = server.memory()
    peers = [wire.Peer(rig, server.address) for _ in range(8)]
    for peer in peers:
        peer.begin_call("size", 4 * GIB)
        peer.send_chunks(bytes(1000))
    assert bystander.echo(1) == 1
    for peer in peers:
        peer.stream.shutdown(socket.SHUT_WR)
    eventually(lambda: bystander.stats()["connections"] == 1)
    # Each may have touched a huge page.
    assert server.memory("VmHWM") - before < len(peers) * 3 * MIB
    assert method_stats(bystander, "size")["calls"] == 0


def test_messages_that_each_fit_in_memory_all_pass(rig):
    _, client = capped_server(rig)
    # Any two fit, since a handler may let go of one only after the next has come.
    for size in (12, 14, 16, 20, 24, 28, 32, 40, 48):
        assert client.size(untouched(size * MIB)) == size * MIB


def test_calls_past_max_pending_are_refused_and_cost_no_memory(rig):
    _, client = capped_server(rig, bind=bind_short_queue)
    waiting = [client.short.submit(tag) for tag in range(100)]
    wait_for_pending(client, "short", 100)
    tensor = np.ones(MIB, np.uint8)
    for _ in range(2 * SPARE_BYTES // MIB):
        with pytest.raises(ferry.ResourceExhausted, match="max_pending") as caught:
            client.short(tensor, timeout=PROMPT)
        assert not caught.value.may_have_run
    waiting.pop().cancel()
    with pytest.raises(ferry.DeadlineExceeded):
        client.short(tensor, timeout=BRIEF)
    assert not any(future.done() for future in waiting)


def bind_short_queue(server):
    server.bind_queue("short", ferry.BatchQueue(1), max_pending=100)


@on_sockets
@pytest.mark.parametrize("start", [b"", wire.HELLO], ids=["at once", "after a hello"])
def test_handshake_that_goes_on_and_on_is_cut_off(rig, start):
    server, bystander = capped_server(rig)
    stream = wire.open_stream(rig, server.address)
    with promptly(), pytest.raises(OSError) as caught:
        stream.sendall(start)
        for _ in range(32):  # More than the kernel takes without the server's help.
            stream.sendall(b"\xff" * MIB)
    assert not isinstance(caught.value, TimeoutError)
    assert bystander.echo(1) == 1


def test_handshake_ends_after_ten_seconds_however_slowly_it_trickles():
    """All links at once, to wait only once."""
    with contextlib.ExitStack() as stack:
        rigs = [stack.enter_context(Rig(name)) for name in SOCKET_LINKS]
        servers = [capped_server(rig) for rig in rigs]
        before = [server.descriptors() for server, _ in servers]
        started = time.monotonic()
        pairs = list(zip(rigs, servers, strict=True))
        silent = [wire.dial(rig, server.address) for rig, (server, _) in pairs]
        trickling = [wire.open_stream(rig, server.address) for rig, (server, _) in pairs]
        for byte in wire.HELLO[: HANDSHAKE_SECONDS - 2]:
            for stream in trickling:
                stream.sendall(bytes([byte]))
            assert not select.select(silent, [], [], 1)[0]
        for stream in silent + trickling:
            wire.wait_for_hang_up(stream)
            assert HANDSHAKE_SECONDS <= time.monotonic() - started < HANDSHAKE_SECONDS + PROMPT
        assert [client.echo(1) for _, client in servers] == [1] * len(servers)
        assert [server.descriptors() for server, _ in servers] == before
