"""Peers that do not keep to a stream's window."""

import itertools
import socket

import numpy as np
import pytest
from support import PATIENCE, eventually, method_stats

import tensorferry as ferry
from faults import wire

MIB = 1 << 20


def ask_for_stream(peer, number):
    call = wire.frame(wire.CALL, number, wire.tuple_head(0), flags=wire.AS_STREAM, name=b"f")
    peer.stream.sendall(call)


@pytest.mark.parametrize("link", ["unix"])
def test_client_that_opens_its_window_and_does_not_read_is_paused(rig):
    made = []

    def blocks():
        while True:
            made.append(None)
            yield np.zeros(MIB // 4, np.uint8)

    server = rig.server(max_buffered_bytes=8 * MIB)
    server.bind("f", blocks)
    client = rig.start(server)
    peer = wire.Peer(rig, server.address)
    ask_for_stream(peer, 1)
    eventually(lambda: made)
    for _ in range(100):
        peer.stream.sendall(wire.window(1, 2**63 - 1, 2**64 - 1))
        client.echo(0)
    eventually(lambda: len(made) > 8)
    assert len(made) <= 32
    assert method_stats(server, "f")["errors"] == 0
    frames = iter(peer.read_frame, None)
    items = (frame for frame in frames if frame.type == wire.ITEM)
    assert len(list(itertools.islice(items, 64))) == 64


@pytest.mark.parametrize("link", ["unix"])
def test_window_frames_that_fit_no_stream_change_nothing(rig):
    gate = rig.gate()
    server, _ = rig.serve(gate)
    peer = wire.Peer(rig, server.address)
    peer.call("f", wire.integer(7))
    peer.stream.sendall(wire.window(1, 99, 99) + wire.window(2, 99, 99))
    gate.open()
    assert peer.read_reply().payload == wire.integer(7)


def read_from_fake_server(rig, answer):
    """Returns the items and the error that a stream gets if a server sends `answer`."""
    listener = rig.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(PATIENCE)
    client = rig.client(f"127.0.0.1:{listener.getsockname()[1]}", shared_memory=False)
    stream = client.f.stream()
    last = client.f.submit()
    server = rig.enter_context(listener.accept()[0])
    for size, reply in ((64, wire.HELLO), (32, b"\1" + bytes(87)), (1, b"\1"), (32, answer)):
        assert len(server.recv(size, socket.MSG_WAITALL)) == size
        server.sendall(reply)
    server.sendall(wire.frame(wire.REPLY, 2, wire.NONE))
    assert last.result() is None  # So all has come before the first item is read.
    items = []
    with pytest.raises(ferry.Error) as caught:
        items.extend(stream)
    return items, caught.value


def items_of(count):
    return b"".join(wire.frame(wire.ITEM, 1, wire.integer(index)) for index in range(count))


def test_server_that_overruns_the_window_fails_only_that_stream(local):
    items, error = read_from_fake_server(local, items_of(1000))
    assert items == [*range(16)]
    assert "beyond the stream's window" in str(error)


def test_end_with_another_count_of_items_is_data_loss(local):
    answer = items_of(2) + wire.frame(wire.REPLY, 1, wire.integer(3))
    items, error = read_from_fake_server(local, answer)
    assert items == [0, 1]
    assert isinstance(error, ferry.DataLoss)


def test_malformed_item_is_not_skipped(local):
    answer = items_of(1) + wire.frame(wire.ITEM, 1, b"\xff") + items_of(1)
    items, error = read_from_fake_server(local, answer)
    assert items == [0]
    assert "malformed" in str(error)
