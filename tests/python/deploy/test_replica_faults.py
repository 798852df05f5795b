"""Replicas that are killed, frozen or cut off."""

import collections
import functools
import os
import random
import shutil
import socket
import threading

import pytest
from faults.processes import spawn_client, spawn_server
from faults.test_hosts import CLIENT_HOST, SERVER_HOST, TOKEN, Hosts, address_of
from support import BRIEF, PATIENCE, Rig, eventually, results

import tensorferry as ferry

PEER_TIMEOUT = 3.0  # Longer than a loaded machine stalls.


@pytest.fixture
def rig():
    with Rig("unix") as rig:
        rig.client_options["shared_memory"] = True
        yield rig


def bind_recorders(journal, server):
    """Each run leaves its number in the journal. A number's first run hangs if it is negative."""
    descriptor = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def record(number):
        hangs = number < 0 and number not in runs(journal)
        os.write(descriptor, f"{number}\n".encode())
        if hangs:
            threading.Event().wait()
        return number

    server.bind("once", record)
    server.bind("again", record, idempotent=True)
    server.bind("pid", os.getpid)


def runs(journal):
    return collections.Counter(map(int, journal.read_text().split()))


def start_replicas(rig, count):
    bind = functools.partial(bind_recorders, rig.directory / "journal")
    servers = [spawn_server(rig, bind=bind) for _ in range(count)]
    client = rig.client([server.address for server in servers])
    eventually(lambda: set(client.replica_states().values()) == {"serving"})
    return servers, client, bind


def test_kills_repeat_no_plain_call_and_lose_no_idempotent_one(rig):
    servers, client, bind = start_replicas(rig, 3)
    dice = random.Random(0)
    once = {}
    for first in range(0, 2000, 400):
        index = dice.randrange(3)
        victim = servers[index]
        again = {}
        freeze_at = first + 2 * dice.randrange(150)
        for number in range(first, first + 400, 2):
            if number == freeze_at:
                victim.freeze()  # So that the kill finds calls on their way.
            once[number] = client.once.submit(number)
            again[number + 1] = client.again.submit(number + 1)
        victim.kill()
        assert results(again.values()) == list(again)
        servers[index] = spawn_server(rig, victim.address, bind=bind)
        eventually(lambda pid=servers[index].pid: client.pid() == pid)

    errors = {number: future.exception(PATIENCE) for number, future in once.items()}
    counts = runs(rig.directory / "journal")
    for number, error in errors.items():
        if error is None:
            assert (once[number].result(), counts[number]) == (number, 1)
        else:
            assert isinstance(error, ferry.Unavailable)
            assert error.may_have_run
            assert counts[number] <= 1
    assert max(counts.values()) <= 2


def test_call_that_kills_its_replicas_stops_after_two(rig):
    def count_connected():
        return list(client.replica_states().values()).count("serving")

    servers = [spawn_server(rig, bind=bind_poison) for _ in range(3)]
    client = rig.client([server.address for server in servers])
    eventually(lambda: count_connected() == 3)
    with pytest.raises(ferry.Unavailable, match="lost the connection") as caught:
        client.poison()
    assert caught.value.may_have_run
    assert count_connected() == 1
    assert client.echo(1) == 1


def bind_poison(server):
    server.bind("poison", lambda: os._exit(0), idempotent=True)


def test_frozen_replica_is_shunned_after_a_deadline_until_it_thaws(rig):
    (frozen, healthy), client, _ = start_replicas(rig, 2)

    def is_shunned():
        client.pid.submit(timeout=BRIEF).exception(PATIENCE)
        return client.replica_states() == {frozen.address: "silent", healthy.address: "serving"}

    frozen.freeze()
    eventually(is_shunned)
    assert {client.pid() for _ in range(20)} == {healthy.pid}
    frozen.thaw()
    eventually(lambda: client.pid() == frozen.pid)


def test_first_call_does_not_wait_for_an_address_that_never_answers(rig):
    mute = rig.enter_context(socket.create_server(("127.0.0.1", 0)))
    dead = f"127.0.0.1:{mute.getsockname()[1]}"
    server = rig.server()
    server.start()
    client = rig.client([dead, server.address])
    assert client.echo(1) == 1
    assert client.replica_states() == {dead: "connecting", server.address: "serving"}


def make_replica(journal):
    server = ferry.Server("0.0.0.0:0", token=TOKEN, peer_timeout=PATIENCE)
    bind_recorders(journal, server)
    server.start()
    return server


def make_client(addresses):
    return ferry.Client(addresses, token=TOKEN, peer_timeout=PEER_TIMEOUT, timeout=PATIENCE)


def reach(pid, client):
    eventually(lambda: got(client.pid.submit()) == pid)


def got(future):
    return None if future.exception(PATIENCE) else future.result()


def submit_hanging(client):
    client._held = client.once.submit(-1), client.again.submit(-2)


def collect_hanging(client):
    once, again = client._held
    error = once.exception(PATIENCE)
    return type(error), error.may_have_run, again.result(PATIENCE)


@pytest.mark.parametrize("fault", ["cut", "freeze"])
def test_replica_on_another_host_is_left_after_peer_timeout_and_used_once_it_is_back(rig, fault):
    if not shutil.which("ip"):
        pytest.skip("setting up a network namespace needs iproute2")
    journal = rig.directory / "journal"
    network = Hosts(rig)
    far = network.add_host(SERVER_HOST, make_replica, journal)
    far.send(address_of)
    near = rig.server(token=TOKEN)
    bind_recorders(journal, near)
    caller = network.add_host(CLIENT_HOST, make_client, [far.receive(), near.address])

    def on_client(function):
        caller.send(function)
        return caller.receive()

    on_client(functools.partial(reach, far.pid))
    on_client(submit_hanging)
    eventually(lambda: runs(journal) == {-1: 1, -2: 1})
    near.start()
    if fault == "cut":
        network.loss = 1.0
    else:
        far.freeze()
    assert on_client(collect_hanging) == (ferry.Unavailable, True, -2)
    assert runs(journal) == {-1: 1, -2: 2}
    on_client(functools.partial(reach, os.getpid()))
    network.loss = 0.0
    far.thaw()
    on_client(functools.partial(reach, far.pid))


def submit_when_told(pipe, client):
    while pipe.recv():
        pipe.send(client.who.submit().result(PATIENCE))


def test_client_of_one_address_that_stood_still_through_a_stop_submits_to_the_successor(rig):
    place = f"file://{rig.directory}/address"

    def start(number):
        server = rig.server(advertise=place)
        server.bind("who", lambda: number)
        server.start()
        return server

    server = start(0)
    rig.transport = "shm"
    caller = spawn_client(rig, submit_when_told, place)
    for number in range(1, 6):
        caller.send(True)
        assert caller.receive() == number - 1
        caller.freeze()
        old, server = server, start(number)
        old.stop()
        caller.send(True)
        caller.thaw()
        assert caller.receive() == number
