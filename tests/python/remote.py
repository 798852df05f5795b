"""What the tests of sessions share: an executor in either place, and an engine that can be held."""

import contextlib
import threading

import numpy as np
from support import PATIENCE, Rig

import tensorferry as ferry

INT = ferry.Spec((), "int32")
HOLD = np.int32(777)  # A graph that gets this as its first input waits for `HeldEngine.open`.
FAIL = np.int32(666)  # With this one it raises.


@ferry.computation(INT)
def add_one(x):
    return x + 1


@ferry.computation(INT, INT)
def add(a, b):
    return a + b


class HeldEngine(ferry.engines.OnnxRuntime):
    def __init__(self):
        super().__init__()
        self.compiles = 0
        self.releases = 0
        self.closes = 0
        self.heeds_cancel = True
        self.cancelled = threading.Event()
        self._entered = threading.Semaphore(0)
        self._open = threading.Event()

    def compile(self, graph):
        self.compiles += 1
        return super().compile(graph)

    def run(self, program, inputs, cancel):
        if inputs and np.any(inputs[0] == FAIL):
            raise ZeroDivisionError("the engine broke")
        if inputs and np.any(inputs[0] == HOLD):
            self._entered.release()
            while not self._open.wait(0.002):
                if cancel.requested and self.heeds_cancel:
                    self.cancelled.set()
                    raise ferry.Cancelled("stopped")
        return super().run(program, inputs, cancel)

    def release(self, program):
        self.releases += 1

    def close(self):
        self.closes += 1

    def wait_for_entry(self):
        assert self._entered.acquire(timeout=PATIENCE)

    def open(self):
        self._open.set()


class Site(Rig):
    """Makes executors, and sessions that reach them in this process or through a server."""

    def __init__(self, place):
        super().__init__("shm" if place == "local" else place)
        self.place = place

    def engine(self):
        self._gates.append(HeldEngine())
        return self._gates[-1]

    def host(self, executor, **methods):
        """A running server with `executor` mounted."""
        server = self.server()
        server.mount("executor", executor)
        for name, method in methods.items():
            server.bind(name, method)
        server.start()
        return server

    def opener(self, executor, **methods):
        """A function that opens sessions with `executor`, whose server has `methods`."""
        self.callback(executor.close)
        is_served = methods or self.place != "local"
        address = self.host(executor, **methods).address if is_served else None

        def open_session(**options):
            if self.place == "local":
                session = ferry.Session(executor, timeout=PATIENCE, **options)
            else:
                session = ferry.Session(address, timeout=PATIENCE, **self.client_options | options)
            assert session.transport == self.place
            self.callback(_close_quietly, session)
            return session

        return open_session

    def session(self, *args, **options):
        """A session with an executor of its own, which takes the arguments."""
        return self.opener(ferry.Executor(*args, **options))()


def _close_quietly(session):
    with contextlib.suppress(ferry.Error):
        session.close(0)
