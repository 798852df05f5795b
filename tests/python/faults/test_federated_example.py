"""The federated example, by itself and role by role on two hosts."""

import contextlib
import os
import re
import shutil
import sys

import pytest
from support import ROOT, Child

from faults.test_hosts import CLIENT_HOST, SERVER_HOST, TOKEN, Hosts

EXAMPLE = (sys.executable, ROOT / "examples" / "federated_averaging.py")


def accuracy_in(output):
    return float(re.search(r"^held-out accuracy (\S+)$", output, re.MULTILINE)[1])


def test_example_learns_and_leaves_no_worker():
    with Child(*EXAMPLE) as child:
        assert accuracy_in(child.finish()) > 0.9
        with pytest.raises(ProcessLookupError):
            os.killpg(child.process.pid, 0)


@contextlib.contextmanager
def play(*roles):
    with contextlib.ExitStack() as stack:
        environment = os.environ | {"FERRY_TOKEN": TOKEN}
        yield [stack.enter_context(Child(*EXAMPLE, *role, env=environment)) for role in roles]


def first_lines(children):
    return [child.read_line() for child in children]


def output_of(children):
    return children[0].finish()


def add_host(rig, hosts, address, *roles):
    host = hosts.add_host(address, play, *roles)
    rig.callback(host.finish)
    rig.callback(host.send, None)  # Which ends its children, as killing it would not.
    return host


@pytest.mark.skipif(not shutil.which("ip"), reason="a network namespace needs iproute2")
def test_example_runs_across_hosts_with_a_token(local):
    hosts = Hosts(local)
    roles = [("worker", f"--index={index}", "--listen=0.0.0.0:0") for index in range(2)]
    workers = add_host(local, hosts, SERVER_HOST, *roles)
    workers.send(first_lines)
    addresses = workers.receive()
    assert all(address.startswith(f"{SERVER_HOST}:") for address in addresses)
    server = add_host(local, hosts, CLIENT_HOST, ("server", *addresses))
    server.send(output_of)
    output = server.receive()
    assert accuracy_in(output) > 0.9
    assert "went without" not in output
