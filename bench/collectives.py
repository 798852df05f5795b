"""One rank of the all-reduce row: python -m bench.collectives ROUNDS [RANK RENDEZVOUS].

It uses Gloo with a rendezvous, and otherwise MPI.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import tensorferry as ferry
from bench.child import answer

RANKS = 2
LENGTH = 4 << 20
CALLS_A_ROUND = 15

# A group, this rank's input, and a call of the engine itself that leaves the input as it is.
Setup = tuple[ferry.Group, Any, Callable[[], Any]]


def on_mpi() -> Setup:
    from mpi4py import MPI

    given = np.full(LENGTH, MPI.COMM_WORLD.rank + 1, np.float32)
    result = np.empty_like(given)

    def direct() -> Any:
        MPI.COMM_WORLD.Allreduce(given, result)
        return result

    return ferry.Group.from_mpi(), given, direct


def on_gloo(rank: str, rendezvous: str) -> Setup:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", rendezvous, rank=int(rank), world_size=RANKS)
    given = torch.full((LENGTH,), int(rank) + 1.0)
    result = torch.empty_like(given)

    def direct() -> Any:
        dist.all_reduce(result.copy_(given))
        return result

    return ferry.Group.from_torch(), given, direct


def main(rounds: str, *place: str) -> None:
    group, given, direct = on_gloo(*place) if place else on_mpi()
    sides = [lambda: group.all_reduce(given), direct]

    def time_call(side: Callable[[], Any]) -> float:
        group.barrier()
        start = time.perf_counter()
        result = side()
        seconds = time.perf_counter() - start
        if not result[0] == result[-1] == RANKS * (RANKS + 1) // 2:
            sys.exit("the sum is wrong")
        return seconds

    def time_round() -> list[float]:
        times = [[time_call(side) for side in sides] for _ in range(CALLS_A_ROUND)]
        slowest = group.all_reduce(np.array(times), "max")
        return [statistics.median(column) for column in slowest.T]

    time_round()  # Warms up.
    samples = [time_round() for _ in range(int(rounds))]
    if group.rank == 0:
        answer(list(zip(*samples, strict=True)))
    group.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
