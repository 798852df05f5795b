"""Servers and clients in processes that a test can kill, freeze, cap and measure.

They are forked from a process that has already imported the package, so one starts in milliseconds.
"""

import multiprocessing
import os
import re
import resource
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
from support import PATIENCE, echo, eventually

import tensorferry as ferry

MIB = 1 << 20
PROMPT = 5.0  # Far above what a loaded machine needs, and below every default timeout.

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["asyncio", "numpy", "onnx", "psutil", "pytest", "tensorferry"])


class Process:
    """Runs `function(pipe, *args)`, where `pipe` leads to `send` and `receive`."""

    def __init__(self, function, *args):
        self.pipe, far_end = _context.Pipe()
        with far_end:
            self._process = _context.Process(target=function, args=(far_end, *args))
            self._process.start()
        self.pid = self._process.pid
        self._has_ended = False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        """Fails if the process has crashed or raised."""
        if not self._has_ended:
            self._process.kill()
            self._end(0, -signal.SIGKILL)

    def send(self, message):
        self.pipe.send(message)

    def receive(self):
        assert self.pipe.poll(PATIENCE), "the child said nothing"
        return self.pipe.recv()

    def finish(self):
        self._end(0)

    def kill(self):
        self._process.kill()
        self._end(-signal.SIGKILL)

    def _end(self, *statuses):
        self._process.join(2 * PATIENCE)
        status = self._process.exitcode
        assert status is not None, "the child hangs"
        self._has_ended = True
        self._process.close()
        self.pipe.close()
        assert status in statuses

    def freeze(self):
        """Returns once every thread stands still."""
        os.kill(self.pid, signal.SIGSTOP)
        tasks = Path(f"/proc/{self.pid}/task")
        eventually(lambda: all("\nState:\tT" in s.read_text() for s in tasks.glob("*/status")))

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def descriptors(self):
        return psutil.Process(self.pid).num_fds()

    def memory(self, field="VmRSS"):
        """Bytes, by their name in /proc. "VmHWM" is the most that has ever been resident."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(rf"^{field}:\s*(\d+) kB", status, re.MULTILINE)[1]) << 10

    def cap_memory(self, spare_bytes):
        """Makes allocations fail past `spare_bytes` more, whether they are touched or not."""
        cap = self.memory("VmData") + spare_bytes
        resource.prlimit(self.pid, resource.RLIMIT_DATA, (cap, cap))


def spawn(rig, function, *args):
    return rig.enter_context(Process(function, *args))


def spawn_client(rig, function, address, *args, **options):
    """Runs `function(pipe, client, *args)` with a client that is connected over the rig's link."""
    options = {"timeout": PATIENCE, **rig.client_options, **options}
    return spawn(rig, _run_client, function, address, options, rig.transport, args)


def spawn_server(rig, address=None, *, bind=None, **options):
    """A server that is listening at `.address`. `bind(server)` may add methods to it."""
    options = {**rig.server_options, **options}
    process = spawn(rig, _run_server, address or rig.new_address(), options, bind)
    process.address = process.receive()
    return process


def _run_client(pipe, function, address, options, transport, args):
    with ferry.Client(address, **options) as client:
        client.connect()
        assert client.transport == transport
        function(pipe, client, *args)


def _run_server(pipe, address, options, bind):
    def hang(*_):
        pipe.send("running")
        threading.Event().wait()

    server = ferry.Server(address, **options)
    server.bind("echo", echo)
    server.bind("hang", hang)
    server.bind("size", np.size)
    server.bind_queue("never", ferry.BatchQueue(1))
    if bind:
        bind(server)
    server.start()
    pipe.send(server.address)
    pipe.recv()  # Raises once the test's process has gone.
