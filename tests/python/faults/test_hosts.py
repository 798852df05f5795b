"""Two hosts, as network namespaces that are joined to each other and to nothing else."""

import ctypes
import fcntl
import os
import random
import select
import shutil
import socket
import struct
import subprocess
import threading
import time
from multiprocessing.reduction import recv_handle, send_handle

import numpy as np
import pytest
from support import LINKS, PATIENCE, Rig, echo, eventually, results

import tensorferry as ferry
from faults.processes import MIB, spawn

SERVER_HOST = "198.18.0.1"
CLIENT_HOST = "198.18.0.2"
TOKEN = "secret"
PEER_TIMEOUT = 1.0
LATENESS = 0.5  # What a loaded machine may add.

_CLONE_NEWNET = 0x40000000
_TUNSETIFF = 0x400454CA
_IFF_TUN_WITHOUT_PREFIX = 0x1001


def become_host(pipe, host, make, *args):
    """Moves to a network of its own, hands over its cable, and runs the functions it is sent."""
    try:
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        cable = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(cable, _TUNSETIFF, struct.pack("16sH22x", b"wire", _IFF_TUN_WITHOUT_PREFIX))
    except OSError as error:
        pipe.send(error)
        return
    for command in (f"address add {host}/24 dev wire", "link set wire up"):
        subprocess.run(["ip", *command.split()], check=True)
    pipe.send(None)
    send_handle(pipe, cable, None)
    with make(*args) as subject:
        while function := pipe.recv():
            pipe.send(function(subject))


class Hosts:
    """Carries the packets of two hosts, and drops a share of `loss`."""

    def __init__(self, rig):
        self.loss = 0.0
        self.dropped = 0
        self._rig = rig
        self._cables = []

    def add_host(self, *args):
        process = spawn(self._rig, become_host, *args)
        if error := process.receive():
            pytest.skip(f"network namespaces and TUN devices are not allowed here: {error}")
        self._cables.append(recv_handle(process.pipe))
        self._rig.callback(os.close, self._cables[-1])
        if len(self._cables) == 2:
            stop, stopped = map(self._rig.enter_context, socket.socketpair())
            thread = threading.Thread(target=self._carry, args=(stopped,))
            thread.start()
            self._rig.callback(thread.join)
            self._rig.callback(stop.close)
        return process

    def _carry(self, stopped):
        dice = random.Random(0)
        routes = dict(zip(self._cables, reversed(self._cables), strict=True))
        while stopped not in (ready := select.select([stopped, *routes], [], [])[0]):
            for cable in ready:
                packet = os.read(cable, 1 << 16)
                if dice.random() < self.loss:
                    self.dropped += 1
                else:
                    os.write(routes[cable], packet)


class Network(Hosts):
    """A server's host and a client's."""

    def __init__(self, rig, peer_timeout):
        super().__init__(rig)
        shared = {"token": TOKEN, "peer_timeout": peer_timeout}
        self._server = self.add_host(SERVER_HOST, make_server, rig.server_options | shared)
        self.address = self.on_server(address_of)
        # It asks for shared memory, which it must not get.
        options = rig.client_options | shared | {"shared_memory": True, "timeout": PATIENCE}
        if tls := options.get("tls"):
            options["tls"] = ferry.Tls(ca=tls.ca, server_name="localhost")
        self.client = self.add_host(CLIENT_HOST, make_client, self.address, options)

    def on_server(self, function):
        self._server.send(function)
        return self._server.receive()

    def on_client(self, function):
        self.client.send(function)
        return self.client.receive()


@pytest.fixture(params=[name for name in LINKS if name in ("tcp", "tls")])
def rig(request):
    if not shutil.which("ip"):
        pytest.skip("setting up a network namespace needs iproute2")
    with Rig(request.param) as rig:
        yield rig


def make_server(options):
    server = ferry.Server("0.0.0.0:0", **options)
    server.bind("echo", echo)
    server.bind_queue("never", ferry.BatchQueue(1))
    server.start()
    return server


def make_client(address, options):
    return ferry.Client(address, **options)


def address_of(server):
    return server.address


def connections_and_pending(server):
    stats = server.stats()
    return stats["connections"], stats["methods"]["never"]["pending"]


def echo_counts(server):
    stats = server.stats()["methods"]["echo"]
    return stats["calls"], stats["errors"]


def echo_large(client):
    large = np.arange(MIB // 8)
    assert np.array_equal(client.echo(large), large)
    return client.transport


def echo_many(client):
    tensors = [np.arange(tag * 50) for tag in range(100)]
    futures = [client.echo.submit(tensor) for tensor in tensors]
    assert all(map(np.array_equal, results(futures), tensors))
    assert [client.echo(tag) for tag in range(20)] == list(range(20))


def block_until_failure(client):
    with pytest.raises(ferry.Unavailable, match="silent for peer_timeout") as caught:
        client.never()
    assert caught.value.may_have_run
    return time.monotonic()


def write_until_failure(client):
    """Its pings are stuck behind more than the socket takes."""
    error = client.echo.submit(np.zeros(16 * MIB, np.uint8)).exception(PATIENCE)
    assert isinstance(error, ferry.Unavailable)
    assert "silent for peer_timeout" in str(error)
    return time.monotonic()


def test_partition_is_noticed_by_both_sides_within_peer_timeout_and_service_resumes(rig):
    network = Network(rig, PEER_TIMEOUT)
    assert network.address.startswith(f"{SERVER_HOST}:")
    assert network.on_client(echo_large) == rig.transport
    network.client.send(block_until_failure)
    # Pings keep a connection alive past the timeout without a reply.
    assert not network.client.pipe.poll(1.5 * PEER_TIMEOUT)
    assert network.on_server(connections_and_pending) == (1, 1)

    network.loss = 1.0
    cut = time.monotonic()
    eventually(lambda: network.on_server(connections_and_pending) == (0, 0))
    assert time.monotonic() - cut < PEER_TIMEOUT + LATENESS
    assert network.client.receive() - cut < PEER_TIMEOUT + LATENESS

    network.client.send(echo_large)
    assert not network.client.pipe.poll(0.2)
    network.loss = 0.0
    assert network.client.receive() == rig.transport


def test_partition_is_noticed_in_the_middle_of_a_large_call_which_then_never_runs(rig):
    network = Network(rig, PEER_TIMEOUT)
    network.on_client(echo_large)
    network.loss = 1.0
    cut = time.monotonic()
    assert network.on_client(write_until_failure) - cut < PEER_TIMEOUT + LATENESS
    network.loss = 0.0
    network.on_client(echo_large)
    eventually(lambda: network.on_server(connections_and_pending) == (1, 0))
    assert network.on_server(echo_counts) == (2, 0)


def test_partition_shorter_than_peer_timeout_loses_nothing(rig):
    network = Network(rig, PATIENCE)
    network.on_client(echo_large)
    network.loss = 1.0
    network.client.send(echo_large)
    assert not network.client.pipe.poll(0.3)
    network.loss = 0.0
    network.client.receive()
    assert network.on_server(echo_counts) == (2, 0)


def test_packet_loss_costs_no_call_and_repeats_none(rig):
    network = Network(rig, PATIENCE)
    network.loss = 0.05
    network.on_client(echo_large)
    network.on_client(echo_many)
    assert network.dropped > 50
    assert network.on_server(echo_counts) == (121, 0)
