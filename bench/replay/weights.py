"""A model store and its readers."""

import time

import numpy as np

import tensorferry as ferry
from bench.child import answer, orders
from bench.links import LOOPBACK
from bench.links.ours import connect
from bench.work import Floats, WrongResult, same

LAYERS, LAYER_LENGTH = 25, 1_000_000
SIZE_BYTES = 4 * LAYERS * LAYER_LENGTH
WARM_UP, FETCH, CHECK = "warm up", "fetch", "check"


def layer(index: int, version: int) -> Floats:
    return np.arange(LAYER_LENGTH, dtype=np.float32) + (version * LAYERS + index)


def publish() -> None:
    """Publishes the next version for each order."""
    store = ferry.ModelStore()
    with ferry.Server(f"{LOOPBACK}:0") as server:
        server.mount("model", store)
        server.start()
        answer(server.address)
        for version, _ in enumerate(orders(), 1):
            answer(store.publish({f"layer{n}": layer(n, version) for n in range(LAYERS)}))


def read(address: str) -> None:
    """Answers FETCH with the clock once it has a new version, and CHECK by reading all of it."""
    store = ferry.ModelStore.connect(connect(address), "model")
    version = 0
    weights: dict[str, Floats] = {}
    answer("ready")
    for order in orders():
        if order == WARM_UP:
            answer(store.latest()[0])
        elif order == FETCH:
            version, weights = store.latest(newer_than=version)
            answer(time.monotonic())
        else:
            if not all(same(weights.pop(f"layer{n}"), layer(n, version)) for n in range(LAYERS)):
                raise WrongResult(f"version {version} arrived with other weights")
            answer(version)
