"""Clients and servers that cannot prove who they are."""

import certificates
import pytest
from support import PATIENCE, method_stats

import tensorferry as ferry
from faults.processes import PROMPT, spawn_server

TOKEN = "correct horse battery staple"


def bind_record(server):
    seen = []
    server.bind("record", lambda value: seen.append(value) or seen)


def assert_refused(client, reason):
    """Every way in fails at once, and does not wait for a better server."""
    attempts = [
        lambda: client.record("intruder", timeout=PROMPT),
        lambda: client.record.submit("intruder").result(PROMPT),
        lambda: client.connect(PROMPT),
        lambda: client.stats(timeout=PROMPT),
        lambda: client.methods(timeout=PROMPT),
    ]
    for attempt in attempts:
        with pytest.raises(ferry.Unauthenticated, match=reason) as caught:
            attempt()
        assert not caught.value.may_have_run
    assert client.transport is None


def assert_no_handler_ran(client):
    assert client.record("first", timeout=PATIENCE) == ["first"]
    assert method_stats(client, "record")["calls"] == 1
    assert client.stats()["connections"] == 1


@pytest.mark.parametrize("token", [None, "wrong"])
def test_missing_or_wrong_token_is_refused_and_no_handler_runs(rig, token):
    server = spawn_server(rig, bind=bind_record, token=TOKEN)
    assert_refused(rig.client(server.address, token=token), "token")
    assert_no_handler_ran(rig.connect(server.address, token=TOKEN))


# What is wrong with the client, and what its error says.
CASES = {
    "untrusted server": (lambda ids: ferry.Tls(*ids["client"], ca=ids["stranger"].cert), "certif"),
    "system's store": (lambda ids: ferry.Tls(*ids["client"]), "certif"),
    "wrong host name": (
        lambda ids: ferry.Tls(*ids["client"], ca=ids["ca"].cert, server_name="other.invalid"),
        "host ?name",
    ),
    "no client certificate": (lambda ids: ferry.Tls(ca=ids["ca"].cert), "certif"),
    "untrusted client": (lambda ids: ferry.Tls(*ids["stranger"], ca=ids["ca"].cert), "certif|ca"),
    "no TLS": (lambda ids: None, "(?i)tls"),
}


@pytest.fixture(scope="module")
def identities(tmp_path_factory):
    directory = tmp_path_factory.mktemp("identities")
    made = {name: certificates.issue(directory, name) for name in ("ca", "stranger")}
    for name in ("server", "client"):
        made[name] = certificates.issue(directory, name, issuer=made["ca"])
    return made


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("link", ["shm", "unix", "tls"])
def test_certificate_at_fault_is_refused_and_no_handler_runs(rig, identities, case):
    """TLS guards a Unix socket too, and the way to shared memory."""
    make_tls, reason = CASES[case]
    ca = identities["ca"].cert
    server = spawn_server(rig, bind=bind_record, tls=ferry.Tls(*identities["server"], ca=ca))
    assert_refused(rig.client(server.address, tls=make_tls(identities)), reason)
    assert_no_handler_ran(rig.client(server.address, tls=ferry.Tls(*identities["client"], ca=ca)))
