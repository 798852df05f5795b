"""A buffer in this process and through each kind of link."""

import pytest
from support import Rig

import tensorferry as ferry
from service.replay.buffers import mounted


@pytest.fixture(params=["local", "shm", "tcp"])
def make(request):
    """Makes a buffer, and returns it or what stands for it."""
    if request.param == "local":
        yield ferry.Replay
        return
    with Rig(request.param) as rig:
        yield lambda *args, **options: mounted(rig, ferry.Replay(*args, **options))[1]
