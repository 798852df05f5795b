"""Rolls new versions of a model through four worker processes, while clients call it.

    python examples/rolling.py --rolls 10

Each roll writes new weights and sends the server SIGHUP. It prints how many calls have failed.
"""

import argparse
import collections
import functools
import multiprocessing
import os
import signal
import tempfile
import threading
from pathlib import Path

import numpy as np

import tensorferry as ferry

FEATURES = 64


def publish(folder: Path, version: int) -> None:
    """`save` replaces the file in one step, so a worker never reads half of it."""
    weights = np.random.default_rng(version).standard_normal((FEATURES, 8), np.float32)
    ferry.save(folder / "model.ferry", {"version": version, "weights": weights})


def setup(folder: Path, server: ferry.Server) -> None:
    """Runs in each worker as it starts."""
    model = ferry.load(folder / "model.ferry")

    def predict(rows: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "label": np.argmax(rows @ model["weights"], axis=1),
            "version": np.full(len(rows), model["version"]),
            "worker": np.full(len(rows), os.getpid()),
        }

    server.bind("predict", predict, batch_size=32)


def serve(folder: Path, workers: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process.
    ferry.serve_workers(
        functools.partial(setup, folder), "127.0.0.1:0", workers, advertise=folder / "address"
    )


class Load:
    """Clients that call without a pause, and what they have seen."""

    def __init__(self, address: str, count: int) -> None:
        self.calls = 0
        self.failures: collections.Counter[str] = collections.Counter()
        self._workers: dict[int, set[int]] = collections.defaultdict(set)  # By version.
        self._changed = threading.Condition()
        self._is_over = False
        self._threads = [threading.Thread(target=self._call, args=(address,)) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def _call(self, address: str) -> None:
        row = np.ones(FEATURES, np.float32)
        with ferry.Client(address, timeout=60) as client:
            while not self._is_over:
                try:
                    answer = client.predict(row)
                except ferry.Error as error:
                    with self._changed:
                        self.failures[str(error)] += 1
                    continue
                with self._changed:
                    self.calls += 1
                    workers = self._workers[int(answer["version"])]
                    if int(answer["worker"]) not in workers:
                        workers.add(int(answer["worker"]))
                        self._changed.notify()

    def wait_for(self, version: int, workers: int) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: len(self._workers[version]) >= workers, 120):
                raise SystemExit(f"version {version} has not reached all workers")

    def stop(self) -> None:
        self._is_over = True
        for thread in self._threads:
            thread.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rolls", type=int, default=10)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--clients", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        publish(folder, 0)
        server = multiprocessing.Process(target=serve, args=(folder, options.workers))
        server.start()
        assert server.pid is not None
        while not (folder / "address").exists():
            server.join(0.05)
            if server.exitcode is not None:
                raise SystemExit("the server has failed to start")
        load = Load((folder / "address").as_uri(), options.clients)
        try:
            load.wait_for(0, options.workers)
            for version in range(1, options.rolls + 1):
                publish(folder, version)
                os.kill(server.pid, signal.SIGHUP)
                load.wait_for(version, options.workers)
                print(
                    f"version {version} is on all workers, after {load.calls:,} calls", flush=True
                )
        except KeyboardInterrupt:
            pass
        finally:
            load.stop()
            server.terminate()
            server.join()
    for message, count in load.failures.most_common():
        print(f"{count} x {message}")
    print(f"{load.failures.total()} of {load.calls + load.failures.total():,} calls failed")


if __name__ == "__main__":
    main()
