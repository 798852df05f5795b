"""The long runs of worker processes: rolls under native and stock gRPC clients, and faults."""

import collections
import os
import random
import signal
from pathlib import Path

import pytest
from deploy.test_workers import APP, await_workers, connect, has_ended, roll_under_load, start
from support import PATIENCE, Rig, eventually, results

import tensorferry as ferry

RECORDING = """
import os, time

def record(number):
    with open("runs", "a") as file:
        file.write(f"{number}\\n")
    time.sleep(0.005)
    return number

def setup(server):
    server.bind("once", record)
    server.bind("again", record, idempotent=True)
"""


@pytest.mark.timeout(600)
def test_four_workers_roll_ten_times_and_no_call_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("app.py").write_text(APP)
    with Rig("shm") as rig:
        server, client, _ = roll_under_load(rig, workers=4, rolls=10)
        assert client.stats()["methods"]["echo"]["errors"] == 0
        server.process.terminate()
        server.finish()


@pytest.mark.timeout(600)
def test_workers_are_killed_and_frozen_at_random(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("app.py").write_text(RECORDING)
    choose = random.Random(0).choice
    with Rig("shm") as rig:
        server = start(rig, 3, grace=0.1, worker_timeout=3)
        client = connect(rig, server)
        failed = set()
        for index, fault in enumerate([signal.SIGKILL, signal.SIGSTOP, *[signal.SIGKILL] * 4]):
            victim = choose([pid for pid in await_workers(server, 3 + index) if not has_ended(pid)])
            numbers = range(100 * index + 1, 100 * index + 61)
            once = {number: client.once.submit(number) for number in numbers}
            again = [client.again.submit(-number) for number in numbers]
            once[numbers[5]].exception(PATIENCE)
            os.kill(victim, fault)
            assert results(again) == [-number for number in numbers]
            for number, future in once.items():
                if (error := future.exception(PATIENCE)) is not None:
                    assert isinstance(error, ferry.Unavailable)
                    assert error.may_have_run
                    failed.add(number)
            eventually(lambda victim=victim: has_ended(victim))
        runs = collections.Counter(map(int, Path("runs").read_text().split()))
        assert {count for number, count in runs.items() if number > 0} == {1}
        assert max(runs.values()) <= 2
        assert len({number for number in runs if number > 0} | failed) == 6 * 60
