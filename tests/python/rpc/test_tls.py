import contextlib
import logging
import pickle
import socket
import ssl
import subprocess
import threading
import types

import numpy as np
import pytest
from certificates import issue
from support import PATIENCE, assert_same, eventually, method_stats, results

import tensorferry as ferry
from tensorferry import Tls


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")
    ca = issue(folder, "ca")
    return types.SimpleNamespace(
        folder=folder,
        ca=ca.cert,
        server=issue(folder, "server", issuer=ca),
        client=issue(folder, "client", "DNS:client.test", issuer=ca),
        stranger=issue(folder, "stranger"),
    )


def start(rig, tls, address=None, **options):
    server = rig.server(address, tls=tls, **options)
    server.start()
    return server


def test_mutual_tls_with_a_token_carries_calls_and_pickles(local, pki):
    server = start(local, Tls(*pki.server, ca=pki.ca), token="secret")
    tls = Tls(*pki.client, ca=pki.ca)
    client = local.client(server.address, tls=tls, token="secret", shared_memory=False)
    with pickle.loads(pickle.dumps(client)) as copy:
        assert (client.echo(1), copy.echo(2)) == (1, 2)
        assert client.transport == copy.transport == "tls"


def test_same_host_client_moves_to_shared_memory_once_it_is_let_in(local, pki):
    server = start(local, Tls(*pki.server))
    assert local.connect(server.address, tls=Tls(ca=pki.ca)).echo(1) == 1


def test_name_may_be_dialled_given_or_implied_by_a_unix_socket(local, pki):
    other = start(local, Tls(*pki.client))
    assert local.client(other.address, tls=Tls(ca=pki.ca, server_name=" Client.test")).echo(1) == 1
    server = start(local, Tls(*pki.server))
    assert local.client(f"localhost:{server.port}", tls=Tls(ca=pki.ca)).echo(2) == 2
    server = start(local, Tls(*pki.server), f"unix:{local.directory}/socket")
    assert local.client(server.address, tls=Tls(ca=pki.ca)).echo(3) == 3


@pytest.mark.parametrize(
    ("hosts", "is_accepted"),
    [
        ("DNS:*.ferry.test", True),
        ("DNS:node*.ferry.test", False),
        ("DNS:*1.ferry.test", False),
        ("IP:127.0.0.1", False),
        (None, False),
    ],
)
@pytest.mark.parametrize("name", ["node1.ferry.test", "node1.ferry.test."])
def test_name_is_in_the_alternative_names_and_a_wildcard_is_whole(local, hosts, is_accepted, name):
    identity = issue(local.directory, "node1.ferry.test", hosts)
    server = start(local, Tls(*identity))
    client = local.client(server.address, tls=Tls(ca=identity.cert, server_name=name))
    if is_accepted:
        assert client.echo(1) == 1
    else:
        with pytest.raises(ferry.Unauthenticated, match=r"hostname mismatch.*subjectAltName"):
            client.echo(1)


