"""Three replicas are each stopped and started again, ten times, under load from 16 clients."""

import sys
from pathlib import Path

import numpy as np
import pytest
from stock.load import Load
from support import Child, Rig

ROLLS = 10

# Nothing else takes a port on these while a replica is away.
HOSTS = ("127.0.3.1", "127.0.3.2", "127.0.3.3")


@pytest.fixture
def start():
    """Gives a function that replaces the replica on an address's host."""

    def start(address):
        replicas.process.stdin.write(f"{address}\n".encode())
        pid, address = replicas.read_line().split()
        return int(pid), address

    with Child(sys.executable, Path(__file__).with_name("replicas.py")) as replicas:
        yield start


def roll(start, start_load, await_answers_from):
    pids, addresses = zip(*(start(f"{host}:0") for host in HOSTS), strict=True)
    start_load(addresses)
    for pid in pids:
        await_answers_from(pid)
    for address in addresses * ROLLS:
        await_answers_from(start(address)[0])


@pytest.mark.parametrize("link", ["shm", "tcp"])
def test_no_call_of_a_native_client_fails(start, link):
    def connect(addresses):
        client = rig.client(addresses)

        def call(number):
            row = np.int64([number])
            return (client.tag(row) if number % 2 else client.tag.submit(row).result()).tolist()

        return call

    def start_load(addresses):
        loads.append(Load(lambda: connect(list(addresses))))
        rig.callback(loads[0].finish)

    loads = []
    with Rig(link) as rig:
        roll(start, start_load, lambda pid: loads[0].await_answers_from(pid))
        assert loads[0].finish() == []


def test_no_call_of_a_stock_grpc_client_fails(start, triton):
    try:
        roll(
            start,
            lambda addresses: triton.run("start_load", addresses),
            lambda pid: triton.run("await_answers_from", pid),
        )
    finally:
        assert triton.run("finish_load") == []
