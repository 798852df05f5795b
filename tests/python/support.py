"""What the tests share: a rig for each link, handlers that wait, and child processes."""

import contextlib
import functools
import inspect
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import certificates
import numpy as np

import tensorferry as ferry

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LINKS = ("shm", "unix", "tcp", "tcp6", "tls")
PATIENCE = 30.0  # Bounds the waits that should end at once, so that a hang is a failure.
BRIEF = 0.05  # For the waits that are meant to run out.


def echo(value):
    return value


def eventually(condition):
    """Polls for a state that no event announces."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def method_stats(server, name):
    return server.stats()["methods"][name]


def wait_for_pending(server, name, count):
    eventually(lambda: method_stats(server, name)["pending"] == count)


def results(futures):
    return [future.result(PATIENCE) for future in futures]


def assert_same(got, expected):
    """Compares types, key order and bits, so that NaN equals NaN and -0.0 differs from 0.0.

    A NumPy scalar counts as an array of no axes, on either side.
    """
    if isinstance(expected, np.ndarray) and expected.dtype.kind in "OT":
        assert type(got) is np.ndarray
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tolist() == expected.tolist()
        return
    if isinstance(expected, np.ndarray | np.generic):
        got = np.asarray(got) if isinstance(got, np.generic) else got
        expected = np.asarray(expected)
        if not expected.dtype.isnative:
            expected = expected.byteswap().view(expected.dtype.newbyteorder())
        assert type(got) is np.ndarray
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.flags.c_contiguous
        assert got.flags.aligned
        assert got.flags.writeable
        identical = got.tobytes() == expected.tobytes()  # Spares pytest a diff of megabytes.
        assert identical, f"{got} != {expected}"
        return
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for got_item, expected_item in zip(got, expected, strict=True):
            assert_same(got_item, expected_item)
    else:
        assert repr(got) == repr(expected)


class Gate:
    """A handler that records its argument, waits until the gate opens, and echoes."""

    def __init__(self):
        self.seen = []
        self._entered = threading.Semaphore(0)
        self._open = threading.Event()

    def __call__(self, value):
        self.seen.append(value)
        self._entered.release()
        assert self._open.wait(PATIENCE)
        return value

    def wait_for_entry(self):
        assert self._entered.acquire(timeout=PATIENCE)

    def open(self):
        self._open.set()


class Rig(contextlib.ExitStack):
    """Makes servers and clients that talk over one link, and closes them on exit."""

    def __init__(self, link):
        super().__init__()
        self.link = link
        self.transport = link.removesuffix("6")
        self.shared_memory = link == "shm"
        # Not pytest's tmp_path, which can be longer than a socket's path may be.
        self.directory = Path(tempfile.mkdtemp(prefix="ferry"))
        self.server_options = {}
        self.client_options = {"shared_memory": self.shared_memory}
        if link == "tls":
            identity = certificates.issue(self.directory, "server")
            self.server_options["tls"] = ferry.Tls(*identity)
            self.client_options["tls"] = ferry.Tls(ca=identity.cert)
        self._owner = os.getpid()
        self.callback(shutil.rmtree, self.directory)
        self._sockets = 0
        self._gates = []

    def __exit__(self, *exception):
        if os.getpid() != self._owner:  # A forked child is on its way out.
            return False
        for gate in self._gates:
            gate.open()
        return super().__exit__(*exception)

    def new_address(self):
        if self.link == "unix":
            self._sockets += 1
            return f"unix:{self.directory}/{self._sockets}.sock"
        return "[::1]:0" if self.link == "tcp6" else "127.0.0.1:0"

    def vacant_address(self):
        """An address that one of our servers has just left."""
        with self.server() as server:
            server.start()
            return server.address

    def gate(self):
        self._gates.append(Gate())
        return self._gates[-1]

    def server(self, address=None, **options):
        """A server with "echo" bound, not yet started."""
        server = ferry.Server(address or self.new_address(), **self.server_options | options)
        self.callback(server.stop, grace=0)
        server.bind("echo", echo)
        return server

    def client(self, address, **options):
        """A client that has not connected yet."""
        options = {"timeout": PATIENCE, **self.client_options, **options}
        client = ferry.Client(address, **options)
        self.callback(client.close, grace=0)
        return client

    def connect(self, address, **options):
        client = self.client(address, **options)
        client.connect(timeout=PATIENCE)
        assert client.transport == self.transport
        return client

    def start(self, server, **options):
        """Starts `server` and returns a client of it."""
        server.start()
        return self.connect(server.address, **options)

    def serve(self, handler=echo, *args, **options):
        """Returns a running server with `handler` bound as "f", and a client of it."""
        server = self.server()
        server.bind("f", handler, *args, **options)
        return server, self.start(server)

    def serve_queue(self, batch_size, **options):
        """Returns a running server that sends "f" to a queue, a client, and the queue."""
        queue = ferry.BatchQueue(batch_size)
        server = self.server()
        server.bind_queue("f", queue, **options)
        return server, self.start(server), queue

    def spawn(self, function, *args):
        return self.enter_context(Child.of(function, *args))


class Child:
    """A process in a group of its own, so that whatever it forks ends with the test."""

    def __init__(self, *command, **options):
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by __exit__)
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
            start_new_session=True,
            **options,
        )

    @classmethod
    def of(cls, function, *args):
        """Runs a test module's function in a new interpreter. `args` must pickle."""
        module = function.__module__
        call = f"{module}.{function.__name__}(*pickle.loads({pickle.dumps(args)!r}))"
        return cls.python(f"import pickle, {module}; {call}")

    @classmethod
    def python(cls, source):
        # A shell's background job inherits an ignored SIGINT, and Python would keep it so.
        prologue = (
            f"import signal, sys; sys.path.insert(0, {str(HERE)!r})\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        )
        return cls(sys.executable, "-u", "-X", "faulthandler", "-c", prologue + source)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.__exit__(*exception)
        self._errors.close()

    @property
    def errors(self):
        return os.pread(self._errors.fileno(), 1 << 20, 0).decode(errors="replace")

    def read_line(self, timeout=PATIENCE):
        ready, _, _ = select.select([self.process.stdout], [], [], timeout)
        line = self.process.stdout.readline() if ready else b""
        assert line, f"the child printed no line:\n{self.errors}"
        return line.decode().strip()

    def finish(self, status=0, timeout=2 * PATIENCE):
        """Closes the child's input, checks its exit status and returns the rest of its output."""
        try:
            output, _ = self.process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            self.process.send_signal(signal.SIGABRT)  # Makes faulthandler show where it hangs.
            self.process.wait()
            raise AssertionError(f"the child hangs:\n{self.errors}") from None
        assert self.process.returncode == status, self.errors
        return output.decode()

    def kill(self):
        self.process.kill()
        self.finish(-signal.SIGKILL)


def isolated(test):
    """Runs `test(rig)` in a new interpreter, away from the frameworks' threads and memory."""

    @functools.wraps(test)
    def run(rig):
        source = (
            f"import support, {test.__module__} as module\n"
            f"with support.Rig({rig.link!r}) as rig: module.{test.__name__}.__wrapped__(rig)"
        )
        with Child.python(source) as child:
            child.finish()

    assert list(inspect.signature(test).parameters) == ["rig"]
    return run
