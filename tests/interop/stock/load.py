"""Steady load from many clients, of any library. It does not import tensorferry."""

import itertools
import threading
import time

CLIENTS = 16
PATIENCE = 30.0


class Load:
    """`connect()` gives a function that sends a number, and returns that and the server's pid."""

    def __init__(self, connect):
        self._failures = []
        self._pids = [set() for _ in range(CLIENTS)]
        self._is_over = threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=(connect(), pids), daemon=True)
            for pids in self._pids
        ]
        for thread in self._threads:
            thread.start()

    def _run(self, call, pids):
        for number in itertools.takewhile(lambda _: not self._is_over.is_set(), itertools.count()):
            try:
                echoed, pid = call(number)
                assert echoed == number
                pids.add(pid)
            except Exception as error:
                self._failures.append(f"{type(error).__name__}: {error}")
                self._is_over.set()

    def await_answers_from(self, pid):
        """Until every client has had one."""
        deadline = time.monotonic() + PATIENCE
        while not all(pid in pids for pids in self._pids):
            assert not self._is_over.wait(0.01), self._failures
            assert time.monotonic() < deadline, f"some client has no answer from {pid}"

    def finish(self):
        """Returns the failures."""
        self._is_over.set()
        for thread in self._threads:
            thread.join()
        return self._failures
