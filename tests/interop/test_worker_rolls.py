"""The long roll of worker processes, under native and stock gRPC clients."""

from pathlib import Path

import pytest
from faults.test_workers import APP, roll_under_load
from support import Rig


@pytest.mark.timeout(600)
def test_four_workers_roll_ten_times_and_no_call_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("app.py").write_text(APP)
    with Rig("shm") as rig:
        server, client, _ = roll_under_load(rig, workers=4, rolls=10)
        assert client.stats()["methods"]["echo"]["errors"] == 0
        server.process.terminate()
        server.finish()
