"""Tokens, and peers that do not speak the protocol."""

import contextlib
import random
import select
import socket
import stat
import threading

import numpy as np
import pytest
from support import PATIENCE, eventually, method_stats

import tensorferry as ferry

TOKEN = "correct horse battery staple"


def dial(server):
    return socket.create_connection(("127.0.0.1", server.port), PATIENCE)


class Relay(contextlib.ExitStack):
    """Carries one TCP connection to a server, records it, and can replace what passes."""

    def __init__(self, server):
        super().__init__()
        self.recorded = {"request": b"", "reply": b""}
        self.rewrite = {"request": bytes, "reply": bytes}
        self._listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._listener.settimeout(PATIENCE)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        thread = threading.Thread(target=self._carry, args=(server,))
        thread.start()
        self.callback(thread.join)

    def _carry(self, server):
        with self._listener.accept()[0] as near, dial(server) as far:
            routes = {near: ("request", far), far: ("reply", near)}
            with contextlib.suppress(ConnectionError):
                while ready := select.select(list(routes), [], [], PATIENCE)[0]:
                    direction, destination = routes[ready[0]]
                    if not (data := ready[0].recv(1 << 16)):
                        return
                    self.recorded[direction] += data
                    destination.sendall(self.rewrite[direction](data))


def relayed_client(local, server, **options):
    relay = local.enter_context(Relay(server))
    client = local.client(relay.address, shared_memory=False, **options)
    client.connect()
    return relay, client


def assert_hangs_up_on(server, data):
    with dial(server) as peer, contextlib.suppress(ConnectionError):
        peer.sendall(data)
        while peer.recv(1 << 16):
            pass


def test_matching_tokens_connect_whatever_whitespace_surrounds_them(rig):
    assert rig.start(rig.server(token=TOKEN + "\n"), token=" " + TOKEN).echo(1) == 1


@pytest.mark.parametrize(
    ("ours", "theirs"), [(TOKEN, "wrong"), (TOKEN, TOKEN[:-1]), (TOKEN, None), (None, TOKEN)]
)
def test_unequal_tokens_are_unauthenticated(rig, ours, theirs):
    server = rig.server(token=ours)
    good = rig.start(server, token=ours)
    with pytest.raises(ferry.Unauthenticated, match="token") as caught:
        rig.client(server.address, token=theirs).echo(1)
    assert not caught.value.may_have_run
    assert TOKEN[:-1] not in str(caught.value)
    assert method_stats(server, "echo")["calls"] == 0
    assert good.echo(1) == 1


def test_both_sides_read_the_token_from_the_environment(rig, monkeypatch):
    monkeypatch.setenv("FERRY_TOKEN", TOKEN)
    server = rig.server()
    assert rig.start(server).echo(1) == 1
    assert rig.connect(server.address, token=TOKEN).echo(1) == 1
    with pytest.raises(ferry.Unauthenticated):
        rig.client(server.address, token="an argument wins").connect()


def test_token_is_never_sent_and_its_proof_cannot_be_replayed(local):
    server = local.server(token=TOKEN)
    server.start()
    relay, client = relayed_client(local, server, token=TOKEN)
    assert client.echo("in the clear") == "in the clear"
    for data in relay.recorded.values():
        assert b"in the clear" in data
        assert TOKEN.encode() not in data
    assert TOKEN not in repr(client) + repr(server)
    assert_hangs_up_on(server, relay.recorded["request"])
    assert method_stats(server, "echo")["calls"] == 1


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_listening_beyond_loopback_needs_a_token(local, address):
    with pytest.raises(ferry.InvalidArgument, match=r"token.*insecure"):
        local.server(address).start()


def test_socket_file_is_its_owners_alone(local):
    path = local.directory / "private.sock"
    local.server(f"unix:{path}").start()
    assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


@pytest.mark.parametrize(
    "data",
    [b"GET / HTTP/1.1\r\n\r\n" * 20, b"\xff" * 9000, bytes(9000), random.Random(0).randbytes(9000)],
    ids=["http", "ones", "zeros", "noise"],
)
def test_server_hangs_up_on_a_stranger_and_goes_on(local, data):
    server, client = local.serve()
    assert_hangs_up_on(server, data)
    assert client.f(1) == 1
    assert server.stats()["connections"] == 1


def test_silent_stranger_holds_up_neither_clients_nor_stop(local):
    server, _ = local.serve()
    with dial(server) as stranger:
        assert local.connect(server.address).f(1) == 1
        server.stop()
        while stranger.recv(1 << 16):
            pass


@pytest.mark.parametrize("direction", ["request", "reply"])
def test_malformed_frame_fails_only_its_connection(local, direction):
    server, bystander = local.serve()
    relay, client = relayed_client(local, server)
    assert client.f(1) == 1
    relay.rewrite[direction] = lambda data: b"\xff" * len(data)
    with pytest.raises(ferry.Error) as caught:
        client.f(np.ones(100))
    assert not isinstance(caught.value, ferry.DeadlineExceeded)
    assert bystander.f(2) == 2
    eventually(lambda: server.stats()["connections"] == 1)


def test_truncated_frame_never_reaches_the_handler(local):
    server, bystander = local.serve()
    relay, client = relayed_client(local, server)
    relay.rewrite["request"] = lambda data: data[: len(data) // 2]
    with pytest.raises(ferry.DeadlineExceeded):
        client.f(np.ones(1000), timeout=0.1)
    client.close()
    eventually(lambda: server.stats()["connections"] == 1)
    assert method_stats(server, "f")["batches"] == 0
    assert bystander.f(1) == 1
