"""A buffer in this process and through each kind of link, and each kind of buffer."""

import pytest
from support import Rig

import tensorferry as ferry
from service.replay.buffers import mounted
from service.replay.kinds import Items, Windows


@pytest.fixture(params=["local", "shm", "tcp"])
def make(request):
    """Makes a buffer, and returns it or what stands for it."""
    if request.param == "local":
        yield ferry.Replay
        return
    with Rig(request.param) as rig:
        yield lambda *args, **options: mounted(rig, ferry.Replay(*args, **options))[1]


@pytest.fixture(params=[Items, Windows])
def kind(request):
    return request.param
