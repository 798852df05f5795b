"""Servers in processes of their own."""

import contextlib
import sysconfig
from pathlib import Path

import numpy as np
from support import Child

FERRYD = Path(sysconfig.get_path("scripts"), "ferryd")
WEIGHTS = np.arange(12, dtype=np.float32).reshape(4, 3)


@contextlib.contextmanager
def serving(*command):
    """Gives the process with its `address`, and checks that it ends well after SIGTERM."""
    with Child(*command) as server:
        server.address = server.read_line()
        yield server
        server.process.terminate()
        server.finish()
