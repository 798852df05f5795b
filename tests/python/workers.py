"""Workers for clusters, each a process of its own."""

import contextlib
import itertools
import sysconfig
from pathlib import Path

from faults.processes import Process
from support import PATIENCE, Child

import tensorferry as ferry

FERRYD = Path(sysconfig.get_path("scripts"), "ferryd")

_numbers = itertools.count()


def new_name():
    """A variable's name that no other test has left on the workers."""
    return f"v{next(_numbers)}"


def device_of(job, task, cpu=0):
    return f"/job:{job}/replica:0/task:{task}/device:CPU:{cpu}"


def cluster_of(jobs, **options):
    return ferry.Cluster(jobs, **{"timeout": PATIENCE, **options})


class Ferryd(contextlib.ExitStack):
    """`ferryd --executor`, which can be restarted with the same arguments."""

    def __init__(self, *arguments, **options):
        super().__init__()
        self._command = (FERRYD, "--executor", *arguments)
        self._options = options
        self.start()

    def start(self):
        self._child = self.enter_context(Child(*self._command, **self._options))
        self.address = self._child.read_line()

    def kill(self):
        self._child.kill()

    def restart(self):
        self.kill()
        self.start()


class PythonWorker(Process):
    """A `Server` with an executor, and a method "held" that echoes once `release` is called."""

    def __init__(self):
        super().__init__(_serve)
        self.address = self.receive()

    def release(self):
        self.send(None)


def _serve(pipe):
    def held(value):
        pipe.recv()
        return value

    with ferry.Server("127.0.0.1:0") as server:
        server.mount("executor", ferry.Executor())
        server.bind("held", held)
        server.start()
        pipe.send(server.address)
        server.wait()