REFUSALS = {
    "plain client": lambda pki: (Tls(*pki.server), None, "the server needs TLS"),
    "plain server": lambda pki: (None, Tls(ca=pki.ca), "does not speak TLS"),
    "other issuer": lambda pki: (Tls(*pki.stranger), Tls(ca=pki.ca), "not trusted: self-signed"),
    "system store": lambda pki: (Tls(*pki.server), Tls(), "not trusted: unable to get local"),
    "other host": lambda pki: (Tls(*pki.client), Tls(ca=pki.ca), "IP address mismatch"),
    "empty name": lambda pki: (Tls(*pki.client), Tls(ca=pki.ca, server_name=""), "mismatch"),
    "other name": lambda pki: (
        Tls(*pki.server),
        Tls(ca=pki.ca, server_name="a.test"),
        "hostname mismatch",
    ),
    "anonymous client": lambda pki: (
        Tls(*pki.server, ca=pki.ca),
        Tls(ca=pki.ca),
        "certificate required",
    ),
    "unknown client": lambda pki: (
        Tls(*pki.server, ca=pki.ca),
        Tls(*pki.stranger, ca=pki.ca),
        "unknown ca",
    ),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusal_names_its_cause(local, pki, case):
    server_tls, client_tls, cause = REFUSALS[case](pki)
    server = start(local, server_tls)
    with pytest.raises(ferry.Unauthenticated, match=cause):
        local.client(server.address, tls=client_tls).echo(1)
    assert method_stats(server, "echo")["calls"] == 0


@pytest.mark.parametrize(
    ("case", "line"),
    [
        ("unknown client", "the client's TLS certificate is not trusted"),
        ("anonymous client", "the client has no TLS certificate"),
        ("plain client", "refused a client without TLS"),
        ("plain server", "refused a client with TLS"),
    ],
)
def test_server_logs_whom_it_refused(local, pki, caplog, case, line):
    caplog.set_level(logging.INFO, "tensorferry")
    server_tls, client_tls, _ = REFUSALS[case](pki)
    with pytest.raises(ferry.Unauthenticated):
        local.client(start(local, server_tls).address, tls=client_tls).connect()
    eventually(lambda: line in caplog.text)


def test_encryption_alone_does_not_open_a_server_to_other_machines(local, pki):
    with pytest.raises(ferry.InvalidArgument, match="client certificates"):
        start(local, Tls(*pki.server), "0.0.0.0:0")
    server = start(local, Tls(*pki.server, ca=pki.ca), "0.0.0.0:0")
    assert local.client(f"127.0.0.1:{server.port}", tls=Tls(*pki.client, ca=pki.ca)).echo(1) == 1


def test_one_file_with_windows_line_ends_may_hold_key_and_certificate(local, pki):
    both = local.directory / "both.pem"
    text = pki.server.cert.read_text() + pki.server.key.read_text()
    both.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert local.client(start(local, Tls(both)).address, tls=Tls(ca=pki.ca)).echo(1) == 1


def test_unusable_files_are_named_when_the_server_is_made(pki):
    locked = pki.folder / "locked.key"
    command = ["openssl", "pkey", "-in", pki.server.key, "-aes128", "-passout", "pass:word"]
    subprocess.run([*command, "-out", locked], check=True)
    for tls, message in (
        (Tls(*pki.server, server_name="x" * 300), "server_name is longer"),
        (Tls(*pki.server, server_name=".test"), "must not begin with a dot"),
        (Tls(), "needs cert= on a server"),
        (Tls("missing.pem", pki.server.key), "certificate from /.*missing.pem: No such file"),
        (Tls(pki.server.cert), "key from .*server.pem: the file has none in PEM form"),
        (Tls(pki.server.key, pki.server.key), "certificate from .*server.key: the file has none"),
        (Tls(pki.server.cert, pki.client.key), "client.key does not belong to .*server.pem"),
        (Tls(pki.server.cert, locked), "has a password"),
        (Tls(*pki.server, ca=pki.server.key), "CA from .*server.key: the file has none"),
    ):
        with pytest.raises(ferry.InvalidArgument, match=message):
            ferry.Server("127.0.0.1:0", tls=tls)
    with pytest.raises(TypeError, match=r"must be a ferry\.Tls"):
        ferry.Client("127.0.0.1:1", tls=True)
    with pytest.raises(TypeError, match="not its text"):
        Tls(pki.server.cert.read_text())


def test_another_tls_library_reads_the_hello(local, pki):
    server = start(local, Tls(*pki.server))
    context = ssl.create_default_context(cafile=pki.ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    plain = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    with context.wrap_socket(plain, server_hostname="localhost") as stream:
        stream.sendall(b"\x89FERRY\r\n".ljust(64, b"\0"))
        assert stream.recv(8) == b"\x89FERRY\r\n"
        assert stream.version() == "TLSv1.3"


class Relay:
    """Passes one connection on in small pieces, and keeps what the client sent."""

    def __init__(self, rig, port):
        self.seen = bytearray()
        self.corrupts = False
        listener = rig.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=self._run, args=(listener, port), daemon=True).start()

    def _run(self, listener, port):
        with (
            listener.accept()[0] as client,
            socket.create_connection(("127.0.0.1", port)) as server,
        ):
            back = threading.Thread(target=self._pass, args=(server, client, bytearray()))
            back.start()
            self._pass(client, server, self.seen)
            back.join()

    def _pass(self, source, target, record):
        with contextlib.suppress(OSError):
            while data := source.recv(997):
                record += data
                if self.corrupts and record is self.seen:
                    data = data[:-1] + bytes([data[-1] ^ 1])
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)


def test_slow_path_sees_no_plain_text_and_cannot_change_a_call(local, pki):
    server = start(local, Tls(*pki.server))
    relay = Relay(local, server.port)
    client = local.client(relay.address, tls=Tls(ca=pki.ca), shared_memory=False)
    values = [b"top secret" * count for count in (1, 1000, 800_000, 3)]
    assert_same(results([client.echo.submit(value) for value in values]), values)
    assert len(relay.seen) > 8_000_000
    assert b"top secret" not in relay.seen
    assert b"FERRY" not in relay.seen
    relay.corrupts = True
    with pytest.raises(ferry.Unavailable):
        client.echo(1)
    assert method_stats(server, "echo")["calls"] == len(values)


def test_connection_outlasts_many_keys(local, pki):
    server = start(local, Tls(*pki.server))
    client = local.client(server.address, tls=Tls(ca=pki.ca), shared_memory=False)
    assert all(client.echo(number) == number for number in range(20_000))
    large = np.arange(1 << 22)
    assert all(np.array_equal(client.echo(large), large) for _ in range(10))


def test_features_name_the_tls_library():
    assert ferry.features()["tls"].startswith("OpenSSL 3")
