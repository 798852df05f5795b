"""Federated averaging on handwritten digits. The images never leave the workers.

    python examples/federated_averaging.py

That starts two workers on this machine. On several, set the same FERRY_TOKEN everywhere and run:

    python examples/federated_averaging.py worker --index 0 --of 2 --listen 0.0.0.0:7000
    python examples/federated_averaging.py worker --index 1 --of 2 --listen 0.0.0.0:7000
    python examples/federated_averaging.py server first-host:7000 second-host:7000

Each of 20 clients has mostly two of the digits. A round trains half of the clients, and goes on
without those of a worker that is lost. It needs scikit-learn.
"""

import argparse
import contextlib
import subprocess
import sys
from collections.abc import Iterator

import numpy as np
from sklearn.datasets import load_digits

import tensorferry as ferry

CLIENTS = 20
HELD_OUT = 360
LOCAL_STEPS = 10
LEARNING_RATE = 0.5
PATIENCE = 60.0

Model = dict[str, np.ndarray]
Shard = tuple[np.ndarray, np.ndarray]


def split_digits() -> tuple[Shard, dict[str, Shard]]:
    """The held-out images, and each client's. It stands in for data that is already apart."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32)
    dice = np.random.default_rng(0)
    held_out, rest = np.split(dice.permutation(len(labels)), [HELD_OUT])
    # Four images in five go to one of the four clients that favour their digit.
    favourite = (2 * labels[rest] + dice.integers(0, 4, len(rest))) % CLIENTS
    owners = np.where(dice.random(len(rest)) < 0.8, favourite, dice.integers(0, CLIENTS, len(rest)))
    shards = {f"client-{number:02}": rest[owners == number] for number in range(CLIENTS)}
    return (images[held_out], labels[held_out]), {
        name: (images[rows], labels[rows]) for name, rows in shards.items()
    }


def predict(model: Model, images: np.ndarray) -> np.ndarray:
    """Each class's log-probability."""
    logits = images @ model["weight"] + model["bias"]
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def run_worker(index: int, count: int, listen: str) -> None:
    shards = dict(list(split_digits()[1].items())[index::count])

    def train(model: Model, client: str) -> dict[str, object]:
        """Steps of gradient descent on one client's images."""
        images, labels = shards[client]
        targets = np.eye(10, dtype=np.float32)[labels]
        loss = -(predict(model, images) * targets).sum(axis=1).mean()
        for _ in range(LOCAL_STEPS):
            error = (np.exp(predict(model, images)) - targets) / len(labels)
            model["weight"] -= LEARNING_RATE * images.T @ error
            model["bias"] -= LEARNING_RATE * error.sum(axis=0)
        return {"model": model, "loss": loss, "examples": len(labels)}

    with ferry.Server(listen) as server:
        server.mount("executor", ferry.Executor())
        server.bind("clients", lambda: list(shards))
        server.bind("train", train)
        server.start()
        print(server.address, flush=True)
        server.serve()


def run_server(addresses: list[str], rounds: int) -> None:
    images, labels = split_digits()[0]
    workers = {}
    for address in addresses:
        with ferry.Client(address) as worker:
            workers[address] = worker.clients()
    model = {"weight": np.zeros((64, 10), np.float32), "bias": np.zeros(10, np.float32)}
    dice = np.random.default_rng(1)

    with ferry.federated.Runtime(workers, timeout=PATIENCE) as fed:
        everyone = sorted(fed.client_ids().clients)
        for number in range(1, rounds + 1):
            chosen = fed.select(dice.choice(everyone, (len(everyone) + 1) // 2, replace=False))
            updates = fed.map("train", fed.broadcast(model), chosen)
            mean = fed.mean(updates, weight=updates["examples"], min_clients=1)
            model = mean["model"].get()
            if mean.missing:
                print(f"round {number} went without {', '.join(map(str, mean.missing))}")
            if number % 10 == 0:
                print(f"round {number}: loss {mean['loss'].get():.3f}", flush=True)
    print(f"held-out accuracy {(predict(model, images).argmax(axis=1) == labels).mean():.3f}")


@contextlib.contextmanager
def start_workers(count: int) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(count):
            command = [sys.executable, __file__, "worker", f"--index={index}", f"--of={count}"]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        addresses = [process.stdout.readline().strip() for process in processes]
        if not all(addresses):
            sys.exit("a worker failed to start")
        yield addresses


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", nargs="?", choices=["worker", "server"], help="default: both")
    parser.add_argument("addresses", nargs="*", help="the workers', for the server")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--index", type=int, default=0, help="which worker this is, from 0")
    parser.add_argument("--of", type=int, default=2, help="how many workers there are")
    parser.add_argument("--listen", default="127.0.0.1:0", help="a worker's address")
    options = parser.parse_intermixed_args()
    if not 0 <= options.index < options.of:
        parser.error("--index must be at least 0, and less than --of")
    if (options.role == "server") != bool(options.addresses):
        parser.error("the server, and only the server, takes the workers' addresses")
    try:
        if options.role == "worker":
            run_worker(options.index, options.of, options.listen)
        elif options.role == "server":
            run_server(options.addresses, options.rounds)
        else:
            with start_workers(options.of) as addresses:
                run_server(addresses, options.rounds)
    except ferry.Error as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
