"""Clients and servers that cannot prove who they are."""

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
