"""The processes of the federated rows: workers, and a server that runs rounds."""

import concurrent.futures
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import tensorferry as ferry
from bench.child import answer, die_with_parent, orders
from bench.links.ferryd import become_ferryd
from bench.processes import Child, Team
from bench.work import Floats, WrongResult

WORKERS = 2
ROWS = 8
FEATURES = 16
RATE = 0.01


def train(weights: Any, rows: Any, targets: Any) -> Any:
    """One step of linear regression, on arrays or traced."""
    return weights - RATE * ((rows @ weights - targets) @ rows)


def start_workers(team: Team) -> tuple[list[Child], list[str]]:
    """The processes, and their addresses."""
    flags = ("--executor", "--op-threads", "1")
    workers = [team.spawn(become_ferryd, None, *flags) for _ in range(WORKERS)]
    return workers, [worker.receive() for worker in workers]


def check(got: Floats, expected: Floats) -> None:
    if got.dtype != np.float32 or not np.allclose(got, expected, rtol=1e-4, atol=1e-5):
        raise WrongResult("a round gave the wrong mean")


def time_rounds(addresses: list[str] | None, clients: int) -> None:
    """Answers a number of seconds with the time of one round. With no addresses it has a pool."""
    dice = np.random.default_rng(0)
    rows = dice.standard_normal((clients, ROWS, FEATURES), np.float32)
    targets = dice.standard_normal((clients, ROWS), np.float32)
    counts = dice.integers(1, 10, clients)
    function: Callable[..., Any] = train
    workers: Any = addresses
    if addresses is None:
        context = multiprocessing.get_context("fork")
        workers = concurrent.futures.ProcessPoolExecutor(WORKERS, context, die_with_parent)
    else:
        shapes = (FEATURES,), (ROWS, FEATURES), (ROWS,)
        function = ferry.computation(*(ferry.Spec(shape, "float32") for shape in shapes))(train)
    # One thread for each worker, as a pool's process has.
    with ferry.federated.Runtime(workers, max_threads=1 if addresses else WORKERS) as fed:
        data = fed.at_clients(rows), fed.at_clients(targets)
        weight = fed.at_clients(counts.tolist())
        answer("ready")
        for seconds in orders():
            began, rounds = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < seconds:
                weights = dice.standard_normal(FEATURES, np.float32)
                mean = fed.mean(fed.map(function, fed.broadcast(weights), *data), weight).get()
                rounds += 1
            steps = np.einsum("cr,crf->cf", rows @ weights - targets, rows)
            check(mean, np.average(weights - RATE * steps, axis=0, weights=counts))
            answer(elapsed / rounds)


def average_models(addresses: list[str], length: int) -> None:
    """Answers a number of clients once it has averaged as many float32[`length`] updates."""
    specs = ferry.Spec((length,), "float32"), ferry.Spec((), "float32")
    shift = ferry.computation(*specs)(lambda weights, offset: weights + offset)
    weights = np.random.default_rng(0).standard_normal(length, np.float32)
    with ferry.federated.Runtime(addresses) as fed:
        for clients in orders():
            offsets = np.linspace(0, 1, clients, dtype=np.float32)
            updates = fed.map(shift, fed.broadcast(weights), fed.at_clients(offsets))
            check(fed.mean(updates).get(), weights + 0.5)
            answer("done")
