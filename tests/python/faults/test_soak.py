"""Every service in use at once, while clients are killed at random.

SOAK_SECONDS says for how long. A short run cannot judge memory, so `make soak` makes a long one.
"""

import collections
import contextlib
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import PATIENCE, Child, Rig, eventually

import tensorferry as ferry
from faults import workloads
from faults.processes import MIB, Process, spawn_server

SECONDS = float(os.environ.get("SOAK_SECONDS") or 5)
STAGES = 5
CLIENTS = 12
POOL_SECONDS = 25  # After which an idle process has given back what it kept warm.


def work(pipe, workload, addresses, seed, directory):
    tempfile.tempdir = directory
    generator = np.random.default_rng(seed)
    options = {"timeout": PATIENCE, "shared_memory": bool(generator.integers(2))}
    for _ in workload(addresses, options, generator):
        if pipe.poll():
            pipe.send(pipe.recv())


class Crowd:
    """Clients, each of which is replaced after it is killed."""

    def __init__(self, addresses, directory):
        self.kills = collections.Counter()
        self._shared = (addresses, str(directory))
        self._clients = []
        self._random = random.Random(0)

    def run(self, seconds):
        end = time.monotonic() + seconds
        try:
            while time.monotonic() < end:
                while len(self._clients) < CLIENTS:
                    self._add()
                time.sleep(self._random.uniform(0, 0.4))
                self._kill(self._random.randrange(CLIENTS))
            for _, client in self._clients:  # Each can still finish a round, so none hangs.
                client.send("there?")
                client.receive()
        finally:
            with contextlib.ExitStack() as stack:  # Ends them all, even if one has failed.
                for _ in self._clients:
                    stack.callback(self._kill, 0)

    def _add(self):
        seed = self.kills.total() + len(self._clients)
        workload = workloads.ALL[seed % len(workloads.ALL)]
        addresses, directory = self._shared
        self._clients.append((workload, Process(work, workload, addresses, seed, directory)))

    def _kill(self, index):
        workload, client = self._clients.pop(index)
        client.kill()  # Fails if it has ended by itself, as after a wrong result or a timeout.
        self.kills[workload.__name__] += 1


def usage_at_rest(pid, address):
    with ferry.Client(address) as client:
        eventually(lambda: not any(each["pending"] for each in client.stats()["methods"].values()))
    with ferry.Session(address) as session:
        eventually(lambda: session.stats()["executor"]["sessions"] <= 2)  # ferryd has one itself.
        eventually(lambda: session.stats()["executor"]["values"] == 0)
    process = psutil.Process(pid)
    return process.memory_info().rss / MIB, process.num_fds(), process.num_threads()


@pytest.mark.timeout(SECONDS + 600)
def test_no_wrong_result_no_hang_and_flat_memory():
    is_long = SECONDS > 60
    with Rig("shm") as rig:
        python = spawn_server(rig, bind=workloads.bind)
        ferryd = rig.enter_context(Child(Path(sys.executable).parent / "ferryd", "--executor"))
        servers = {python.pid: python.address, ferryd.process.pid: ferryd.read_line()}
        crowd = Crowd(list(servers.values()), rig.directory)
        history = []
        for stage in range(STAGES):
            crowd.run(SECONDS / STAGES)
            time.sleep(POOL_SECONDS * is_long)
            history.append([usage_at_rest(*server) for server in servers.items()])
            print(f"stage {stage}: MiB, descriptors and threads of each server: {history[-1]}")
    print(dict(crowd.kills))
    assert len(crowd.kills) == len(workloads.ALL)
    if is_long:  # The first stage fills the replay buffer, the caches and the allocator's arenas.
        growth = np.subtract(history[-1], np.max(history[:2], axis=0))
        assert (growth <= (16, 2, 2)).all(), history
