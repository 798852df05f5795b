"""Two hosts, as network namespaces that are joined to each other and to nothing else."""

import contextlib
import os
import subprocess
import sys

import numpy as np
import pytest
from support import HERE, PATIENCE, Child, echo

import tensorferry as ferry

SERVER_HOST = "198.18.0.1"
CLIENT_HOST = "198.18.0.2"
PEER_TIMEOUT = 0.5


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"ferry-{os.getpid()}-{side}" for side in ("server", "client")]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "wire", "type", "veth",
               "peer", "name", "wire", "netns", names[1])  # fmt: skip
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need iproute2 and root: {error}")
        for name, host in zip(names, (SERVER_HOST, CLIENT_HOST), strict=True):
            ip("-n", name, "address", "add", f"{host}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
        yield names


def run_on(host, function, *args):
    source = (
        f"import sys; sys.path.insert(0, {str(HERE)!r}); "
        f"import {__name__}; {__name__}.{function.__name__}(*{args!r})"
    )
    return Child("ip", "netns", "exec", host, sys.executable, "-u", "-c", source)


def serve_on_all_interfaces():
    with ferry.Server("0.0.0.0:0", token="secret", peer_timeout=PEER_TIMEOUT) as server:
        server.bind("echo", echo)
        server.bind_queue("never", ferry.BatchQueue(1))
        server.start()
        print(server.address)
        sys.stdin.read()


def call_through_a_partition(address):
    client = ferry.Client(address, token="secret", peer_timeout=PEER_TIMEOUT, timeout=PATIENCE)
    large = np.arange(1 << 20)
    assert np.array_equal(client.echo(large), large)
    assert client.transport == "tcp"

    # Pings keep a connection alive through several timeouts without a reply.
    waiting = client.never.submit()
    with pytest.raises(ferry.DeadlineExceeded):
        waiting.result(timeout=3 * PEER_TIMEOUT)

    ip("address", "flush", "dev", "wire")
    with pytest.raises(ferry.Unavailable, match="silent for peer_timeout") as raised:
        waiting.result()
    assert raised.value.may_have_run

    ip("address", "add", f"{CLIENT_HOST}/24", "dev", "wire")
    assert client.echo(1) == 1


def test_client_on_another_host_notices_a_partition_and_comes_back(hosts):
    with run_on(hosts[0], serve_on_all_interfaces) as server:
        address = server.read_line()
        assert address.startswith(f"{SERVER_HOST}:")
        with run_on(hosts[1], call_through_a_partition, address) as client:
            client.finish()
        server.finish()
